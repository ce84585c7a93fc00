"""Puts a model's parts together."""

import logging
from typing import NamedTuple

from headstart.backends.cpu.backend import CpuBackend
from headstart.cache.disk import DiskTier
from headstart.cache.folder import Folder
from headstart.checkpoint.base import Checkpoint, Source
from headstart.checkpoint.layouts import open_checkpoint
from headstart.checkpoint.locate import locate
from headstart.engine.budget import TimedBudget
from headstart.engine.calibrating import calibration_for
from headstart.engine.compiling import kept_artifact
from headstart.engine.engine import Engine
from headstart.engine.intake import Intake
from headstart.engine.pager import Pager
from headstart.engine.prompts import Prompts
from headstart.errors import SettingsError
from headstart.model.attention import policy_for
from headstart.model.config import read_config
from headstart.model.reader import read_model
from headstart.model.weights import Model
from headstart.sampling.params import read_defaults
from headstart.settings import Given, Settings

logger = logging.getLogger(__name__)

_PAGES_MAPPED_FOR_DISK = 64


class Loaded(NamedTuple):
    model: Model
    intake: Intake
    backend: CpuBackend


class Opened(NamedTuple):
    checkpoint: Checkpoint
    settings: Settings
    model: Model
    prompts: Prompts


def open_model(source: Source, settings: Settings) -> Opened:
    checkpoint, settings = open_fitted(source, settings)
    family, config = read_config(checkpoint.files)
    if source.keep_packed and not checkpoint.matrices:
        checkpoint = kept_artifact(source.keep_packed, checkpoint, settings)
    model, context = read_model(checkpoint), settings.context or config.context
    prompts = Prompts(
        checkpoint.files, config.vocab_size, context, llama_dialog=family.llama_dialog
    )
    return Opened(checkpoint, settings, model, prompts)


def load(source: Source, settings: Settings, taken: int = 0) -> Loaded:
    """`taken` is the memory that other models in this process hold."""
    checkpoint, settings, model, prompts = open_model(source, settings)
    defaults, context, bases = read_defaults(checkpoint.files), prompts.context, None
    if settings.attention == "loki":
        policy_for(settings, model.config)  # refuses a bad setting before the wait
        bases = calibration_for(model, prompts, settings, taken).bases
    backend = CpuBackend(model, settings, context, taken, bases=bases)

    # The scheduler relies on any one request fitting in the pool.
    room = backend.pages * backend.page_tokens
    if context > room:
        if settings.context and settings.given["context"].firm:
            raise SettingsError(
                f"context is {context}, but the K/V pool holds {room} tokens. "
                "Lower context, or raise kv_tokens."
            )
        logger.warning("The context is limited to %d tokens by the K/V pool (kv_tokens).", room)
        prompts.context = room
    intake = Intake(prompts, defaults, isa=backend.isa, speculation=settings.speculation)
    return Loaded(model, intake, backend)


def make_engine(backend: CpuBackend, settings: Settings) -> Engine:
    disk = None
    if settings.cache_dir and settings.caches_prefixes:
        folder = Folder(
            settings.cache_dir, settings.cache_size, backend.page_tokens, backend.page_bytes
        )
        disk = DiskTier(folder, backend.numerics(), backend.threads)
        # The system's first mapping of new memory would be half of the first restore's time.
        backend.map_pages(min(folder.bytes // backend.page_bytes, _PAGES_MAPPED_FOR_DISK))
    elif settings.cache_dir:
        logger.warning("cache_dir has no effect with h2o, or while prefix_cache is off.")
    pager = Pager(
        backend, prefix_cache=settings.caches_prefixes, pin_tokens=settings.pin_tokens, disk=disk
    )
    budget = TimedBudget(settings.max_stall, backend.weight_bytes)
    return Engine(backend, pager, budget, settings.max_batch)


def open_fitted(source: Source, settings: Settings) -> tuple[Checkpoint, Settings]:
    logger.info("Loading %s", source.model)
    checkpoint = open_checkpoint(locate(source, vet=read_config), source)
    return checkpoint, fitted(settings, checkpoint)


def fitted(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """What the model cannot honour is an error from the caller, but a warning from a file."""

    def overrule(name: str, better: Given, reason: str, remedy: str) -> Settings:
        if given := settings.given.get(name):
            problem = f"{given.origin} is {given.value}, but {reason}."
            if given.firm:
                raise SettingsError(f"{problem} {remedy}")
            logger.warning("%s Using %s.", problem, better.value)
        return settings.with_given(name, better)

    _, config = read_config(checkpoint.files)
    if settings.context and settings.context > config.context:
        reason = f"the model has positions for {config.context} tokens"
        settings = overrule(
            "context", Given(config.context, "the model"), reason, "Choose at most that."
        )
    if checkpoint.dtype:
        compiled = Given(checkpoint.dtype, "the artifact")
        if settings.dtype != checkpoint.dtype:
            reason = f"{checkpoint.files.place} was compiled in {checkpoint.dtype}"
            settings = overrule("dtype", compiled, reason, "Leave it out, or compile again.")
        settings = settings.over({"dtype": compiled})
    return settings
