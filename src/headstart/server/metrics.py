"""Prometheus metrics, under vLLM's names wherever it has one, so that its dashboards work."""

from collections.abc import Callable, Iterator
from operator import attrgetter

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headstart.engine.completion import Completion
from headstart.engine.tally import Tally
from headstart.server.registry import Registry

_SECONDS = [round(10 ** (step / 6), 4) for step in range(-15, 19)]  # 3 ms to 1,000 s
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]

_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between two tokens of an answer.",
    "request_time_per_output_token_seconds": "The mean of that for an answer.",
    "e2e_request_latency_seconds": "From a request's arrival to its last token.",
    "request_queue_time_seconds": "Waiting for the engine, before the first token.",
    "request_prefill_time_seconds": "Reading a prompt, or finding it in the cache.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "Reading and decoding.",
    "request_prompt_tokens": "The length of a prompt.",
    "request_generation_tokens": "The length of an answer.",
    "request_max_num_generation_tokens": "The length of a request's longest answer.",
}
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts, the cached ones included.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Tokens of prompts that were looked for in the cache.",
    "prefix_cache_hits": "Those that were found.",
}
# A name that ends in _total is a counter's.
_OF_AN_ENGINE: dict[str, tuple[str, Callable[[Tally], float]]] = {
    "vllm:num_requests_running": ("Requests in the batch.", attrgetter("running")),
    "vllm:num_requests_waiting": ("Requests waiting for a place in it.", attrgetter("waiting")),
    "vllm:kv_cache_usage_perc": (
        "The share of pages that are held.",
        lambda t: t.held_pages / t.pages,
    ),
    "vllm:num_preemptions_total": ("Requests that lost their pages.", attrgetter("preemptions")),
    "headstart:kv_pages": ("Pages in the pool.", attrgetter("pages")),
    "headstart:kv_pages_held": ("Pages of running requests and of pins.", attrgetter("held_pages")),
    "headstart:kv_pages_cached": (
        "Pages that only the prefix cache keeps.",
        attrgetter("idle_pages"),
    ),
    "headstart:memory_cache_hit_tokens_total": (
        "Tokens found in memory.",
        lambda t: t.cached_tokens - t.restored_tokens,
    ),
    "headstart:disk_cache_hit_tokens_total": (
        "Tokens read from disk.",
        attrgetter("restored_tokens"),
    ),
    "headstart:disk_cache_bytes": ("What the disk cache holds.", attrgetter("disk_bytes")),
    "headstart:drafts_total": ("Guesses, of one token or more.", attrgetter("drafts")),
    "headstart:draft_tokens_total": (
        "Tokens guessed, or forced by a grammar.",
        attrgetter("draft_tokens"),
    ),
    "headstart:accepted_draft_tokens_total": (
        "Those that were right.",
        attrgetter("accepted_draft_tokens"),
    ),
}


class Metrics:
    def __init__(self, models: Registry) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Engines(models))
        labels = ["model_name"]
        self._histograms = {
            name: Histogram(
                f"vllm:{name}",
                text,
                labels,
                registry=registry,
                buckets=_SECONDS if "seconds" in name else _TOKENS,
            )
            for name, text in _HISTOGRAMS.items()
        }
        self._counters = {
            name: Counter(f"vllm:{name}", text, labels, registry=registry)
            for name, text in _COUNTERS.items()
        }
        self._ends = Counter(
            "vllm:request_success",
            "Answers, by how they ended.",
            [*labels, "finished_reason"],
            registry=registry,
        )
        self.responses = Counter(
            "headstart:http_responses", "Replies, by their status.", ["status"], registry=registry
        )

    def expose(self) -> bytes:
        return generate_latest(self._registry)

    def histogram(self, model: str, name: str) -> Histogram:
        return self._histograms[name].labels(model)

    def counter(self, model: str, name: str) -> Counter:
        return self._counters[name].labels(model)

    def first_token(self, model: str, piece: Completion, seconds: float) -> None:
        self.histogram(model, "time_to_first_token_seconds").observe(seconds)
        self.counter(model, "prompt_tokens").inc(piece.prompt_tokens)
        self.counter(model, "prefix_cache_queries").inc(piece.prompt_tokens)
        self.counter(model, "prefix_cache_hits").inc(piece.cached_tokens)

    def last_token(self, model: str, piece: Completion, tokens: int, seconds: float) -> None:
        assert piece.timings
        timings = piece.timings
        reading = timings.cache + timings.prefill
        for name, value in {
            "e2e_request_latency_seconds": seconds,
            "request_queue_time_seconds": timings.queue,
            "request_prefill_time_seconds": reading,
            "request_decode_time_seconds": timings.decode,
            "request_inference_time_seconds": reading + timings.decode,
            "request_time_per_output_token_seconds": timings.decode / (tokens - 1)
            if tokens > 1
            else 0,
            "request_prompt_tokens": piece.prompt_tokens,
            "request_generation_tokens": tokens,
        }.items():
            self.histogram(model, name).observe(value)
        self.ended(model, "length" if piece.finish_reason == "length" else "stop")

    def ended(self, model: str, reason: str, count: int = 1) -> None:
        self._ends.labels(model, reason).inc(count)


class _Engines(Collector):
    """Read at each scrape. `engine` tells replicas apart, and a model's versions."""

    def __init__(self, models: Registry) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        tallies = []
        for served in self._models:
            is_alone = len(self._models.versions(served.name)) == 1
            for number, tally in served.runner.dispatcher.tallies().items():
                engine = str(number) if is_alone else f"{served.version}/{number}"
                tallies.append(([served.name, engine], tally))
        for name, (text, read) in _OF_AN_ENGINE.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(name, text, labels=["model_name", "engine"])
            for labels, tally in tallies:
                family.add_metric(labels, read(tally))
            yield family
