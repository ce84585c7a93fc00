"""`headstart eval`: the quality of one set of settings, or of every method against its speed."""

import logging
import tempfile
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from headstart.backends.choice import ATTENTION
from headstart.deployment.opening import open_deployment
from headstart.errors import SettingsError
from headstart.loader.loading import open_fitted, open_model
from headstart.measure.local import LocalEngine
from headstart.measure.quality import Judge, haystacks
from headstart.measure.texts import Text
from headstart.measure.throughput import Cohort, Load, decode_in_turns, dense_twin
from headstart.model.attention import MAX_DENSE_PROMPT, policy_for
from headstart.model.config import Config, read_config
from headstart.settings import Given, Settings

logger = logging.getLogger(__name__)

Report = dict[str, Any]  # docs/sparse.md describes its keys

_METHODS, _SHARES = ("loki", "topk", "sparq", "h2o"), (0.125, 0.25, 0.5)
_TIMED_TOKENS = 12


@dataclass(frozen=True)
class Trial:
    text: Text
    tokens: int
    window: int | None
    prompt_tokens: int
    pass_keys: int
    sweep_batch: int | None  # None: no sweep
    reference: str | None  # the checkpoint that the model was compiled from


def evaluate(model: str, given: Settings, trial: Trial) -> Report:
    settings, windows = _plan(model, given, trial)
    with tempfile.TemporaryFile() as scratch:
        try:
            judge = Judge(_exact(model, settings, trial), windows, trial.prompt_tokens, scratch)
        except OSError as error:
            raise SettingsError(
                f"Cannot keep the reference's logits in {tempfile.gettempdir()}: {error.strerror}. "
                "Lower --tokens, or set TMPDIR."
            ) from None

        def judged(chosen: Settings) -> Report:
            local = LocalEngine(model, chosen)
            figures = _names(chosen) | judge.quality(local)._asdict()
            if trial.pass_keys:
                hidden = haystacks(local.input_processor.renderer, windows[0], trial.pass_keys)
                figures["pass_keys"] = fmean(each.attempt(local).found for each in hidden)
            return figures

        report = {"model": model, "tokens": judge.scored, "window": len(windows[0])}
        report |= {"reference_perplexity": judge.perplexity} | judged(settings)
        if trial.sweep_batch:
            load = Load(trial.sweep_batch, max(1, len(windows[0]) - _TIMED_TOKENS), _TIMED_TOKENS)
            dense = load.engine(model, dense_twin(settings))
            report["processor"], report["batch"] = dense.backend.processor, load.batch
            report["keep_least"] = settings.keep_least
            report["sweep"] = [
                judged(each)
                | _speed(load.engine(model, each, beside=dense), dense, load, windows[0])
                for each in _variants(settings)
            ]
    return report


def _plan(model: str, given: Settings, trial: Trial) -> tuple[Settings, list[list[int]]]:
    with open_deployment(model) as deployment:
        checkpoint, settings, opened, prompts = open_model(
            deployment.source, deployment.settings(given)
        )
    policy_for(settings, opened)  # refuses a bad setting before the wait
    if (
        checkpoint.dtype not in (None, "fp32")
        and not trial.reference
        and not deployment.source.artifact_path
    ):
        raise SettingsError(
            f"{model} was compiled in {checkpoint.dtype}, so it cannot be its own fp32 reference. "
            "Name its checkpoint with --reference."
        )
    if trial.reference:
        _check_reference(trial.reference, opened.config)
    length = trial.window or min(trial.tokens, prompts.context)
    if not trial.prompt_tokens < length <= prompts.context:
        raise SettingsError(
            f"A window of {length} tokens must be longer than --prompt-tokens, and fit the context "
            f"of {prompts.context}. Change --window or --tokens."
        )
    tokens = trial.text.tokens(prompts, least=trial.prompt_tokens + 1, most=trial.tokens)
    read = min(length, len(tokens)) - 1 if settings.attention == "dense" else trial.prompt_tokens
    if settings.sparse_prefill and read <= MAX_DENSE_PROMPT:
        logger.warning(
            "Sparse prefill starts above %d tokens, so it has no part in the perplexity. Raise %s.",
            MAX_DENSE_PROMPT,
            "--tokens" if settings.attention == "dense" else "--prompt-tokens",
        )
    windows = [tokens[start : start + length] for start in range(0, len(tokens), length)]
    return settings, [window for window in windows if len(window) > trial.prompt_tokens]


def _check_reference(reference: str, config: Config) -> None:
    with open_deployment(reference) as deployment:
        checkpoint, _ = open_fitted(deployment.source, Settings())
        if read_config(checkpoint.files)[1].vocab_size != config.vocab_size:
            raise SettingsError(
                f"{reference} has another vocabulary. Name this model's checkpoint."
            )


def _exact(model: str, settings: Settings, trial: Trial) -> LocalEngine:
    exact = dense_twin(settings)
    for name in ("dtype", "kv_dtype"):
        exact = exact.with_given(name, Given("fp32", "the reference's dtype", explicit=True))
    return LocalEngine(trial.reference or model, exact, use_artifact=False)


def _variants(settings: Settings) -> list[Settings]:
    dense = dense_twin(settings)
    methods = dict.fromkeys(
        [*ATTENTION.get(settings.backend or "cpu", _METHODS), settings.attention]
    )
    usual = [
        dense.with_given("attention", Given(method, "the sweep")).with_given(
            "keep", Given(share, "the sweep")
        )
        for method in methods
        for share in _SHARES
        if method != "dense"
    ]
    is_new = settings.sparse_prefill or (
        settings.attention != "dense" and settings.keep not in _SHARES
    )
    return [dense, *usual, *[settings] * is_new]


def _names(settings: Settings) -> Report:
    keep = 1 if settings.attention == "dense" else settings.keep
    label = settings.attention + " + sparse prefill" * settings.sparse_prefill
    logger.info("Evaluating %s, keeping %g", label, keep)
    return {
        "label": label,
        "attention": settings.attention,
        "keep": keep,
        "sparse_prefill": settings.sparse_prefill,
    }


def _speed(local: LocalEngine, dense: LocalEngine, load: Load, tokens: list[int]) -> Report:
    cohorts = [Cohort(local, load), Cohort(dense, load)]
    for cohort in cohorts:
        cohort.read(tokens[: load.prompt_tokens])
        for _ in range(load.batch - 1):
            cohort.copy_first()
    decode_in_turns(cohorts, load)
    own, usual = cohorts
    return {
        "decode_tokens_per_second": load.batch / median(own.steps),
        "decode_speedup": median(b / a for a, b in zip(own.steps, usual.steps, strict=True)),
        "prefill_speedup": usual.prefill_seconds / own.prefill_seconds,
        "kv_share": own.kv_bytes / usual.kv_bytes,
    }
