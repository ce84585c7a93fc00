"""The docs' samples run, their commands exist, and their links lead somewhere."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer
from paths import ROOT
from serving import running_server

import headstart
from headstart.cli.app import create_app

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
MODEL, USUAL_URL = "HuggingFaceTB/SmolLM2-135M-Instruct", "http://127.0.0.1:8080"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page, program):
    lines = (
        line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()
    )
    return [
        found[1] for line in lines if (found := re.search(rf"(?:^|&& |-m )({program} .*)", line))
    ]


def pages_with(find):
    return pytest.mark.parametrize("page", list(filter(find, PAGES)), ids=lambda page: page.name)


@pytest.fixture(scope="module")
def real():
    with running_server(MODEL, "--handler=lmi") as server, headstart.LLM(MODEL) as llm:
        yield server.url, llm


@pytest.fixture
def url(page, real, request):
    if page.name == "embeddings.md":
        return request.getfixturevalue("three_real_models").url
    return real[0]


@pytest.mark.real_model
@pages_with(lambda page: blocks(page, "python"))
def test_the_python_runs(page, real, url):
    """A page's samples build on each other, and on the `llm` of usage.md."""
    names = {"llm": real[1], "__name__": "sample"}
    for block in blocks(page, "python"):
        exec(compile(block.replace(USUAL_URL, url), page, "exec", dont_inherit=True), names)


@pytest.mark.real_model
@pages_with(lambda page: commands(page, "curl"))
def test_the_requests_are_answered(page, url, tmp_path):
    (tmp_path / "prompt.txt").write_text('{"inputs": "Hello"}')
    for command in commands(page, "curl"):
        command = command.replace(USUAL_URL, url).replace("/llama ", f"/{Path(MODEL).name} ")
        done = subprocess.run(
            f"{command} --fail-with-body", shell=True, cwd=tmp_path, capture_output=True
        )
        assert done.returncode == 0, (command, done.stdout)


@pages_with(lambda page: commands(page, "headstart"))
def test_the_commands_and_their_flags_exist(page):
    known = typer.main.get_command(create_app()).commands
    for command in commands(page, "headstart"):
        _, name, *words = shlex.split(command, comments=True)
        flags = {flag for each in known[name].params for flag in each.opts + each.secondary_opts}
        assert {word.strip("[]") for word in words if word.lstrip("[").startswith("--")} <= flags


@pages_with(bool)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles
            ]


def test_every_flag_of_serve_is_documented():
    words = {word for page in PAGES for word in re.findall(r"[\w-]+", page.read_text())}
    for each in typer.main.get_command(create_app()).commands["serve"].params:
        is_ignored = "Accepted" in (each.help or "")
        assert is_ignored or words & {*each.opts, *each.secondary_opts}, each.name
