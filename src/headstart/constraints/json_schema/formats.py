"""The formats of strings. Runs of digits are bounded, since a model can loop in them."""

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"  # noqa: E501
DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,9})?"
OFFSET = r"(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"

_COUNT = r"\d{1,6}"
_DAYS = rf"(?:{_COUNT}Y(?:{_COUNT}M(?:{_COUNT}D)?)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"
_HOURS = rf"T(?:{_COUNT}H(?:{_COUNT}M(?:{_COUNT}S)?)?|{_COUNT}M(?:{_COUNT}S)?|\d{{1,9}}S)"

_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = r"[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_HEX = "[0-9a-fA-F]"


def _uuid(version: int) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


# Each must match the whole string.
PATTERNS = {
    "date": DATE,
    "time": CLOCK + OFFSET,
    "date-time": f"{DATE}T{CLOCK}{OFFSET}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_COUNT}W)",
    "hostname": _HOST,
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_HOST}\.{_LABEL}",
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
}

# Those that llguidance enforces, by its names for them.
BUILT_IN = {name: name for name in ("uuid", "ipv4", "ipv6", "uri")} | {"url": "uri"}

# These say how a string is used, and allow any.
ANY_STRING = {"password", "binary", "path", "file-path", "directory-path"}
