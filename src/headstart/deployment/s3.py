"""Downloads a checkpoint from an s3:// prefix. Needs the `s3` extra."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from headstart.errors import ModelError
from headstart.progress import progress

logger = logging.getLogger(__name__)

_Objects = dict[PurePosixPath, Any]  # entries of a listing, by their paths under the prefix


def download(url: str, folder: Path) -> Path:
    """Makes `folder` a copy of the prefix. Files that are already there are not fetched again.

    Raises OSError if the folder cannot be written, and ModelError for any other failure.
    """
    try:
        import boto3
        from boto3.exceptions import RetriesExceededError
        from botocore.exceptions import BotoCoreError
    except ImportError:
        raise ModelError(f"Reading {url} needs the s3 extra: pip install '.[s3]'.") from None

    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    prefix = prefix.removesuffix("*").rstrip("/")
    prefix = prefix and f"{prefix}/"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        client = boto3.client("s3")
        with _locked(folder):
            if not (objects := _list(client, bucket, prefix)):
                raise ModelError(f"{url} holds no files. Check option.model_id.")
            _mirror(client, bucket, objects, folder)
            # Or the copy could have some files of one model and some of another.
            if _versions(_list(client, bucket, prefix)) != _versions(objects):
                raise ModelError(
                    f"{url} changed while it was downloaded. Start again once it is complete."
                )
    except Exception as error:  # boto3, botocore and s3transfer have no base class in common
        is_local = isinstance(error, OSError) and not isinstance(error, BotoCoreError)
        if is_local or isinstance(error, ModelError):
            raise
        cause = str(error).rstrip(".")
        if isinstance(error, RetriesExceededError):
            cause = f"the download kept breaking off ({error.last_exception})"
        raise ModelError(
            f"Cannot read {url}: {cause}. Check the address, the AWS credentials and the network, "
            "and start again."
        ) from None
    return folder


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Replicas share the folder, and each would remove the others' unfinished files.

    The lock is on the folder itself, which may be a complete copy that is mounted read-only.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _list(client: Any, bucket: str, prefix: str) -> _Objects:
    """The objects that are files. Keys are only strings, and need not form a tree."""
    objects: _Objects = {}
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        for each in page.get("Contents", ()):
            name = PurePosixPath(each["Key"].removeprefix(prefix))
            if name.is_absolute() or ".." in name.parts:
                raise ModelError(
                    f"The key {each['Key']!r} would lie outside its folder. Remove it."
                )
            if not each["Key"].endswith("/") and objects.setdefault(name, each) is not each:
                raise _clash(objects[name], each)
    for name, each in list(objects.items()):
        for parent in name.parents:
            # Some tools mark a folder with an empty object of the same name.
            if (marker := objects.pop(parent, None)) and marker["Size"]:
                raise _clash(marker, each)
    return objects


def _clash(one: Any, other: Any) -> ModelError:
    return ModelError(
        f"The keys {one['Key']!r} and {other['Key']!r} cannot both be files. Remove one."
    )


def _versions(objects: _Objects) -> dict[PurePosixPath, object]:
    return {name: (each.get("ETag"), _stamp_of(each)) for name, each in objects.items()}


def _mirror(client: Any, bucket: str, objects: _Objects, folder: Path) -> None:
    files = {folder / name: each for name, each in objects.items()}
    # A file of an older model could be taken for one of this, and its folders could be in the way.
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.is_file() and path not in files:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()
    missing = {path: each for path, each in files.items() if _stamp(path) != _stamp_of(each)}
    logger.info("Downloading %d of %d files to %s", len(missing), len(files), folder)
    with progress("Downloading", sum(each["Size"] for each in missing.values()) or 1) as advance:
        for path, each in missing.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            client.download_file(bucket, each["Key"], str(path), Callback=advance)
            os.utime(path, (_stamp_of(each)[1],) * 2)


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, int(path.stat().st_mtime)) if path.exists() else None


def _stamp_of(each: Any) -> tuple[int, int]:
    return each["Size"], int(each["LastModified"].timestamp())
