"""Sparse attention, against transformers running each algorithm in plain numpy."""

import math
import sys

import checkpoints
import numpy as np
import pytest
import torch
import transformers
from checkpoints import gpt2, gptj, llama, log_softmax, mean_kl, opt, random_tokens
from serving import complete, running_server
from stepping import logits_sequence, run_sequences, scripted_engine
from transformers import MistralConfig, Qwen2Config, Qwen3Config

from headstart import LLM, EngineError, RequestError, SettingsError, _native
from headstart.checkpoint.base import Source
from headstart.loader.loading import load
from headstart.settings import Settings

METHODS = ["loki", "topk", "sparq", "h2o"]
TOKENS, PROMPT_LENGTH = random_tokens(290, seed=71), 150
LEAST, FIRST, LAST, DIMENSIONS = 50, 2, 5, 12
SPARSE = {"keep_least": LEAST, "keep_first": FIRST, "keep_last": LAST, "dimensions": DIMENSIONS}
FAMILIES = {
    "gpt2": gpt2(),
    "gptj": gptj(),
    "opt": opt(),
    "mistral": llama(MistralConfig, sliding_window=100, head_dim=24),
    "qwen2": llama(Qwen2Config, num_key_value_heads=1),
    "qwen3": llama(Qwen3Config, head_dim=128),
}


def decoded(folder, chunks=(64,), tokens=TOKENS, prompt_length=PROMPT_LENGTH, **settings):
    """Log-probabilities for every position, as if the tokens past the prompt were generated."""
    backend = load(Source(str(folder)), Settings(**{"dtype": "fp32"} | SPARSE | settings)).backend
    rows = []
    sequence = logits_sequence(tokens, prompt_length, lambda _, row: rows.append(row))
    run_sequences(scripted_engine(backend, chunks), [sequence])
    return log_softmax(np.array(rows))


def softmax(logits):
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def best(tokens, worth, count, newest):
    always = (tokens < FIRST) | (tokens > newest - LAST)
    return np.sort(tokens[np.argsort(-np.where(always, np.inf, worth), kind="stable")[:count]])


def attend(method, keep, queries, keys, values, basis, window):
    """One KV head. `queries` are [token, group, dimension], and already scaled."""
    received, seen, out = np.zeros(len(keys)), np.arange(0), []
    for position, query in enumerate(queries):
        counted = min(position + 1, window) if method == "h2o" else position + 1
        count = max(LEAST, math.ceil(keep * counted)) if keep <= 1 else keep
        seen = np.append(seen, position)
        chosen = seen = seen[seen > position - window]
        if method != "h2o" and position >= PROMPT_LENGTH:
            logits = query @ keys[seen].T
            if method == "loki":
                logits = query @ basis @ (keys[seen] @ basis).T
            if method == "sparq":
                top = np.argsort(-abs(query).sum(0))[:DIMENSIONS]
                share = abs(query[:, top]).sum(1, keepdims=True) / abs(query).sum(1, keepdims=True)
                logits = query[:, top] @ keys[seen][:, top].T / np.sqrt(share)
            chosen = best(seen, softmax(logits).sum(0), count, position)
        weights = softmax(query @ keys[chosen].T)
        out.append(weights @ values[chosen])
        received[chosen] += weights.sum(0)
        if method == "h2o" and position >= PROMPT_LENGTH - 1:
            seen = seen[seen > position + 1 - window]
            seen = best(seen, received[seen], count, position)
    return out


def reference(folder, method, keep):
    bases = load(Source(str(folder)), Settings(attention=method, **SPARSE)).backend.policy.bases

    def attention(module, queries, keys, values, mask, scaling, sliding_window=None, **_):
        queries, keys, values = (each[0].double().numpy() for each in (queries, keys, values))
        groups = (queries * scaling).reshape(len(keys), -1, *queries.shape[1:]).swapaxes(1, 2)
        by_head = [None] * len(keys) if bases is None else bases[module.layer_idx]
        heads = zip(groups, keys, values, by_head, strict=True)
        out = [attend(method, keep, *head, sliding_window or 10**6) for head in heads]
        return torch.tensor(np.concatenate(out, axis=1))[None].float(), None

    transformers.AttentionInterface.register("plain", attention)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="plain")
    with torch.no_grad():
        return log_softmax(model(torch.tensor([TOKENS])).logits[0])


