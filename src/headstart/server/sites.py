"""The host names and origins that an operator allows, as regular expressions.

A * stands for any subdomain (https://*.example.com), any port (http://localhost:*) or, alone,
anything. A value that no request could ever match is refused.
"""

import re
from collections.abc import Iterable

_NAME = r"(\*\.)?[\w-]+(\.[\w-]+)*"
_ORIGIN = rf"[a-z][a-z0-9+.-]*://({_NAME}|\[[0-9a-f:.]+\])(:(\d+|\*))?"


def checked_host(host: str) -> str:
    if not re.fullmatch(rf"\*|{_NAME}|[0-9a-f]*:[0-9a-f:]*:[0-9a-f]*", host.lower(), re.ASCII):
        raise ValueError("write it as llm.example.com or *.example.com, without a scheme or port")
    return host


def checked_origin(origin: str) -> str:
    if not re.fullmatch(rf"\*|null|{_ORIGIN}", origin.lower(), re.ASCII):
        raise ValueError(
            "write it as https://example.com, https://*.example.com or http://localhost:*"
        )
    return origin


def pattern_for(sites: Iterable[str]) -> str:
    """A pattern for `re.fullmatch` that matches any of the sites, or nothing if there is none."""
    return "|".join(map(_pattern, sites)) or "(?!)"


def _pattern(site: str) -> str:
    if site == "*":
        return ".*"
    # A browser writes an origin in lower case, and without its scheme's default port.
    site = site.lower()
    site = site.removesuffix(":443" if site.startswith("https:") else ":80")
    return re.escape(site).replace(r":\*", r"(:\d+)?").replace(r"\*", r"[\w.-]+")
