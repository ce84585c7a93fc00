"""What a client may be told of an error, in any protocol. Each protocol adds its own format."""

import logging
import re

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

RETRY_AFTER = {"Retry-After": "1"}
STOPPING = "The server is stopping. Send the request again."

_FOLDERS = re.compile(r"(?<![\w:/.])/(?:[^\s/'\"]+/)+")


def during_shutdown(error: Exception) -> Exception:
    """The error to report. An engine that shutdown has closed is a 503, and not a failure."""
    if lifecycle.state is State.STOPPING and isinstance(error, EngineError) and not error.__cause__:
        return RequestError(STOPPING, fault=Fault.UNAVAILABLE)
    return error


def public_message(error: Exception) -> str:
    """The message for the client. That of a bug may hold paths, so it goes only to the log."""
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
