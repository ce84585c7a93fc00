"""Loki's throughput benchmark: a large batch of long prompts, dense beside sparse."""

import logging
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from headstart.engine.request import Request
from headstart.engine.sequence import SequenceState
from headstart.errors import SettingsError
from headstart.measure.local import LocalEngine
from headstart.measure.texts import Text
from headstart.settings import Given, Settings

logger = logging.getLogger(__name__)

Report = dict[str, Any]  # docs/sparse.md describes its keys


@dataclass(frozen=True)
class Load:
    batch: int
    prompt_tokens: int
    new_tokens: int
    seed: int = 0

    def engine(
        self, model: str, settings: Settings, beside: LocalEngine | None = None
    ) -> LocalEngine:
        """With room for the whole batch, and with every token decoded in a step of its own."""
        length = self.prompt_tokens + self.new_tokens
        room = self.batch * (length + 128)
        fixed = {
            "context": length,
            "kv_tokens": room,
            "max_batch": self.batch,
            "speculation": False,
        }
        for name, value in fixed.items():
            settings = settings.with_given(name, Given(value, f"the batch's {name}", explicit=True))
        try:
            return LocalEngine(
                model, settings, reserved_bytes=beside.backend.reserved_bytes if beside else 0
            )
        except SettingsError as error:
            if "kv_tokens" not in str(error):
                raise
            raise SettingsError(f"{error} Here, lower --batch for that.") from None


class Cohort:
    """Requests that wait for each other after their first token, and then decode in step."""

    def __init__(self, local: LocalEngine, load: Load) -> None:
        self._local, self._load = local, load
        self._held: list[SequenceState] = []
        self.prefill_seconds, self.kv_bytes = 0.0, 0
        self.steps: list[float] = []
        self.profile, self.stages = Counter[str](), Counter[str]()

    def read(self, prompt: Sequence[int]) -> None:
        engine, start = self._local.engine, time.perf_counter()
        sequence, _ = next(engine.run([self._request(prompt)]))
        engine.scheduler.running.remove(sequence)
        self._held.append(sequence)
        self.prefill_seconds += time.perf_counter() - start
        self.kv_bytes += len(sequence.page_table) * self._local.backend.page_bytes

    def copy_first(self) -> None:
        """Another request with the same K/V, in pages of its own: as slow to decode, and free."""
        kv_cache, first = self._local.engine.kv_cache, self._held[0]
        twin = SequenceState(self._request(first.request.prompt_token_ids))
        kv_cache.set_limits(twin)
        twin.token_ids.append(first.token_ids[-1])
        twin.num_computed_tokens = twin.next_logits_pos = first.num_computed_tokens
        twin.num_evicted_tokens = first.num_evicted_tokens
        kv_cache.allocate_slots(twin, len(twin.token_ids))
        for source, target in zip(first.page_table, twin.page_table, strict=False):
            self._local.backend.copy_page(source, target)
        self._held.append(twin)

    def step(self) -> None:
        engine, backend = self._local.engine, self._local.backend
        engine.scheduler.running += self._held
        self._held = []
        backend.take_profile(), backend.take_stages()
        start = time.perf_counter()
        pieces = list(engine.step_or_raise())
        self.steps.append(time.perf_counter() - start)
        assert len(pieces) == self._load.batch, "the pool was made to hold them all"
        self.profile.update(backend.take_profile())
        self.stages.update(backend.take_stages())

    def _request(self, prompt: Sequence[int]) -> Request:
        seed = self._load.seed + len(self._held)
        options = {"max_tokens": self._load.new_tokens, "seed": seed, "ignore_eos": True}
        return self._local.input_processor.request(prompt, options | {"temperature": 1})


def dense_twin(settings: Settings) -> Settings:
    dense = settings.with_given("attention", Given("dense", "the baseline"))
    return dense.with_given("sparse_prefill", Given(False, "the baseline"))


def decode_in_turns(cohorts: Sequence[Cohort], load: Load) -> None:
    """Step by step, so that a drift in the machine's speed hits them all alike."""
    for _ in range(load.new_tokens - 1):
        for cohort in cohorts:
            cohort.step()


def run_throughput(
    model: str, settings: Settings, text: Text, load: Load, warm_ups: int, runs: int
) -> Report:
    sparse = load.engine(model, settings)
    engines = {"dense": load.engine(model, dense_twin(settings), beside=sparse), "sparse": sparse}
    tokens = text.tokens(sparse.input_processor.renderer, least=load.prompt_tokens)
    offsets, timed = random.Random(load.seed), []
    for run in range(warm_ups + runs):
        logger.info("Run %d of %d", run + 1, warm_ups + runs)
        cohorts = {name: Cohort(engine, load) for name, engine in engines.items()}
        for _ in range(load.batch):
            start = offsets.randint(0, len(tokens) - load.prompt_tokens)
            for cohort in cohorts.values():
                cohort.read(tokens[start : start + load.prompt_tokens])
        decode_in_turns(list(cohorts.values()), load)
        timed += [cohorts] * (run >= warm_ups)

    dense, faster = (_figures([each[name] for each in timed], load) for name in engines)
    return {
        "model": model,
        **sparse.hardware,
        "attention": settings.attention,
        "kernels": "reference" if settings.reference_kernels else "tuned",
        **vars(load),
        "dense": dense,
        "sparse": faster,
        "speedup": {
            "with_prefill": faster["tokens_per_second"] / dense["tokens_per_second"],
            "decode": faster["decode_tokens_per_second"] / dense["decode_tokens_per_second"],
            "attention": dense["attention_seconds"] / faster["attention_seconds"],
        },
    }


def _figures(cohorts: Sequence[Cohort], load: Load) -> Report:
    steps = load.new_tokens - 1
    whole = median(each.prefill_seconds + sum(each.steps) for each in cohorts)
    step = median(sum(each.steps) for each in cohorts) / steps
    stages = {name: median(each.stages[name] for each in cohorts) for name in cohorts[0].stages}
    return {
        "tokens_per_second": load.batch * load.new_tokens / whole,
        "decode_tokens_per_second": load.batch / step,
        "step_seconds": step,
        "attention_seconds": median(each.profile["attention"] for each in cohorts) / steps,
        "stages": {name: seconds / steps for name, seconds in stages.items() if seconds},
    }
