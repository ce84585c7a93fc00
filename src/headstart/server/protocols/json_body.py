"""Parses a request's JSON within bounds on its depth and on its number of values.

Parsing holds the GIL, and so stalls every stream, for a time that grows with the number of values.
The body is decoded once, so the text that is checked is the text that is parsed.
"""

import json
from typing import Any

import numpy as np

from headstart.errors import RequestError

MAX_DEPTH = 128
_DEFAULT_MAX_VALUES = 2**18
_BYTES_PER_VALUE = 32  # of a body limit that is large enough to allow more than the default
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def load_json(body: bytes | str, max_body: int) -> Any:
    """Like `json.loads`, but raise a RequestError past the bounds. Bytes may be UTF-16 or -32."""
    if isinstance(body, bytes):
        body = body.decode(json.detect_encoding(body), "surrogatepass")
    check_json(body, max_body)
    return json.loads(body)


def check_json(text: str, max_body: int) -> None:
    """Count the brackets and commas that are outside strings, without parsing."""
    if len(text) <= MAX_DEPTH:
        return
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    opens, closes = np.isin(marks, list(b"[{")), np.isin(marks, list(b"]}"))
    max_values = max(_DEFAULT_MAX_VALUES, max_body // _BYTES_PER_VALUE)
    if np.count_nonzero(opens | (marks == ord(","))) > max_values:
        raise RequestError(
            f"The body has over {max_values} values. Send fewer, or raise --max-body."
        )
    depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
    if depths.max(initial=0) > MAX_DEPTH:
        raise RequestError(f"The body is nested over {MAX_DEPTH} levels deep. Flatten it.")
