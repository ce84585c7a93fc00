import os
import shutil

import checkpoints
import pytest
from hypothesis import settings
from serving import running_server

from headstart import LLM

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama, which no test may change."""
    return checkpoints.write(tmp_path_factory.mktemp("tiny"), checkpoints.llama())


@pytest.fixture
def editable(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def llm(tiny):
    with LLM(tiny) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def server(tiny):
    with running_server(tiny) as running:
        yield running