def assert_alike(got, expected):
    """Rounding may settle a near tie for the last place the other way, which moves one row."""
    assert np.quantile(abs(got - expected).max(axis=1), 0.97) < 1e-3


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    return {name: checkpoints.write(folder / name, config) for name, config in FAMILIES.items()}


@pytest.fixture(scope="module")
def dense(tiny):
    return decoded(tiny)


@pytest.mark.parametrize("keep", [0.3, 70])
@pytest.mark.parametrize("method", METHODS)
def test_each_method_against_numpy(tiny, dense, method, keep):
    expected = reference(tiny, method, keep)
    assert abs(expected - dense)[PROMPT_LENGTH:].max(axis=1).min() > 1e-2
    for isa in _native.supported_isas():
        assert_alike(decoded(tiny, attention=method, keep=keep, isa=isa), expected)


@pytest.mark.parametrize(
    ("method", "keep"), [*zip(METHODS, [40, 0.3, 40, 40], strict=True), ("h2o", 0.6)]
)
def test_within_a_sliding_window(families, method, keep):
    folder = families["mistral"]
    assert_alike(decoded(folder, attention=method, keep=keep), reference(folder, method, keep))


@pytest.mark.parametrize("family", FAMILIES)
def test_keeping_every_token_is_dense_and_loki_on_all_dimensions_is_top_k(families, family):
    folder = families[family]
    dense = decoded(folder)
    for method in METHODS:
        assert abs(decoded(folder, attention=method, keep=1) - dense).max() < 1e-4
    assert_alike(decoded(folder, attention="loki", dimensions=1), decoded(folder, attention="topk"))


@pytest.mark.parametrize("dtype", ["int8", "bf16", "fp16"])
@pytest.mark.parametrize("method", METHODS)
def test_in_fewer_bits_and_however_it_is_chunked(tiny, dense, method, dtype):
    exact, rough = (decoded(tiny, attention=method, kv_dtype=each) for each in ("fp32", dtype))
    assert mean_kl(exact, rough) < mean_kl(dense, exact) / 4
    assert np.array_equal(rough[:PROMPT_LENGTH], decoded(tiny, kv_dtype=dtype)[:PROMPT_LENGTH])
    if method != "h2o":  # whose sums of attention depend on the chunks in their last bit
        other = decoded(tiny, (1, 37), attention=method, kv_dtype=dtype, threads=3)
        assert np.array_equal(rough, other)


@pytest.mark.parametrize("method", METHODS[:3])
def test_the_reference_kernels_agree(tiny, method):
    assert_alike(*(decoded(tiny, attention=method, reference_kernels=r) for r in (True, False)))


