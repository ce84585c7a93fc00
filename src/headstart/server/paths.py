"""The paths that need no API key: the probes and the playground's files."""

import re

LIVENESS = "/live", "/v2/health/live"
READINESS = "/health", "/ping", "/v2/health/ready"

_PLAYGROUND = re.compile(r"/|/playground/[a-z]+\.[a-z]+")


def is_probe(path: str) -> bool:
    return path in LIVENESS or path in READINESS


def is_playground(path: str) -> bool:
    return bool(_PLAYGROUND.fullmatch(path))
