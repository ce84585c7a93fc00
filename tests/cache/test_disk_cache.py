"""The disk tier under a real model: the worst that any fault causes is a recomputation."""

import os
import resource
import shutil
import signal
import stat
import threading

import checkpoints
import pytest
from checkpoints import random_tokens
from paths import TESTS
from serving import post, running_server, wait_until

from headstart import LLM, SettingsError, _native
from headstart.backends.cpu.backend import CpuBackend
from headstart.cache import limit
from headstart.cache.page_store import PageStore
from headstart.locks import locked

PROMPT = random_tokens(200, seed=61)
OPTIONS = {"max_tokens": 4, "seed": 1, "logprobs": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def cold(tiny):
    with LLM(tiny, prefix_cache=False) as llm:
        return llm.generate(PROMPT, **OPTIONS)


@pytest.fixture
def cached(tiny, tmp_path, cold):
    """Asks a newly started model, checks its answer, and says how much came from the cache."""

    def ask(model=tiny, **settings):
        with LLM(model, cache_dir=tmp_path, **settings) as llm:
            return checked(llm, cold)

    return ask


def checked(llm, cold, **options):
    answer = llm.generate(PROMPT, **OPTIONS | options)
    assert answer.logprobs == cold.logprobs
    return answer.cached_tokens


def pages(folder):
    """From the prompt's first to its last, since the end is marked as used first."""
    return sorted((folder / "pages").glob("*.pa*"), key=lambda path: -path.stat().st_mtime_ns)


def test_a_restart_loses_nothing_and_only_the_owner_can_read(cached, tmp_path, tiny, cold):
    assert [cached(), cached()] == [0, 199]
    assert [stat.S_IMODE(path.stat().st_mode) for path in pages(tmp_path)] == [0o600] * 4
    assert stat.S_IMODE((tmp_path / "pages").stat().st_mode) == 0o700
    with LLM(tiny, cache_dir=tmp_path) as llm:
        assert llm.generate([*PROMPT[:77], 0, 0], max_tokens=1).cached_tokens == 77
        assert llm.generate(PROMPT + cold.token_ids, max_tokens=1).cached_tokens == 203
        assert checked(llm, cold, cache_salt="another") == 0


def flip(offset):
    def damage(path, other):
        content = bytearray(path.read_bytes())
        content[offset] ^= 1
        path.write_bytes(content)

    return damage


FAULTS = {
    "emptied": lambda path, _: os.truncate(path, 0),
    "cut in its header": lambda path, _: os.truncate(path, 30),
    "cut in its tokens": lambda path, _: os.truncate(path, 100),
    "cut by a byte": lambda path, _: os.truncate(path, path.stat().st_size - 1),
    "lengthened": lambda path, _: os.truncate(path, path.stat().st_size + 1),
    "swapped for another": lambda path, other: shutil.copy(other, path),
    "deleted": lambda path, _: path.unlink(),
    "a pipe": lambda path, _: (path.unlink(), os.mkfifo(path)),
    "a link": lambda path, other: (path.unlink(), path.symlink_to(other)),
    **{f"altered at {at}": flip(at) for at in (0, 8, 12, 15, 16, 30, 60, 5000, -1)},
}


@pytest.mark.parametrize("while_running", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_damaged_page_is_computed_and_stored_again(
    cached, cold, tiny, tmp_path, fault, while_running
):
    cached()
    first, second, *_ = pages(tmp_path)
    if not while_running:
        FAULTS[fault](second, first)
    with LLM(tiny, cache_dir=tmp_path) as llm:
        if while_running:
            FAULTS[fault](second, first)
        assert checked(llm, cold) == 64
    assert cached() == 199


def test_the_folder_may_be_deleted_at_any_time(cached, tiny, tmp_path, cold):
    cached()
    with LLM(tiny, cache_dir=tmp_path) as llm:
        shutil.rmtree(tmp_path)
        assert checked(llm, cold) == 0
    assert cached() == 199


def test_a_full_disk(tiny, tmp_path, cold, cached, caplog, monkeypatch):
    monkeypatch.setattr("headstart.cache.disk._SECONDS_AFTER_FAILURE", 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with LLM(tiny, cache_dir=tmp_path) as llm:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # writes fail half-way
        try:
            assert [checked(llm, cold), checked(llm, cold)] == [0, 199]
            llm._client.dispatcher._engine.kv_cache.disk.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (pages(tmp_path), caplog.text.count("cached in memory only")) == ([], 1)
        checked(llm, cold)
    assert cached() == 199


def test_the_limit_evicts_the_least_recently_used_and_spares_other_files(cached, tiny, tmp_path):
    cached()
    size = pages(tmp_path)[0].stat().st_size
    (tmp_path / "pages/notes.txt").write_text("mine")
    with LLM(tiny, cache_dir=tmp_path, cache_size=6 * size) as llm:
        llm.generate(random_tokens(250, seed=62), max_tokens=1)
    assert len(pages(tmp_path)) == 6
    assert cached(cache_size=6 * size) == 128
    assert [cached(cache_size=2 * size), cached(cache_size=2 * size)] == [128, 128]
    with pytest.raises(SettingsError, match=r"cache_size is 50 bytes, but one page .* 50GB"):
        cached(cache_size="50")
    assert (len(pages(tmp_path)), (tmp_path / "pages/notes.txt").read_text()) == (2, "mine")


def test_the_folder_keeps_its_limit(cached, tiny, tmp_path, monkeypatch):
    cached()
    size = pages(tmp_path)[0].stat().st_size
    monkeypatch.setattr("headstart.cache.page_store._DEFAULT_LIMIT", size)
    assert cached() == 199  # it was never given one, and keeps what it holds
    cached(cache_size=6 * size)
    with LLM(tiny, cache_dir=tmp_path) as llm:
        llm.generate(random_tokens(250, seed=62), max_tokens=1)
        disk = llm._client.dispatcher._engine.kv_cache.disk
        disk.flush()
        assert len(pages(tmp_path)) == 6
        cached(cache_size=2 * size)
        wait_until(lambda: disk.max_pages == 2)


def test_a_limit_of_version_1_still_opens():
    assert limit.read(TESTS / "disk_caches/limit-1") == 50 * 10**9


def test_a_folder_of_the_users_own_pages_is_left_alone(cached, tmp_path):
    (own := tmp_path / "pages").mkdir(0o755)
    (own / "index.html").touch()
    with pytest.raises(SettingsError, match="holds files that are not a cache's"):
        cached()
    assert (stat.S_IMODE(own.stat().st_mode), len(list(own.iterdir()))) == (0o755, 1)


def test_a_disk_that_hangs_costs_only_a_recomputation(cached, tiny, tmp_path, cold, monkeypatch):
    cached()
    monkeypatch.setattr("headstart.cache.disk._TIMEOUT_SECONDS", 0.05)
    answers, imported = threading.Event(), []

    def hanging(call):
        return lambda *arguments: answers.wait() and call(*arguments)

    monkeypatch.setattr(CpuBackend, "import_page", lambda *arguments: imported.append(arguments))
    try:
        with LLM(tiny, cache_dir=tmp_path) as llm:
            disk = llm._client.dispatcher._engine.kv_cache.disk
            for name in ("read", "write", "touch", "rescan"):
                monkeypatch.setattr(PageStore, name, hanging(getattr(PageStore, name)))
            assert [checked(llm, cold), checked(llm, cold, cache_salt="a")] == [0, 0]
    finally:
        answers.set()
    disk._reading.shutdown()
    disk._writer.join()
    assert not imported  # a late page must not land in memory that has a new owner


def test_only_a_dead_writers_leftovers_are_removed(cached, tmp_path):
    cached()
    dead, alive = (tmp_path / "pages" / f"{digit * 40}.partial" for digit in "01")
    dead.write_bytes(b"half")
    with locked(alive):
        assert cached() == 199
    assert (dead.exists(), alive.exists()) == (False, True)


def test_pages_serve_the_same_weights_and_numerics_and_no_others(
    cached, editable, tmp_path, monkeypatch
):
    def hits(**settings):
        with LLM(editable, cache_dir=tmp_path, **settings) as llm:
            return llm.generate(PROMPT, max_tokens=1).cached_tokens

    cached()
    assert hits(threads=1, context=512, kv_tokens=512) == 199  # a copy, under another path
    assert (hits(dtype="bf16"), hits(dtype="fp16"), hits(kv_dtype="bf16")) == (0, 0, 0)
    if len(_native.supported_isas()) > 1:
        with monkeypatch.context() as patch:
            patch.setenv("HEADSTART_ISA", "portable")
            assert hits() == 0
    for name in ("self_attn.k_proj", "input_layernorm"):
        path, key = editable / "model.safetensors", f"model.layers.0.{name}.weight"
        before = path.stat()
        checkpoints.edit_tensors(editable, lambda tensors, key=key: tensors[key][0].add_(0.1))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert hits() == 0
    checkpoints.edit_json(editable / "config.json", rms_norm_eps=1e-3)
    assert (hits(), hits()) == (0, 199)


def test_a_folder_that_cannot_be_used(tiny, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match=r"Cannot keep the cache in .*Not a directory"):
        LLM(tiny, cache_dir=tmp_path / "file")
    with pytest.raises(SettingsError, match="cache_size is 'plenty'"):
        LLM(tiny, cache_dir=tmp_path, cache_size="plenty")


def test_two_servers_on_one_folder_and_kill_9(tiny, tmp_path, cold, cached):
    with (
        LLM(tiny, cache_dir=tmp_path) as other,
        running_server(tiny, "--cache-dir", tmp_path) as server,
    ):
        post(server, "/v1/prefill", prompt=PROMPT)
        known = other._client.dispatcher._engine.kv_cache.disk._files._entries
        wait_until(lambda: len(known) == 4)
        assert checked(other, cold) == 199

        prompts = [random_tokens(300, seed) for seed in range(70, 90)]
        body = {"model": "", "prompt": prompts, "max_tokens": 500, "stream": True}
        with server.client.completions.create(**body) as stream:
            next(stream)
            answers = other.generate(prompts[:10], **OPTIONS)  # both write the same pages
            server.process.send_signal(signal.SIGKILL)
    with LLM(tiny, cache_dir=tmp_path) as llm:
        again = llm.generate(prompts[:10], **OPTIONS)
    assert [(a.logprobs, a.cached_tokens) for a in again] == [(a.logprobs, 299) for a in answers]
    assert cached() == 199
    assert {path.suffix for path in pages(tmp_path)} == {".page"}


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the pages were computed on one")
@pytest.mark.parametrize("attention", ["dense", "loki", "sparq"])
@pytest.mark.parametrize(
    ("isa", "sample"), [("portable", "1"), ("avx2", "1-avx2"), ("avx512_vnni", "1-avx512_vnni")]
)
def test_pages_of_version_1_still_give_a_cold_runs_bits(
    tmp_path, monkeypatch, attention, isa, sample
):
    """Never regenerate them. A failure means that the kernels' bits or a page's name changed."""
    if isa not in _native.supported_isas():
        pytest.skip(f"this processor lacks {isa}")
    monkeypatch.setenv("HEADSTART_ISA", isa)
    samples = TESTS / "disk_caches"
    shutil.copytree(samples / sample / "pages", tmp_path / "pages")
    prompt = [2 + i * i % 37 for i in range(70)]
    settings = {"attention": attention}
    if attention != "dense":  # few tokens, so that the stored sketches decide which
        settings |= {"keep": 12, "keep_first": 1, "keep_last": 2}
    if attention == "loki":
        settings["calibration"] = TESTS / "calibrations/1.npz"
    with LLM(samples / "1/model.headstart", cache_dir=tmp_path, **settings) as llm:
        warm, cold = (llm.generate(prompt, cache_salt=salt, **OPTIONS) for salt in ("1", "none"))
    assert (warm.cached_tokens, cold.cached_tokens) == (69, 0)
    assert warm.logprobs == cold.logprobs
