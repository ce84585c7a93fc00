"""The real server on a GPU beside transformers, and Loki, on random weights of two Llamas' shapes.

It needs no network, 60 GB on the GPU, and 26 GB each in memory and in TMPDIR.
Without a GPU it is a rehearsal: everything runs, at a tiny size, and the figures mean nothing.
"""

import argparse
import gc
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import common
import torch
from gpu_loki import loki_rows
from random_weights import LLAMA_2_13B, LLAMA_3_8B, random_model, word, write_offline_checkpoint
from servers import HttpSubject, headstart_command, running

from headstart.backends.floats import best_rate
from headstart.backends.torch.weights import DTYPES

os.environ["HF_HUB_OFFLINE"] = "1"

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", "bf16") if ON_GPU else ("cpu", "fp32")
SHAPES = {"Llama-2-13B": LLAMA_2_13B, "Llama-3-8B": LLAMA_3_8B}
TINY = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "vocab_size": 400,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
SAMPLING = {
    "greedy": {"temperature": 0},
    "temperature 1": {"temperature": 1},
    "top-p 0.9": {"temperature": 1, "top_p": 0.9},
}

# Runs these prompts at once, for so many new tokens each, with these options.
Generate = Callable[[list[list[int]], int, dict[str, float]], object]


class Load(NamedTuple):
    prompt_tokens: tuple[int, ...] = 500, 2000, 3000
    new_tokens: int = 96
    streams: int = 256
    stream_prompt_tokens: int = 32
    loki_streams: int = 16
    loki_prompt_tokens: int = 1988


LOAD = Load() if ON_GPU else Load((14,), 3, 2, 3, 2, 20)


def measure(generate: Generate, vocabulary: int, rounds: int) -> dict[str, float]:
    def seconds(streams: int, length: int, new_tokens: int, sampling: str = "greedy") -> float:
        prompts = [random.choices(range(256, vocabulary), k=length) for _ in range(streams)]
        start = time.perf_counter()
        generate(prompts, new_tokens, SAMPLING[sampling])
        return time.perf_counter() - start

    def typical(length: int, new_tokens: int) -> float:
        seconds(1, length, min(2, new_tokens))  # not timed
        return median(seconds(1, length, new_tokens) for _ in range(rounds))

    first = {length: typical(length, 1) for length in LOAD.prompt_tokens}
    figures = {f"First token of {length:,}, ms": 1e3 * each for length, each in first.items()}
    decoding = typical(shortest := min(first), LOAD.new_tokens) - first[shortest]
    figures["One stream, tokens/s"] = (LOAD.new_tokens - 1) / decoding
    for name in SAMPLING:
        whole = seconds(LOAD.streams, LOAD.stream_prompt_tokens, LOAD.new_tokens, name)
        figures[f"{LOAD.streams} streams, {name}, tokens/s"] = (
            LOAD.streams * LOAD.new_tokens / whole
        )
    return figures


def over_http(
    subject: HttpSubject, prompts: list[list[int]], new_tokens: int, sampling: dict[str, float]
) -> None:
    """Streamed, and with the prompts as text."""
    options = {"max_tokens": new_tokens, "ignore_eos": True, **sampling}
    bodies = [{"prompt": "".join(map(word, prompt)), **options} for prompt in prompts]
    with ThreadPoolExecutor(len(bodies)) as pool:
        for timing in pool.map(subject.time, bodies):
            assert (timing.new_tokens, timing.cached_tokens) == (new_tokens, 0)


def in_transformers(
    model: torch.nn.Module, prompts: list[list[int]], new_tokens: int, sampling: dict[str, float]
) -> None:
    tokens = torch.tensor(prompts, device=DEVICE)
    options = {"do_sample": True, "top_k": 0, **sampling} if sampling["temperature"] else {}
    out = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=new_tokens,
        eos_token_id=None,
        **options,
    )
    assert out.cpu().shape[1] == tokens.shape[1] + new_tokens


def compare(config: dict[str, object], arguments: argparse.Namespace) -> list[list[str]]:
    from transformers import AutoModelForCausalLM

    load = config["vocab_size"], arguments.rounds
    with tempfile.TemporaryDirectory() as folder:
        write_offline_checkpoint(Path(folder), config)
        flags = "--backend=torch", f"--dtype={DTYPE}", "--no-speculation", "--no-prefix-cache"
        with running(headstart_command(folder, arguments.threads, *flags)) as server:
            ours = measure(partial(over_http, HttpSubject(server.url, folder, None)), *load)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[DTYPE]).to(DEVICE)
        theirs = measure(partial(in_transformers, model), *load)
    del model
    free_memory()
    share = bytes_for_a_token(config) / read_bandwidth()
    return [
        ["", "Headstart", "transformers"],
        *([name, f"{ours[name]:,.1f}", f"{theirs[name]:,.1f}"] for name in ours),
        [
            "One stream, share of bandwidth",
            *(f"{each['One stream, tokens/s'] * share:.0%}" for each in (ours, theirs)),
        ],
        ["Start, s", f"{server.seconds_to_start:.0f}", ""],
    ]


def bytes_for_a_token(config: dict[str, object]) -> int:
    model = random_model(config)
    kv = sum(2 * each.heads.kv * each.heads.size for each in model.caches)
    context = min(LOAD.prompt_tokens) + LOAD.new_tokens // 2
    return (model.matrix_size + context * kv) * DTYPES[DTYPE].itemsize


def read_bandwidth() -> float:
    long = torch.ones(2**29 if ON_GPU else 2**20, device=DEVICE)
    return best_rate(long.nbytes, lambda: long.sum().item())


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    arguments, started = common.parser(__doc__).parse_args(), time.perf_counter()

    def publish(title: str, rows: list[list[str]], note: str = "") -> None:
        free_memory()
        where = torch.cuda.get_device_name() if ON_GPU else "a CPU, as a rehearsal at a tiny size"
        setting = f"{title}: random weights in {DTYPE} on {where}, torch {torch.__version__}."
        common.publish(f"gpu {title}" * ON_GPU, arguments, *rows, setting=setting, note=note)
        print(f"({time.perf_counter() - started:.0f} s so far)\n", flush=True)

    for name, config in (SHAPES if ON_GPU else {"A tiny Llama": LLAMA_3_8B | TINY}).items():
        publish(name, compare(config, arguments))
    model = random_model(LLAMA_2_13B if ON_GPU else LLAMA_2_13B | TINY)
    load = LOAD.loki_streams, LOAD.loki_prompt_tokens, min(32, LOAD.new_tokens)
    note = "Only decoding is timed with CUDA graphs. The other rows include launching each kernel."
    publish("Loki", loki_rows(model, DTYPE, *load), note)


if __name__ == "__main__":
    main()
