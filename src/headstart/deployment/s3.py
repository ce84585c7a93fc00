"""Checkpoints under an s3:// prefix, through the `s3` extra."""

import logging
import os
from pathlib import Path, PurePosixPath
from typing import Any

from headstart.errors import ModelError
from headstart.progress import progress

logger = logging.getLogger(__name__)


def download(url: str, folder: Path) -> Path:
    """Makes `folder` a copy of the prefix. Files that are already there are not fetched again."""
    try:
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise ModelError(f"Reading {url} needs the s3 extra: pip install '.[s3]'.") from None

    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    prefix = prefix.removesuffix("*").rstrip("/")
    try:
        client = boto3.client("s3")
        objects = _list(client, bucket, prefix and f"{prefix}/")
        if not objects:
            raise ModelError(f"{url} holds no files. Check option.model_id.")
        _mirror(client, bucket, {folder / name: each for name, each in objects.items()}, folder)
    except (BotoCoreError, ClientError) as error:
        raise ModelError(
            f"Cannot read {url}: {error}. Check the address and the AWS credentials."
        ) from None
    return folder


def _list(client: Any, bucket: str, prefix: str) -> dict[PurePosixPath, Any]:
    objects = {}
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        for each in page.get("Contents", ()):
            name = PurePosixPath(each["Key"].removeprefix(prefix))
            if name.is_absolute() or ".." in name.parts:
                raise ModelError(
                    f"The key {each['Key']!r} would lie outside its folder. Remove it."
                )
            if not each["Key"].endswith("/"):
                objects[name] = each
    return objects


def _mirror(client: Any, bucket: str, objects: dict[Path, Any], folder: Path) -> None:
    for path in folder.rglob("*"):  # a file of an older model could be taken for one of this
        if path.is_file() and path not in objects:
            path.unlink()
    missing = {path: each for path, each in objects.items() if _stamp(path) != _stamp_of(each)}
    logger.info("Downloading %d of %d files to %s", len(missing), len(objects), folder)
    with progress("Downloading", sum(each["Size"] for each in missing.values()) or 1) as advance:
        for path, each in missing.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            client.download_file(bucket, each["Key"], str(path), Callback=advance)
            os.utime(path, (_stamp_of(each)[1],) * 2)


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, int(path.stat().st_mtime)) if path.exists() else None


def _stamp_of(each: Any) -> tuple[int, int]:
    return each["Size"], int(each["LastModified"].timestamp())
