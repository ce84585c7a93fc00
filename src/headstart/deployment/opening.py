"""Tells a deployment from a bare checkpoint."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from headstart.checkpoint.base import Source
from headstart.deployment import archives, djl, torchserve_model
from headstart.deployment.base import Deployment

_PACKED = "packed.headstart"


@contextmanager
def open_deployment(model: str, *, djl_variables: bool = False) -> Iterator[Deployment]:
    """What was unpacked or downloaded for it lasts only as long as the context: load it there.

    With `djl_variables`, those alone can make a bare folder a deployment, as in DJL's container.
    """
    # Unlike Path's methods, those of os.path answer False for a name that no file could have.
    path = Path(os.path.expanduser(model))  # noqa: PTH111
    if os.path.isfile(path) and model.endswith(archives.SUFFIXES):  # noqa: PTH113
        with TemporaryDirectory(prefix="headstart-") as scratch:
            archives.unpack(path, Path(scratch))
            yield _read_unpacked(Path(scratch), path)
    elif not os.path.isdir(path):  # noqa: PTH112
        yield Deployment(name=model, source=Source(model))
    elif torchserve_model.is_archive_folder(path):
        yield torchserve_model.read_archive(path, path.resolve().name, path / _PACKED)
    elif (path / djl.PROPERTIES).exists() or (djl_variables and djl.set_by_environment()):
        with TemporaryDirectory(prefix="headstart-") as scratch:
            yield djl.read_deployment(path, Path(scratch))
    else:
        yield Deployment(name=model, source=Source(model))


def _read_unpacked(scratch: Path, archive: Path) -> Deployment:
    name = next(archive.name.removesuffix(s) for s in archives.SUFFIXES if archive.name.endswith(s))
    entries = list(scratch.iterdir())  # a .tar.gz has everything in one folder
    wrapped = len(entries) == 1 and entries[0].is_dir() and entries[0].name != "MAR-INF"
    folder = entries[0] if wrapped else scratch
    if (folder / djl.PROPERTIES).exists():
        return replace(djl.read_deployment(folder, scratch), name=name)
    return torchserve_model.read_archive(
        folder, name, archive.with_name(f"{archive.name}.headstart")
    )
