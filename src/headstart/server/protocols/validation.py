"""Turns pydantic's list of errors into one RequestError that names the field at fault."""

from collections.abc import Sequence
from typing import Any

from headstart.errors import RequestError


def first_problem(problems: Sequence[Any], skip: int = 0) -> RequestError:
    """The first error, without the first `skip` parts of its location."""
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
    """The first RequestError that one of our validators raised, unwrapped."""
    causes = (problem.get("ctx", {}).get("error") for problem in problems)
    return next((cause for cause in causes if isinstance(cause, RequestError)), None)


def _is_field_name(part: str) -> bool:
    return part.isidentifier() and not part[0].isupper() and part not in ("str", "bool", "int")
