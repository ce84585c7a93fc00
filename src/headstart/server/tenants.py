"""Whose cache a request may use."""

from starlette.datastructures import Headers
from starlette.types import Scope

_SHARED = "one tenant"


def api_key(scope: Scope) -> str:
    """Valid or not: a proxy in front may have checked it, and no one can guess another's."""
    scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" and _SHARED not in scope else ""


def ignore_key(scope: Scope) -> None:
    """For a key that all clients have, whose every renewal would only empty their cache."""
    scope[_SHARED] = True
