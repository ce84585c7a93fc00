"""The sampling parameters that a checkpoint's publisher recommends."""

from headstart.checkpoint import files
from headstart.checkpoint.files import Files
from headstart.errors import ModelError, RequestError
from headstart.sampling.params import SamplingParams
from headstart.validation import checked


def read_defaults(found: Files) -> SamplingParams:
    """How the checkpoint's publisher recommends sampling from it."""
    path, stored = found.where(files.GENERATION_CONFIG), found.json(files.GENERATION_CONFIG)
    names = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
    options = {name: stored.get(name) for name in names}
    if stored.get("do_sample") is False:
        options["temperature"] = 0
    try:
        return checked(SamplingParams, options)
    except RequestError as error:
        raise ModelError(f"{path} is invalid: {error}") from None
