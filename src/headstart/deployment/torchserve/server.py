"""Reads TorchServe's config.properties, together with its flags and TS_* variables."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel

from headstart.deployment.base import Capacity
from headstart.deployment.keys import Count, Keys, Positive, Text, from_json, warn_of_unknown
from headstart.deployment.syntax import read_properties, unquoted
from headstart.errors import SettingsError
from headstart.settings import Given

_IGNORED = """
    debug blacklist_env_vars default_startup_timeout unregister_model_timeout vmargs version
    number_of_netty_threads netty_client_threads number_of_gpu metrics_config metrics_mode
    metrics_format model_metrics_auto_detect disable_system_metrics system_metrics_cmd
    metric_time_interval ipex_enable ipex_gpu_enable cpu_launcher_enable cpu_launcher_args
    async_logging decode_input_request keystore keystore_pass keystore_type certificate_file
    private_key_file max_response_size limit_max_image_pixels default_service_handler
    default_response_timeout model_server_home prefer_direct_buffer install_py_dep_per_model
    grpc_* enable_grpc_ssl initial_worker_port initial_distribution_port workflow_store
    cpp_log_config log_config plugins_path ts_open_inference_protocol ts_header_key_*
    use_native_io io_ratio NUM_WORKERS python
"""
_IGNORED_IN_A_VERSION = "startupTimeout", "parallelLevel", "runtimeType"


class Address(NamedTuple):
    host: str
    port: int


class Version(BaseModel):
    """One version of one model, under the key `models`."""

    model_config = ConfigDict(alias_generator=to_camel, extra="allow")

    default_version: bool = False
    mar_name: str | None = None
    min_workers: Count | None = None
    max_workers: Count | None = None
    batch_size: Positive | None = None
    max_batch_delay: Count | None = None
    response_timeout: Count | None = None

    @property
    def capacity(self) -> Capacity:
        return Capacity(**self.model_dump(include=Version.model_fields.keys() & vars(Capacity())))


_Models = dict[str, dict[str, Version]]


class _Snapshot(BaseModel):
    models: _Models = Field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """The options of TorchServe's server that have an effect here."""

    inference: Address
    management: Address | None  # None: on a port of its own, if it can have one
    metrics: Address | None
    serves_metrics: bool
    model_store: Path
    load_models: list[str]
    models: _Models
    snapshot: _Models  # KServe's containers list their models here
    capacity: Capacity  # the default for every model
    disable_keys: bool | None
    key_minutes: float
    enable_model_api: bool
    allowed_urls: list[re.Pattern[str]]
    max_request_size: int
    envelope: Literal["body", "json", "kserve", "kservev2"]
    cors: dict[str, list[str]]


def read_server_config(file: Path | None, flags: Mapping[str, Given]) -> ServerConfig:
    """`flags` are keyed by their names in config.properties."""
    path = Path(os.environ.get("TS_CONFIG_FILE") or file or "config.properties")
    must_exist = file or "TS_CONFIG_FILE" in os.environ
    stored = read_properties(path) if must_exist or path.exists() else {}
    values = {key: _substituted(given) for key, given in stored.items()} | dict(flags)
    if Keys(values).get("enable_envvars_config", bool):
        barred = ["TS_CONFIG_FILE"]
        if not Keys(values).get("use_env_allowed_urls", bool):
            barred.append("TS_ALLOWED_URLS")
        for name, value in os.environ.items():
            if name.startswith("TS_") and name not in barred:
                values[name[3:].lower()] = Given(unquoted(value), name)

    keys = Keys(values)
    for switch in ("enable_envvars_config", "use_env_allowed_urls"):
        keys.get(switch, bool)
    if (store := keys.get("model_store", Text)) is None or not os.path.isdir(store):
        problem = f"The model store {store} is not a folder" if store else "There is no model store"
        raise SettingsError(f"{problem}. Give --model-store, or model_store in {path.name}.")
    config = ServerConfig(
        inference=keys.get("inference_address", _Address, Address("127.0.0.1", 8080)),
        management=keys.get("management_address", _Address),
        metrics=keys.get("metrics_address", _Address),
        serves_metrics=keys.get("enable_metrics_api", bool, True),
        model_store=Path(store),
        load_models=keys.get("load_models", _Words, []),
        models=keys.get("models", Annotated[_Models, BeforeValidator(from_json)], {}),
        snapshot=keys.get(
            "model_snapshot", Annotated[_Snapshot, BeforeValidator(from_json)], _Snapshot()
        ).models,
        capacity=Capacity(
            min_workers=keys.get("default_workers_per_model", Count) or None,
            response_timeout=keys.peek("default_response_timeout", Count),
            queue_size=keys.get("job_queue_size", Positive, 100),
        ),
        disable_keys=keys.get("disable_token_authorization", bool),
        key_minutes=keys.get("token_expiration_min", Annotated[float, Field(gt=0, le=10**8)], 60),
        enable_model_api=keys.get("enable_model_api", bool, False),
        allowed_urls=keys.get(
            "allowed_urls", Annotated[list[re.Pattern[str]], BeforeValidator(_split)], []
        ),
        max_request_size=keys.get("max_request_size", Positive, 6_553_500),
        envelope=keys.get(
            "service_envelope", Literal["body", "json", "kserve", "kservev2"], "body"
        ),
        cors={
            "allow_origins": keys.get("cors_allowed_origin", _Words, []),
            "allow_methods": keys.get("cors_allowed_methods", _Words, ["*"]),
            "allow_headers": keys.get("cors_allowed_headers", _Words, []),
        },
    )
    keys.check_unused(path.name, _IGNORED)
    _report_nested(config.models, "models", path)
    _report_nested(config.snapshot, "model_snapshot.models", path)
    return config


def _report_nested(models: _Models, key: str, path: Path) -> None:
    known = {*map(to_camel, Version.model_fields), *_IGNORED_IN_A_VERSION}
    for name, versions in models.items():
        for number, version in versions.items():
            for unknown in sorted((version.model_extra or {}).keys() - known):
                warn_of_unknown(f"{key}.{name}.{number}.{unknown} in {path.name}", unknown, known)


def _substituted(given: Given) -> Given:
    """$$NAME$$ stands for an environment variable."""

    def value_of(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise SettingsError(f"{given.origin} uses the variable {found[1]}. Set it.")
        return os.environ[found[1]]

    return given._replace(value=re.sub(r"\$\$(\w+)\$\$", value_of, str(given.value)))


def _split(value: Any) -> list[str]:
    return [word.strip() for word in str(value).split(",") if word.strip()]


def _address(url: str) -> Address:
    parts = urlsplit(url)
    if parts.scheme != "http" or not parts.hostname:
        raise ValueError("write it as http://host:port, and give --tls-cert for HTTPS")
    return Address(parts.hostname, 80 if parts.port is None else parts.port)


_Words = Annotated[list[str], BeforeValidator(_split)]
_Address = Annotated[str, AfterValidator(_address)]
