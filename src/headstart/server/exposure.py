"""Who may reach the server, and how much they may ask of it."""

import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ByteSize, ConfigDict, Field, PositiveInt, ValidationError

from headstart.errors import SettingsError
from headstart.text.files import read_text

_Seconds = Annotated[float, Field(gt=0, le=86_400)]
_ORIGIN = r"^(\*|null|[a-z][a-z0-9+.-]*://[^/\s]+)$"


class Exposure(BaseModel):
    model_config = ConfigDict(frozen=True)

    api_key: list[str] = Field([], repr=False)
    allowed_host: list[str] = []
    allowed_origin: list[Annotated[str, Field(pattern=_ORIGIN)]] = []
    tls_cert: Path | None = None
    tls_key: Path | None = None
    max_body: Annotated[ByteSize, Field(gt=0)] | None = None
    max_queue: PositiveInt | None = None
    read_timeout: _Seconds = 60
    grace: _Seconds = 25  # container runtimes send SIGKILL 30 s after SIGTERM
    log_format: Literal["text", "json"] = "text"

    @classmethod
    def from_flags(cls, flags: Mapping[str, object]) -> Self:
        given = {name: value for name, value in flags.items() if value not in (None, [])}
        for name in ("api_key", "allowed_host", "allowed_origin"):
            listed = given.get(name)
            if isinstance(listed, list):
                given[name] = [word.strip() for each in listed for word in each.split(",")]
        given["api_key"] = _keys(given.get("api_key", []), given.pop("api_key_file", None))
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            flag = "--" + str(problem["loc"][0]).replace("_", "-")
            advice = "Write it as https://example.com" if "origin" in flag else problem["msg"]
            raise SettingsError(f"{flag} is {problem['input']!r}. {advice}.") from None

    def tls(self) -> ssl.SSLContext | None:
        if not (self.tls_cert or self.tls_key):
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.tls_cert or "", self.tls_key, password="")
        except OSError as error:
            raise SettingsError(
                f"Cannot use --tls-cert {self.tls_cert} with --tls-key {self.tls_key}: "
                f"{error.strerror}. Give a certificate and its unencrypted key, both as PEM."
            ) from None
        return context


def _keys(given: object, file: object) -> list[str]:
    """A source that turns out to be empty must not leave the server open."""
    keys = list(given) if isinstance(given, list) else []
    variables = "HEADSTART_API_KEY", "HEADSTART_API_KEY_FILE"
    if empty := [name for name in variables if not os.environ.get(name, "unset").strip()]:
        raise SettingsError(f"{empty[0]} is set, but empty. Fill it in, or unset it.")
    if isinstance(file, Path):
        lines = (line.strip() for line in read_text(file, "--api-key-file").splitlines())
        if not (listed := [line for line in lines if line and not line.startswith("#")]):
            raise SettingsError(f"{file} holds no key. Write one on each line.")
        keys += listed
    for number, key in enumerate(keys, 1):
        if not re.fullmatch(r"[!-~]+", key):
            raise SettingsError(
                f"API key {number} is empty, or has a space or a character outside ASCII. "
                "No client could send it: choose another."
            )
    return keys
