"""An LLM inference engine built for the first token of a long prompt.

The names in `__all__` are the library's whole public surface; the subpackages are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from headstart.errors import EngineError, HeadstartError, ModelError, RequestError, SettingsError

if TYPE_CHECKING:
    from headstart.engine.outputs import Completion, Progress, Timings
    from headstart.llm import LLM, AsyncLLM
    from headstart.processing.ranking import RankedDocument
    from headstart.sampling.logprobs import TokenLogprob
    from headstart.skimming.report import Skim, Span
    from headstart.text.tools import ToolCall

__all__ = [
    "LLM",
    "AsyncLLM",
    "Completion",
    "EngineError",
    "HeadstartError",
    "ModelError",
    "Progress",
    "RankedDocument",
    "RequestError",
    "SettingsError",
    "Skim",
    "Span",
    "Timings",
    "TokenLogprob",
    "ToolCall",
]

# Imported on first use, so that `headstart --help` does not wait for numpy.
_HOMES = {
    "LLM": "llm",
    "AsyncLLM": "llm",
    "Completion": "engine.outputs",
    "Progress": "engine.outputs",
    "Skim": "skimming.report",
    "Span": "skimming.report",
    "Timings": "engine.outputs",
    "RankedDocument": "processing.ranking",
    "TokenLogprob": "sampling.logprobs",
    "ToolCall": "text.tools",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'headstart' has no attribute {name!r}")
    return getattr(import_module(f"headstart.{_HOMES[name]}"), name)
