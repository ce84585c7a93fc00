"""Properties and YAML files as people save them, flattened to keys such as handler.amp."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headstart.checkpoint.files import encoding_of
from headstart.errors import SettingsError
from headstart.settings import Given

DEFAULTS_KEY = "headstart.defaults"  # the one key whose value is itself a mapping

_MOST_BYTES = 1 << 20
_MOST_NODES = 20_000  # a few YAML aliases can stand for billions


def read_properties(path: Path) -> dict[str, Given]:
    import javaproperties

    # Java keeps a value's trailing spaces, and lets them break a continued line. No one means that.
    text = "\n".join(line.rstrip() for line in _read(path).split("\n"))
    try:
        values: dict[str, str] = javaproperties.loads(text)
    except ValueError as error:
        raise SettingsError(
            f"{path} is not a valid properties file ({error}). Correct it."
        ) from None
    return {key: Given(unquoted(value), f"{key} in {path.name}") for key, value in values.items()}


def read_yaml(path: Path) -> dict[str, Given]:
    import yaml

    text = _read(path)
    try:
        _count_nodes(yaml.compose(text, yaml.SafeLoader), iter(range(_MOST_NODES)))
        tree = yaml.safe_load(text)
    except (RecursionError, StopIteration):
        raise SettingsError(f"{path} is too large or too deeply nested. Simplify it.") from None
    except Exception as error:  # a tag or a date can raise whatever its constructor does
        raise SettingsError(f"{path} is not valid YAML. Correct it: {error}") from None
    if not isinstance(tree, dict | None):
        raise SettingsError(f"{path} does not hold lines of key: value. Correct it.")
    return {key: Given(value, f"{key} in {path.name}") for key, value in _flatten(tree or {}, "")}


def unquoted(value: str) -> str:
    value = value.strip()
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'" else value


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > _MOST_BYTES:
        raise SettingsError(f"{path} is too large for a configuration file. Check the path.")
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("latin-1")  # Java's own encoding for properties
    return io.StringIO(text, newline=None).read()


def _count_nodes(node: Any, allowance: Iterator[int]) -> None:
    next(allowance)
    children = node if isinstance(node, tuple) else getattr(node, "value", ())
    for child in () if isinstance(children, str) else children:
        _count_nodes(child, allowance)


def _flatten(tree: dict[Any, Any], prefix: str) -> Iterator[tuple[str, object]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and key != DEFAULTS_KEY:
            yield from _flatten(value, f"{key}.")
        elif value is not None:
            yield key, value
