"""What travels between the replica pool and its replicas."""

import io
import pickle
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ray import cloudpickle

from headstart.engine.outputs import EngineOutput
from headstart.engine.request import Request
from headstart.errors import EngineError, HeadstartError, RequestError
from headstart.processing.input_processor import InputProcessor


class Submission(NamedTuple):
    """The requests of one call. They are pickled together, so that they still share options."""

    pickled: bytes
    ids: dict[int, int]  # the pool's id of each request to run, by its index among those pickled
    wants_progress: bool = False


class Row(NamedTuple):
    """The arguments of a request's `on_row`, which is called where the request was made."""

    position: int
    value: Any


class Failed(NamedTuple):
    """An error, with what pickling would drop: its cause and its traceback, as text."""

    error: Exception
    details: str

    @classmethod
    def of(cls, error: Exception) -> "Failed":
        behind = error.__cause__ if isinstance(error, HeadstartError) else error
        return cls(error, "".join(traceback.format_exception(behind)) if behind else "")

    def restored(self) -> Exception:
        if self.details:
            self.error.__cause__ = EngineError(f"On a replica:\n{self.details.rstrip()}")
        return self.error


ReplicaOutput = tuple[int, EngineOutput | Row | Failed]  # with the request's id


def dump_requests(requests: Sequence[Request]) -> bytes:
    """Without their input processor and their `on_row`. A replica puts in its own."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> str | None:
            return "input processor" if isinstance(value, InputProcessor) else None

    try:
        bare = [replace(each, on_row=None, skimmed=None) for each in requests]
        Pickler(file := io.BytesIO()).dump(bare)
    except Exception as error:  # whatever a processor's state raises
        raise RequestError(
            f"This request cannot be sent to a replica ({error}). Give logits processors that "
            "can be pickled.",
            "logits_processors",
        ) from None
    return file.getvalue()


def load_requests(pickled: bytes, input_processor: InputProcessor) -> list[Request]:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, _: object) -> InputProcessor:
            return input_processor

    requests: list[Request] = Unpickler(io.BytesIO(pickled)).load()
    return requests
