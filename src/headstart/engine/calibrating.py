"""Runs a model densely to learn the principal components of its keys."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np

from headstart.backends.cpu.backend import CpuBackend
from headstart.engine.budget import TimedBudget
from headstart.engine.engine import Engine
from headstart.engine.intake import Intake
from headstart.engine.pager import Pager
from headstart.engine.prompts import Prompts
from headstart.errors import SettingsError
from headstart.model.calibration import Calibration, KeyStatistics, Weights, read_calibration
from headstart.model.config import Config
from headstart.model.rankers import Floats
from headstart.model.weights import Model
from headstart.progress import progress
from headstart.sampling.params import SamplingParams
from headstart.settings import Settings

logger = logging.getLogger(__name__)

_WINDOW = 2048
_OPENINGS = "The", "In", "After", "She", "Q:", "1.", "def", "#"
_GENERATED_TOKENS = 384  # after each


def calibrate(
    model: Model,
    prompts: Prompts,
    settings: Settings,
    tokens: Sequence[int] | None = None,
    *,
    after_rope: bool = False,
    taken: int = 0,
) -> Calibration:
    """From these tokens or, without any, from text that the model generates."""
    statistics, window = KeyStatistics(model.config), min(_WINDOW, prompts.context)
    room = len(_OPENINGS) * (_GENERATED_TOKENS + 64)
    dense = Settings(**settings.model_dump(include={"dtype", "threads", "isa"}), kv_tokens=room)
    observe = partial(_add_keys, statistics, model.config, after_rope)
    backend = CpuBackend(model, dense, window, taken, observe=observe)
    budget = TimedBudget(dense.max_stall, backend.weight_bytes)
    engine = Engine(backend, Pager(backend, prefix_cache=False), budget, dense.max_batch)
    intake = Intake(prompts, SamplingParams(), isa=backend.isa, speculation=False)

    if tokens is None:
        options = {"max_tokens": _GENERATED_TOKENS, "ignore_eos": True}
        requests = [intake.request(text, options | {"seed": i}) for i, text in enumerate(_OPENINGS)]
    else:
        windows = (tokens[start : start + window] for start in range(0, len(tokens), window))
        requests = [intake.request(each, {"max_tokens": 0}) for each in windows]
    with progress("Calibrating", len(requests) * (1 if tokens else _GENERATED_TOKENS)) as advance:
        for _ in engine.run(requests):
            advance(1)
    return statistics.fit(Weights.of(model), after_rope)


def calibration_for(model: Model, prompts: Prompts, settings: Settings, taken: int) -> Calibration:
    """The file that was given, or the one in the usual place, or else a new one to keep there."""
    weights = Weights.of(model)
    if settings.calibration:
        return read_calibration(settings.calibration.expanduser(), weights, model.config)
    path = weights.usual_path
    if path.exists():
        try:
            logger.info("Loki uses the calibration in %s", path)
            return read_calibration(path, weights, model.config)
        except SettingsError as error:
            logger.warning("%s", error)
    logger.warning(
        "Loki has no calibration for this model, so it calibrates itself on text that the model "
        "generates. `headstart calibrate MODEL --text FILE` does so on text of yours."
    )
    calibration = calibrate(model, prompts, settings, taken=taken)
    try:
        calibration.save(path)
    except OSError as error:
        logger.warning("Cannot keep it in %s (%s), so every start does this.", path, error.strerror)
    return calibration


def _add_keys(
    statistics: KeyStatistics,
    config: Config,
    after_rope: bool,
    layer: int,
    qkv: Floats,
    turns: Floats | None = None,
) -> None:
    heads = qkv.reshape(len(qkv), -1, config.head_size)
    keys = heads[:, config.heads : config.heads + config.kv_heads]
    if after_rope and turns is not None:
        cos, sin = np.split(turns[:, None], 2, axis=-1)
        first, second, rest = np.split(keys, [cos.shape[-1], turns.shape[-1]], axis=-1)
        keys = np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)
    statistics.add(layer, keys)
