"""TorchServe's token authorization: keys in key_file.json, which expire and can be renewed."""

import json
import os
import secrets
import tempfile
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from headstart.errors import SettingsError
from headstart.locks import locked

Kind = Literal["inference", "management", "API"]

FILE = Path("key_file.json")

# Locked while the server runs. A killed server leaves it behind, which marks the key file as stale.
_LOCK = Path(".key_file.lock")
_EXPIRY = "expiration time"


class KeyFile:
    """Makes the keys, and keeps them in the working folder until `remove` is called."""

    def __init__(self, minutes: float) -> None:
        self._lifetime = timedelta(minutes=minutes)
        self._keys = {
            "management": self._new(),
            "inference": self._new(),
            "API": {"key": secrets.token_urlsafe(24)},
        }
        self._cleanup = ExitStack()
        self._claim()
        self._write()

    def accepts(self, kind: Kind, authorization: str) -> bool:
        entry, (scheme, _, key) = self._keys[kind], authorization.partition(" ")
        expired = _EXPIRY in entry and datetime.now(UTC) > datetime.fromisoformat(entry[_EXPIRY])
        matches = secrets.compare_digest(key.strip().encode(), entry["key"].encode())
        return matches and scheme.lower() == "bearer" and not expired

    def renew(self, kind: Literal["inference", "management"]) -> dict[str, str]:
        self._keys[kind] = self._new()
        self._write()
        return self._keys[kind]

    def remove(self) -> None:
        self._cleanup.close()

    def _claim(self) -> None:
        remedy = "Stop that one, or start this one in another folder"
        if os.path.lexists(FILE) and not os.path.lexists(_LOCK):
            raise SettingsError(
                f"{FILE.absolute()} holds another server's keys. {remedy}. "
                "If that server has ended, delete the file."
            )
        try:
            self._cleanup.enter_context(locked(_LOCK, wait=False, mode=0o600))
        except BlockingIOError:
            raise SettingsError(
                f"A running server keeps its keys in {FILE.absolute()}. {remedy}."
            ) from None
        except OSError as error:
            raise _unwritable(error) from None
        for path in (_LOCK, FILE):
            self._cleanup.callback(path.unlink, missing_ok=True)

    def _new(self) -> dict[str, str]:
        expiry = (datetime.now(UTC) + self._lifetime).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        return {"key": secrets.token_urlsafe(24), _EXPIRY: expiry}

    def _write(self) -> None:
        try:
            # Readable by its owner alone from the start, and never seen half written.
            descriptor, partial = tempfile.mkstemp(prefix=f".{FILE}", dir=FILE.parent)
            with os.fdopen(descriptor, "w") as file:
                json.dump(self._keys, file, indent=2)
            Path(partial).replace(FILE)
        except OSError as error:
            raise _unwritable(error) from None


def _unwritable(error: OSError) -> SettingsError:
    return SettingsError(
        f"Cannot write {FILE}: {error.strerror}. Start in a folder that can be written to, "
        "or give --disable-token-auth."
    )
