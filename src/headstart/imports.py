"""Code that the operator names as `module:object`."""

import sys
from pathlib import Path
from pkgutil import resolve_name

from headstart.errors import SettingsError


def import_object(spec: str, setting: str) -> object:
    if not spec.partition(":")[2]:
        raise SettingsError(f"{setting} is {spec!r}. Write it as module:object.")
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)  # last, so that no file there can shadow a package
    try:
        return resolve_name(spec)
    except Exception as error:  # whatever its module raises
        raise SettingsError(
            f"Cannot load {setting} {spec}: {type(error).__name__}: {error}. Its module must "
            "be installed, on PYTHONPATH or in the working folder."
        ) from None
