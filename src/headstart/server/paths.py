"""The kinds of route, which more than one part of the server has to tell apart."""

import re

LIVENESS = "/live", "/v2/health/live"
READINESS = "/health", "/ping", "/v2/health/ready"

UNDER_A_MODEL = re.compile(r"/predictions/([^/]+)(?:/([^/]+))?(/v1/.+)")

_PLAYGROUND = re.compile(r"/|/playground/[a-z]+\.[a-z]+")
_OPENAI = re.compile(
    r"/v1/(?!models/.*:predict$).*"
    r"|/(health|live|metrics|tokenize|detokenize|tokenizer_info|openapi\.json)"
)


def is_probe(path: str) -> bool:
    return path in LIVENESS or path in READINESS


def is_playground(path: str) -> bool:
    return bool(_PLAYGROUND.fullmatch(path))


def is_openai(path: str) -> bool:
    """Or one of ours beside those. The rest belong to the old servers."""
    return bool(_OPENAI.fullmatch(path) or UNDER_A_MODEL.fullmatch(path)) or is_playground(path)
