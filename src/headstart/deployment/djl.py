"""A DJL Serving model folder: its serving.properties, and the variables that stand in for it."""

import logging
import os
import re
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

from headstart.checkpoint.base import Source
from headstart.deployment import s3, shared
from headstart.deployment.base import Behaviour, Capacity, Deployment, HandlerName
from headstart.deployment.keys import Count, Keys, Positive, Text
from headstart.deployment.syntax import read_properties, unquoted
from headstart.errors import SettingsError
from headstart.settings import Given

logger = logging.getLogger(__name__)

PROPERTIES = "serving.properties"

_DOWNLOAD_DIR = "SERVING_DOWNLOAD_DIR"
_OWN_NAMES = {
    "HF_MODEL_ID": "option.model_id",
    "HF_REVISION": "option.revision",
    "TENSOR_PARALLEL_DEGREE": "option.tensor_parallel_degree",
}
_IDLE = """
    engine max_batch_delay max_idle_time load_on_devices retry_threshold required_memory_mb
    reserved_memory_mb gpu.* cpu.* features load_models model_store
    option.unroll option.task option.handler option.model_loading_timeout option.predict_timeout
    option.trust_remote_code option.parallel_loading option.low_cpu_mem_usage option.device_map
    option.mpi_mode option.quantize option.load_in_4bit option.load_in_8bit option.enforce_eager
    option.gpu_memory_utilization option.enable_prefix_caching option.enable_chunked_prefill
    option.max_rolling_batch_prefill_tokens option.paged_attention option.load_split_model
    option.context_length_estimate option.compiled_graph_path option.neuron_optimize_level
    option.save_mp_checkpoint_path option.pipeline_parallel_degree option.max_tokens
"""


def set_by_environment() -> bool:
    """Whether the variables of a DJL container say that a bare folder is a deployment."""
    return any(
        name.startswith("OPTION_") or name in ("HF_MODEL_ID", "SERVING_ENGINE")
        for name in os.environ
    )


def read_deployment(folder: Path, scratch: Path) -> Deployment:
    path = folder / PROPERTIES
    stored = read_properties(path) if path.exists() else {}
    # DJL itself takes entryPoint and minWorkers in more than one spelling.
    keys = Keys({_plain(key): given for key, given in (_from_environment() | stored).items()})
    model_id = keys.get("option.model_id", Text)
    batch_keys = "batch_size", "option.batch_size", "option.max_rolling_batch_size"
    deployment = Deployment(
        name=re.sub(r"\W|^_", "_", folder.resolve().name),
        aliases=(folder.resolve().name, *filter(None, [model_id])),
        source=_source(folder, model_id, keys.get("option.revision", Text), scratch),
        behaviour=shared.with_overrides(_behaviour(keys), keys),
        capacity=Capacity(
            min_workers=keys.get("min_workers", Count) or None,
            max_workers=keys.get("max_workers", Count),
            batch_size=max(keys.get(key, Count, 0) for key in batch_keys) or None,
            queue_size=keys.get("job_queue_size", Positive, 1000),
        ),
        configured=shared.configured_settings(
            keys,
            dtype=["option.amp", "option.dtype"],
            context=["option.n_positions", "option.max_model_len"],
            ranks=["option.tensor_parallel_degree"],
        ),
    )
    shared.mention_neuron_files(folder)
    keys.report(PROPERTIES if stored else "the environment", _IDLE)
    return deployment


def _plain(key: str) -> str:
    spellings = {
        "minWorkers": "min_workers",
        "maxWorkers": "max_workers",
        "option.s3url": "option.model_id",
    }
    return (
        "option.entryPoint"
        if key.lower() in ("option.entrypoint", "option.entry_point")
        else spellings.get(key, key)
    )


def _from_environment() -> dict[str, Given]:
    values = {}
    for name, value in sorted(os.environ.items(), key=lambda item: item[0].startswith("OPTION_")):
        prefix, _, rest = name.lower().partition("_")
        key = {"option": f"option.{rest}", "serving": rest}.get(prefix) or _OWN_NAMES.get(name)
        if key and name != _DOWNLOAD_DIR:
            values[_plain(key)] = Given(unquoted(value), name)
    return values


def _behaviour(keys: Keys) -> Behaviour:
    entry_point = keys.get("option.entryPoint", Text, "")
    rolling = keys.get("option.rolling_batch", Text, "disable").lower() != "disable"
    signs: list[tuple[bool, HandlerName, str]] = [
        (
            keys.get("option.async_mode", bool, False) or "async" in entry_point,
            "lmi-async",
            "it asks for the async mode",
        ),
        ("neuron" in entry_point and not rolling, "djl-neuron", f"its entryPoint is {entry_point}"),
        (True, "lmi", "nothing in it points to another"),
    ]
    handler, reason = next((name, reason) for found, name, reason in signs if found)
    return Behaviour(
        handler=handler,
        reason=reason,
        enable_streaming=keys.get("option.enable_streaming", bool | Literal["huggingface"], False)
        is not False,
        output_formatter=_formatter(keys),
        tgi_compat=keys.get("option.tgi_compat", bool, False),
    )


def _formatter(keys: Keys) -> Any:
    given = keys.given("option.output_formatter", Text)
    name = given and str(given.value).lower().removesuffix("_chat")
    if given and name not in ("json", "jsonlines", "sse"):
        logger.warning(
            "%s is %s, and is ignored. Use json, jsonlines or sse.", given.origin, given.value
        )
        return None
    return name


def _source(folder: Path, model_id: str | None, revision: str | None, scratch: Path) -> Source:
    beside = folder / (model_id or "")
    model = str(beside) if os.path.exists(beside) else str(model_id)
    downloads, keep_packed = scratch, None
    identity = str(Path(model).resolve()) if os.path.exists(model) else model
    own = f"{_readable(Path(identity).name)}-{sha256(identity.encode()).hexdigest()[:12]}"
    if chosen := os.environ.get(_DOWNLOAD_DIR):
        downloads, keep_packed = Path(chosen), Path(chosen, f"{own}.headstart")
    if model.startswith("s3://"):
        try:
            model = str(s3.download(model, downloads / own))
        except OSError as error:
            raise SettingsError(
                f"Cannot download to {downloads}: {error.strerror}. Set {_DOWNLOAD_DIR} to a "
                "folder with enough space."
            ) from None
    return Source(model, revision, keep_packed=keep_packed, also_in=(folder,))


def _readable(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[:64]
