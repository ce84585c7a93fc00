"""Which groups of slow tests CI adds, in a made-up repository."""

import os
import re
import subprocess

import pytest
from paths import ROOT, TESTS

MARK = r'slow\(group="([\w-]+)"\)'
GROUPS = {name for path in TESTS.glob("*/*.py") for name in re.findall(MARK, path.read_text())}


class Repository:
    def __init__(self, folder):
        self.folder = folder
        self.git("init")
        self.commit("benchmarks/speed.py", hour=0, text="from headstart.cache.pool import PagePool")

    def git(self, *arguments, hour=0):
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_COMMITTER_DATE": f"{1_700_000_000 + 3600 * hour} +0000",
        }
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@localhost", *arguments]
        subprocess.run(command, cwd=self.folder, env=variables, check=True, capture_output=True)

    def commit(self, name, hour, text=""):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        self.git("add", ".")
        self.git("commit", "--message", name, hour=hour)

    def slow_groups(self, *base):
        command = [ROOT / ".ci/slow-groups", *base]
        return set(subprocess.check_output(command, cwd=self.folder, text=True).split())


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path)


def test_with_no_earlier_commit_every_group_that_a_test_names_is_added(repository):
    assert repository.slow_groups() == GROUPS


def test_an_unknown_base_adds_every_group(repository):
    assert repository.slow_groups("absent") == GROUPS


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("README.md", "", set()),
        ("csrc/pool.cpp", "", {"kernels", "numerics"}),
        ("src/headstart/cache/pool.py", "", {"benchmarks"}),
        ("tests/cluster/test_more.py", 'pytest.mark.slow(group="ray")', {"ray"}),
        ("pyproject.toml", "", GROUPS),
    ],
)
def test_a_change_adds_the_groups_that_depend_on_it(repository, name, text, expected):
    repository.commit(name, hour=24, text=text)
    assert repository.slow_groups() == expected


def test_on_main_the_last_six_hours_count(repository):
    repository.commit("csrc/pool.cpp", hour=20)
    repository.commit("src/headstart/cluster/router.py", hour=22)
    repository.commit("README.md", hour=27)
    repository.git("update-ref", "refs/remotes/origin/main", "HEAD")
    assert repository.slow_groups() == {"ray"}


def test_on_a_branch_all_of_its_commits_count(repository):
    repository.git("update-ref", "refs/remotes/origin/main", "HEAD")
    repository.commit("src/headstart/cluster/router.py", hour=1)
    repository.commit("README.md", hour=100)
    assert repository.slow_groups() == {"ray"}


def test_every_path_that_a_group_depends_on_exists():
    script = (ROOT / ".ci/slow-groups").read_text().replace("$src", "src/headstart")
    for paths in re.findall(r"^group \S+ ([^$\n]*)", script, re.M):
        assert [path for path in paths.split() if not (ROOT / path).exists()] == []
