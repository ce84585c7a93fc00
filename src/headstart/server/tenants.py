"""Whose cache a request may use."""

from starlette.datastructures import Headers
from starlette.types import Scope

_SHARED = "one tenant"


def api_key(scope: Scope) -> str:
    """Without --api-key, any will do: a proxy may have checked it, and none can be guessed."""
    scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" and _SHARED not in scope else ""


def ignore_key(scope: Scope) -> None:
    """For a key that all clients have, whose every renewal would only empty their cache."""
    scope[_SHARED] = True