def test_a_method_of_ones_own(tiny, families, tmp_path, monkeypatch):
    (tmp_path / "my_methods.py").write_text(
        "def recent(queries, keys, layer, kv_head): return range(-len(keys), 0)\n"
        "def broken(queries, keys, layer, kv_head): return [1]\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    windowed = families["mistral"]
    options = {"attention": "my_methods:recent", "keep": 30, "keep_first": 0, "prompt_length": 1}
    recent = decoded(windowed, **options)
    narrow = checkpoints.write(
        tmp_path / "narrow", llama(MistralConfig, sliding_window=30, head_dim=24)
    )
    assert abs(recent - checkpoints.reference_logprobs(narrow, TOKENS)).max() < 1e-3
    with pytest.raises(EngineError, match="one number for each"):
        decoded(tiny, attention="my_methods:broken")


@pytest.mark.parametrize("method", METHODS)
def test_batched_cached_drafted_or_preempted_an_answer_is_the_same(tiny, method):
    prompts = [random_tokens(length, seed=72) for length in (200, 130, 70, 5)]
    options = {"max_tokens": 250, "temperature": 0, "ignore_eos": True}
    settings = {"attention": method, "dtype": "fp32", "keep": 0.7, "keep_least": 0}
    with LLM(tiny, prefix_cache=False, speculation=False, **settings) as alone:
        expected = [alone.generate(prompt, **options).token_ids for prompt in prompts]
    with LLM(tiny, kv_tokens=512, **settings) as crowded:
        assert [answer.token_ids for answer in crowded.generate(prompts, **options)] == expected
        pool = crowded._client.dispatcher._engine.kv_cache.pool
        assert pool.available == pool.num_pages


def test_only_what_a_prompt_computed_is_shared_and_only_with_the_same_settings(tiny, tmp_path):
    def cached(tokens, **settings):
        with LLM(tiny, cache_dir=tmp_path, **settings) as llm:
            answer = llm.generate(tokens, max_tokens=100, ignore_eos=True)
            return answer.cached_tokens, tokens + answer.token_ids

    _, longer = cached(TOKENS, attention="loki")
    assert cached(longer, attention="loki", keep=0.5)[0] == len(TOKENS)
    others = [{}, {"attention": "loki", "dimensions": 0.5}, {"attention": "topk"}]
    others += [{"sparse_prefill": True}, {"sparse_prefill": True, "prefill_coverage": 0.5}]
    others += [{"attention": "h2o"}] * 2
    assert [cached(TOKENS, **settings)[0] for settings in others] == [0] * len(others)


def test_h2o_frees_what_it_evicts(tiny):
    _, input_processor, backend = load(
        Source(str(tiny)), Settings(attention="h2o", keep=100, kv_tokens=1024)
    )
    engine, options = scripted_engine(backend, (512,)), {"max_tokens": 50, "ignore_eos": True}
    requests = [input_processor.request(random_tokens(600, seed), options) for seed in range(4)]
    most_streams = 0
    for _ in engine.run(requests):
        streams = [request for request in engine.scheduler.running if request.has_output]
        assert all(len(request.page_table) == 2 for request in streams)
        most_streams = max(most_streams, len(streams))
    assert most_streams == 4  # in a pool that holds one of their prompts
    with LLM(tiny, attention="h2o") as llm, pytest.raises(RequestError, match="h2o off"):
        llm.prefill("a")


def test_sparse_prefill(tmp_path):
    folder = checkpoints.write(tmp_path, llama(max_position_embeddings=4096, num_hidden_layers=1))
    tokens = random_tokens(2100, seed=73)

    def read(chunks=(300, 171), **settings):
        return decoded(folder, chunks, tokens, len(tokens), **settings)

    dense = read()
    assert abs(read(sparse_prefill=True, prefill_coverage=1) - dense).max() < 1e-4
    errors = [abs(read(sparse_prefill=True, prefill_coverage=c) - dense).max(1) for c in (0.9, 0.5)]
    assert 0 < errors[0].mean() < errors[1].mean()
    assert not errors[1][:1024].any()
    assert not errors[1][-64:].any()
    short = decoded(folder, (300,), tokens[:2000], 2000, sparse_prefill=True)
    assert np.array_equal(short, dense[:2000])
    with_rows = read((77, 500), sparse_prefill=True, prefill_coverage=0.5, attention="topk")
    assert np.array_equal(abs(with_rows - dense).max(1), errors[1])


def test_through_the_server(tiny, tmp_path):
    flags = "--attention", "loki", "--keep", 40, "--dimensions", 0.5
    with running_server(tiny, *flags, variables={"XDG_CACHE_HOME": tmp_path}) as server:
        text = complete(server, TOKENS, max_tokens=30, seed=1).choices[0].text
        assert "calibrates itself on text that the model generates" in server.log()
    (calibration,) = tmp_path.glob("headstart/calibrations/*")
    with LLM(tiny, attention="loki", keep=40, dimensions=32, calibration=calibration) as llm:
        assert llm.generate(TOKENS, max_tokens=30, seed=1).text == text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention": "lokki"}, "Use dense, loki, topk, h2o, sparq"),
        ({"attention": "nowhere:rank"}, "Cannot load attention nowhere:rank"),
        ({"attention": "math:pi"}, "is not a function"),
        ({"keep": 0}, "keep is 0"),
        ({"keep": 2.5}, "a whole count"),
        ({"keep": math.nan}, "keep is nan"),
        ({"keep": 20}, "alone keep 36 tokens"),
        ({"keep_last": -1}, "keep_last is -1"),
        ({"dimensions": 65}, "heads have 64"),
        ({"prefill_coverage": 1.5}, "prefill_coverage is 1.5"),
        ({"attention": "h2o", "sparse_prefill": True}, "Turn sparse_prefill off"),
    ],
)
def test_a_setting_out_of_range(tiny, settings, message):
    with pytest.raises(SettingsError, match=message):
        LLM(tiny, **{"attention": "loki"} | settings)
