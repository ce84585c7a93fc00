"""The xla backend's promises about shapes. test_conformance.py has its answers."""

import jax
import numpy as np
import pytest
from checkpoints import random_tokens

from headstart import LLM
from headstart.backends.base import Batch
from headstart.backends.xla.buckets import Buckets
from headstart.measure.local import LocalEngine
from headstart.settings import Settings

SETTINGS = Settings(backend="xla", kv_tokens=65_536)


@pytest.fixture
def events():
    seen = []

    def note(name, *_, **__):
        seen.append(name.rpartition("/")[2])

    jax.monitoring.register_event_listener(note)
    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.clear_event_listeners()


@pytest.fixture(scope="module")
def local(tiny):
    return LocalEngine(str(tiny), SETTINGS)


def test_nothing_is_compiled_or_even_traced_while_serving(local, tiny, events):
    prompts = [random_tokens(length, length) for length in (*range(1, 40), 129, 257, 1000)]
    requests = [
        local.input_processor.request(
            each, {"max_tokens": 8, "temperature": 0, "prompt_logprobs": 0}
        )
        for each in prompts
    ]
    sequences = {sequence.request: sequence for sequence, _ in local.engine.run(requests)}
    local.backend.import_page(1, local.backend.export_page(0))
    local.backend.copy_page(1, 2)
    assert events == []
    with LLM(tiny, dtype="fp32") as llm:
        expected = llm.generate(prompts, max_tokens=8, temperature=0)
    assert [sequences[each].token_ids[len(each.prompt_token_ids) :] for each in requests] == [
        each.token_ids for each in expected
    ]
    jax.jit(lambda x: x + 1)(1)
    assert "backend_compile_duration" in events  # so the count above could have failed


def test_kv_is_updated_in_place(local):
    backend = local.backend
    places = [store.unsafe_buffer_pointer() for store in backend._pages.kv_caches]
    local([random_tokens(100)], 3)
    backend.copy_page(0, 1)
    assert [store.unsafe_buffer_pointer() for store in backend._pages.kv_caches] == places
    for program in backend._steps.values():  # nor by way of a copy
        assert program.memory_analysis().temp_size_in_bytes < backend._pages.kv_caches[0].nbytes


def test_the_next_start_compiles_nothing(local, tiny, events):
    jax.clear_caches()
    LocalEngine(str(tiny), SETTINGS)
    assert (
        events.count("cache_hits")
        == events.count("backend_compile_duration")
        > len(local.backend._steps)
    )


def test_any_length_is_cut_into_buckets_with_little_padding():
    buckets, before = Buckets(4096, spare_page=64), 0
    for length in range(1, 3001):
        rows, ends = np.arange(length, dtype=np.int32), np.array([0, length])
        batch = Batch(
            rows, rows, rows, ends, ends[1:], np.array([0, 64]), np.arange(64), rows[:0], ends[1:]
        )
        calls = list(buckets.calls(batch))
        assert {call.shape for call in calls} <= set(buckets.shapes)
        assert np.array_equal(np.concatenate([call.rows for call in calls]), rows)
        computed = sum(len(call.inputs.tokens) for call in calls)
        assert length < 500 or computed < 1.15 * length
        assert computed - before <= max(16, length / 7)  # no cliff
        before = computed
