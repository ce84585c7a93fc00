"""Reads a flag whose value is a list of positive numbers."""

from typer import BadParameter


def number_list(text: str | None, flag: str) -> list[int] | None:
    if text is None:
        return None
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and word[0] != "0" for word in words):
        raise BadParameter(f"{text!r} is not a list such as 500,2000.", param_hint=flag)
    return [int(word) for word in words]
