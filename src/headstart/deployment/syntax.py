"""Parses .properties and YAML files into flat keys such as handler.amp."""

import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headstart.encoding import decode_text
from headstart.errors import SettingsError
from headstart.settings import Given

logger = logging.getLogger(__name__)

DEFAULTS_KEY = "headstart.defaults"  # the one key whose value is itself a mapping

_MAX_BYTES = 1 << 20
_MAX_NODES = 20_000  # a few YAML aliases can stand for billions


def read_properties(path: Path) -> dict[str, Given]:
    import javaproperties

    # Java keeps a value's trailing spaces, and lets them break a continued line. No one means that.
    text = "\n".join(line.rstrip() for line in _read(path).split("\n"))
    try:
        pairs: list[tuple[str, str]] = javaproperties.loads(text, object_pairs_hook=list)
    except ValueError as error:
        raise SettingsError(
            f"{path} is not a valid properties file ({error}). Correct it."
        ) from None
    values = {key: _given(key, unquoted(value), path) for key, value in pairs}
    for key in sorted({key for key, value in pairs if unquoted(value) != values[key].value}):
        logger.warning("%s is set twice. As in Java, the last one counts.", values[key].origin)
    return values


def read_yaml(path: Path) -> dict[str, Given]:
    import yaml

    text = _read(path)
    try:
        _check_node(yaml.compose(text, yaml.SafeLoader), iter(range(_MAX_NODES)))
        tree = yaml.safe_load(text)
    except (RecursionError, StopIteration):
        raise SettingsError(f"{path} is too large or too deeply nested. Simplify it.") from None
    except Exception as error:  # a tag or a date can raise whatever its constructor does
        raise SettingsError(f"{path} is not valid YAML. Correct it: {error}") from None
    if not isinstance(tree, dict | None):
        raise SettingsError(f"{path} does not hold lines of key: value. Correct it.")
    values: dict[str, Given] = {}
    for key, value in _flatten(tree or {}, ""):
        if key in values:
            raise SettingsError(f"{path} has {key} twice, nested and with dots. Keep one.")
        values[key] = _given(key, value, path)
    return values


def unquoted(value: str) -> str:
    value = value.strip()
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'" else value


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > _MAX_BYTES:
        raise SettingsError(f"{path} is too large for a configuration file. Check the path.")
    return io.StringIO(decode_text(data, "replace"), newline=None).read()


def _given(key: str, value: object, path: Path) -> Given:
    """Refuse a byte that is not UTF-8 in a key or a value. Only a comment may have one."""
    if "\N{REPLACEMENT CHARACTER}" in f"{key}{value}":
        raise SettingsError(f"{key} in {path} is not UTF-8. Save the file as UTF-8.")
    return Given(value, f"{key} in {path.name}")


def _check_node(node: Any, budget: Iterator[int]) -> None:
    """Counts the nodes, and refuses a repeated key, of which PyYAML would keep only the last."""
    next(budget)
    children = node if isinstance(node, tuple) else getattr(node, "value", ())
    if getattr(node, "id", None) == "mapping":
        lines: dict[str, int] = {}
        for key in (key for key, _ in children if key.id == "scalar" and key.value != "<<"):
            line = key.start_mark.line + 1
            if key.value in lines:
                raise ValueError(
                    f"{key.value} is given twice, on lines {lines[key.value]} and {line}. "
                    "Merge the two."
                )
            lines[key.value] = line
    for child in () if isinstance(children, str) else children:
        _check_node(child, budget)


def _flatten(tree: dict[Any, Any], prefix: str) -> Iterator[tuple[str, object]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and key != DEFAULTS_KEY:
            yield from _flatten(value, f"{key}.")
        elif value is not None:
            yield key, value
