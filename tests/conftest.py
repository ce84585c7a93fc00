"""Shared fixtures. Each imports what it needs, as torch and transformers take seconds to load."""

import gc
import os
import shutil
import signal

import huggingface_hub.constants
import pytest
from hypothesis import settings

import headstart

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["LANGSMITH_TRACING"] = "false"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# The idle threads of torch and NumPy would spin on the other test process's core.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # for when the torch backend has asked for more threads
gc.set_threshold(10_000)  # by default, it would keep walking the objects of torch and JAX
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that neither test process is left to finish alone."""
    marks = "builds", "real_model", "slow"
    longest = {item.path for item in items if any(map(item.get_closest_marker, marks))}
    items.sort(key=lambda item: item.path not in longest)


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """Not the user's. The hub's cache follows the same variable, and is to stay where it is."""
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HEADSTART_PID_FILE"] = str(tmp_path_factory.mktemp("run") / "pid")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama, which no test may change."""
    import checkpoints

    return checkpoints.write(tmp_path_factory.mktemp("tiny"), checkpoints.llama())


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """The folder of a tiny BERT that embeds, with prompts for queries and passages."""
    import encoders

    folder = encoders.write_encoder(tmp_path_factory.mktemp("encoders") / "embedder")
    return encoders.add_modules(folder, prompts={"query": "ask: ", "passage": "tell: "})


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    import encoders

    return encoders.write_encoder(tmp_path_factory.mktemp("reranker"), cross_encoder=True)


@pytest.fixture(scope="session")
def meta_source(tmp_path_factory):
    """A Llama of a shape that Meta's files can describe, still in Hugging Face's layout."""
    import checkpoints
    import layouts

    return checkpoints.write(
        tmp_path_factory.mktemp("meta"), checkpoints.llama(**layouts.META_CONFIG)
    )


@pytest.fixture(scope="session")
def distributed(meta_source, tmp_path_factory):
    import layouts

    return layouts.as_distributed(meta_source, tmp_path_factory.mktemp("llama") / "checkpoint")


@pytest.fixture
def editable(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def limit_memory(monkeypatch):
    """Sets the bytes that this process may use. Scorers of earlier tests do not count."""

    def limit(usable):
        monkeypatch.setattr("headstart.machine.usable_memory", lambda: usable)
        monkeypatch.setattr("headstart.client.scorer._shared", {})

    return limit


@pytest.fixture(scope="session")
def llm(tiny):
    with headstart.LLM(tiny) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def server(tiny):
    from serving import running_server

    with running_server(tiny) as running:
        yield running


@pytest.fixture(scope="session")
def three_real_models():
    """A server that generates, embeds and reranks, as in docs/embeddings.md."""
    from serving import running_server

    with running_server(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "sentence-transformers/all-MiniLM-L6-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    ) as running:
        yield running
