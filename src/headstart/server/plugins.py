"""Loads the logits processors that the operator names."""

import sys
from collections.abc import Iterable
from pathlib import Path
from pkgutil import resolve_name

from headstart.errors import SettingsError


def load_plugins(specs: Iterable[str]) -> dict[str, object]:
    """Each `module:object`, under the object's name. Modules may lie in the working folder."""
    plugins: dict[str, object] = {}
    for spec in dict.fromkeys(specs):
        name = spec.partition(":")[2]
        if not name:
            raise SettingsError(f"--plugin is {spec!r}. Write it as module:object.")
        if name in plugins:
            raise SettingsError(f"Two plugins are named {name}. Rename one.")
        if (folder := str(Path.cwd())) not in sys.path:
            sys.path.append(folder)  # last, so that no file there can shadow a package
        try:
            plugins[name] = resolve_name(spec)
        except Exception as error:  # whatever its module raises
            raise SettingsError(
                f"Cannot load --plugin {spec}: {type(error).__name__}: {error}. Its module must "
                "be installed, on PYTHONPATH or in the working folder."
            ) from None
        if not callable(plugins[name]):
            raise SettingsError(
                f"--plugin {spec} is not callable. Name a function (token_ids, logits) -> logits."
            )
    return plugins
