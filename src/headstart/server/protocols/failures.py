"""What a client may be told of a failure, in any protocol."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from headstart.errors import (
    EngineError,
    Fault,
    HeadstartError,
    ModelError,
    RequestError,
    SettingsError,
)
from headstart.server.lifecycle import State, lifecycle

logger = logging.getLogger(__name__)

TRY_AGAIN = {"Retry-After": "1"}
STOPPING = "The server is stopping. Send the request again."

_FOLDERS = re.compile(r"(?<![\w:/.])/(?:[^\s/'\"]+/)+")


def during_shutdown(error: Exception) -> Exception:
    """The error to report. An engine that shutdown has closed is a 503, and not a failure."""
    if lifecycle.state is State.STOPPING and isinstance(error, EngineError) and not error.__cause__:
        return RequestError(STOPPING, fault=Fault.UNAVAILABLE)
    return error


def public_message(error: Exception) -> str:
    """The text of a bug, ours or a plugin's, may hold paths, so that goes to the log instead."""
    if not isinstance(error, HeadstartError):
        logger.error("A request failed", exc_info=error)
        return "The server failed on this request, and its log says why."
    if isinstance(error, EngineError) and error.__cause__:
        logger.error("%s", error, exc_info=error.__cause__)
        return f"{error} The server's log has the details."
    if isinstance(error, ModelError | SettingsError):
        logger.error("%s", error)
        return _FOLDERS.sub("", str(error))
    return str(error)


def first_problem(problems: Sequence[Any], skip: int = 0) -> RequestError:
    """From pydantic's list of errors, without the first `skip` parts of each location."""
    if refusal := refusal_in(problems):
        return refusal
    place = problems[0]["loc"][skip:]
    if not place:
        return RequestError("Send a JSON object, with the header Content-Type: application/json.")
    # A union reports a problem for each of its members, under the member's type name.
    fields = [part for part in place if isinstance(part, int) or _is_field_name(part)]
    rivals = (p for p in problems if list(p["loc"][skip : skip + len(fields)]) == fields)
    reasons = " or: ".join(dict.fromkeys(rival["msg"] for rival in rivals))
    return RequestError(f"{'.'.join(map(str, fields))}: {reasons}.", str(place[0]))


def refusal_in(problems: Sequence[Any]) -> RequestError | None:
    """The first one that a validator of ours raised, which pydantic has wrapped."""
    causes = (problem.get("ctx", {}).get("error") for problem in problems)
    return next((cause for cause in causes if isinstance(cause, RequestError)), None)


def _is_field_name(part: str) -> bool:
    return part.isidentifier() and not part[0].isupper() and part not in ("str", "bool", "int")
