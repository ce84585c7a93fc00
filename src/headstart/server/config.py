"""The HTTP server's settings: who may call it, and its limits and timeouts."""

import os
import ssl
from collections.abc import Mapping
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ByteSize, ConfigDict, Field, PositiveInt

from headstart.errors import SettingsError
from headstart.server.api_keys import checked_key, read_keys
from headstart.server.sites import checked_host, checked_origin
from headstart.settings import Given, validated
from headstart.variables import check_security_variables, variable_for

_Seconds = Annotated[float, Field(gt=0, le=86_400)]
_LISTS = "api_key", "allowed_host", "allowed_origin"
# SageMaker's hosting sets these. It checks every caller itself, and passes no key on.
_SAGEMAKER_VARIABLES = "SAGEMAKER_BIND_TO_PORT", "SAGEMAKER_SAFE_PORT_RANGE", "SAGEMAKER_BATCH"


class HttpConfig(BaseModel):
    """Each field is a flag of `headstart serve`, and a HEADSTART_ variable."""

    model_config = ConfigDict(frozen=True)

    api_key: list[str] = Field([], repr=False)  # including those in `api_key_file`
    api_key_file: Path | None = None
    allow_anonymous: bool = False
    allowed_host: list[Annotated[str, AfterValidator(checked_host)]] = []
    allowed_origin: list[Annotated[str, AfterValidator(checked_origin)]] = []
    tls_cert: Path | None = None
    tls_key: Path | None = None
    max_body: Annotated[ByteSize, Field(gt=0)] | None = None
    max_request_memory: Annotated[ByteSize, Field(gt=0)] | None = None
    max_queue: PositiveInt | None = None
    max_connections: PositiveInt = 4096
    read_timeout: _Seconds = 60
    keep_alive: PositiveInt = 75  # longer than the 60 s for which AWS's load balancers reuse one
    grace: _Seconds = 25  # container runtimes send SIGKILL 30 s after SIGTERM
    log_format: Literal["text", "json"] = "text"

    @classmethod
    def from_flags(cls, flags: Mapping[str, object]) -> Self:
        """Validate the flags, taking each one that is left out from its variable."""
        check_security_variables()
        given: dict[str, Given] = {}
        for name in cls.model_fields:
            if flags.get(name) not in (None, []):
                given[name] = Given(flags[name], "--" + name.replace("_", "-"))
            elif text := os.environ.get(variable := variable_for(name)):
                given[name] = Given([text] if name in _LISTS else text, variable)
        for name in given.keys() & _LISTS:
            given[name] = given[name]._replace(value=_split_at_commas(given[name].value))
        http_config = validated(cls, given)

        keys = [
            checked_key(key, f"Key {number} of {given['api_key'].origin}")
            for number, key in enumerate(http_config.api_key, 1)
        ]
        if http_config.api_key_file:
            keys += read_keys(http_config.api_key_file, given["api_key_file"].origin)
        return http_config.model_copy(update={"api_key": keys})

    def check_address(self, address: str) -> None:
        """Raise if listening there would open the server to the network with no key, unasked."""
        if ip_address(address).is_loopback:
            return
        in_sagemaker = any(map(os.environ.get, _SAGEMAKER_VARIABLES))
        if not (self.api_key or self.allow_anonymous or in_sagemaker):
            raise SettingsError(
                f"On {address}, anyone on the network could use this server, since it has no key. "
                "Set HEADSTART_API_KEY or give --api-key-file. If a proxy or a private network "
                "keeps strangers out, give --allow-anonymous or set HEADSTART_ALLOW_ANONYMOUS=1."
            )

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


def _split_at_commas(values: object) -> list[str]:
    assert isinstance(values, list)
    return [word.strip() for value in values for word in value.split(",")]
