"""Tensor parallelism: shares, processes and their ends. test_conformance.py has its answers."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import openai
import pytest
from checkpoints import PROSE, edit_tensors
from random_weights import LLAMA_2_13B, random_model
from serving import children, complete, is_running, launched, running_server, wait_until
from typer.testing import CliRunner

from headstart import LLM, EngineError, ModelError, SettingsError
from headstart.backends.tensor_parallel import group
from headstart.cli.app import create_app
from headstart.model.sharding import plan_shards, shard

SPLIT = "--tensor-parallel=2", "--dtype=fp32"


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (40, 40), (32, 8), (14, 2), (5, 1)])
def test_every_number_of_ranks_covers_the_model_once(heads, kv_heads):
    changes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 8}
    config = random_model(LLAMA_2_13B | changes | {"num_hidden_layers": 1}).config
    for ranks in range(1, heads + 1):
        every = plan_shards(config, ranks)
        assert [head for share in every for head in share.heads] == list(range(heads))
        assert [column for share in every for column in share.columns] == list(range(13824))
        for share in every:
            assert (
                {head // (heads // kv_heads) for head in share.heads}
                == set(share.kv_heads)
                != set()
            )
    with pytest.raises(SettingsError, match=f"splits {heads} ways at most"):
        plan_shards(config, heads + 1)


def test_a_rank_holds_only_its_share():
    model = random_model(LLAMA_2_13B)
    share = shard(model, 3, 8)
    assert share.matrix_size == model.matrix_size // 8
    assert (
        sum(np.prod(t.shape) for each in share.linears for t in each.tensors) == share.matrix_size
    )


def test_when_a_rank_dies_requests_fail_and_no_process_is_left(tiny):
    with running_server(tiny, "--tensor-parallel=3") as server:
        ranks = children(server.process.pid)
        assert len(ranks) == 2
        stream = complete(server, max_tokens=1000, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        os.kill(ranks[0], signal.SIGKILL)
        with pytest.raises(openai.APIError, match=r"(?i)rank"):
            list(stream)
        assert server.process.wait(30) == 1
        wait_until(lambda: not any(map(is_running, ranks)))


def test_a_rank_does_not_outlive_a_killed_server(tiny):
    with running_server(tiny, *SPLIT) as server:
        (rank,) = children(server.process.pid)
        server.process.kill()
        wait_until(lambda: not is_running(rank))


def test_ranks_on_two_hosts_under_torchrun(tiny):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def torchrun(node):
        flags = f"--nnodes=2 --node-rank={node} --master-addr=127.0.0.1 --master-port={port}"
        return [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *flags.split(),
            "-m",
            "headstart",
            "serve",
        ]

    variables, flags = {"GLOO_SOCKET_IFNAME": "lo"}, (str(tiny), "--dtype=fp32", "--port=0")
    other = subprocess.Popen(
        [*torchrun(1), *flags], env=os.environ | variables, stderr=subprocess.DEVNULL
    )
    try:
        with launched(
            *flags, command=torchrun(0), variables=variables, expect_traceback=None
        ) as server:
            text = complete(server, max_tokens=9, temperature=0).choices[0].text
            assert "on 2 ranks" in server.log()
            ranks = children(server.process.pid) + children(other.pid)
        wait_until(lambda: not any(map(is_running, ranks)))
    finally:
        other.terminate()
        other.wait()
    with LLM(tiny, dtype="fp32") as llm:
        assert text == llm.generate("An object", max_tokens=9, temperature=0).text


@pytest.fixture(scope="module")
def ranks(tiny):
    """Keeps the second rank's process from test to test."""
    before = set(children(os.getpid()))
    with LLM(tiny, tensor_parallel=2) as llm:
        (rank,) = set(children(os.getpid())) - before
        yield llm
    wait_until(lambda: not is_running(rank))


def test_one_ranks_refusal_is_reported_and_leaves_other_models_running(ranks, editable):
    def spoil(tensors):
        tensors["lm_head.weight"][-1] = float("nan")

    edit_tensors(editable, spoil)
    with pytest.raises(ModelError, match=r"Rank 1: The tensor lm_head\.weight holds NaN"):
        LLM(editable, tensor_parallel=2)
    assert len(ranks.generate("An", max_tokens=3, ignore_eos=True).token_ids) == 3


def test_a_rank_that_is_stuck_is_given_up_on(tiny, monkeypatch):
    monkeypatch.setattr(group, "_groups", {})
    monkeypatch.setattr(group, "_TIMEOUT", 0.5)
    before = set(children(os.getpid()))
    with LLM(tiny, tensor_parallel=2) as llm:
        (rank,) = set(children(os.getpid())) - before
        os.kill(rank, signal.SIGSTOP)
        with pytest.raises(EngineError, match="has not answered"):
            llm.generate("An")
    wait_until(lambda: not is_running(rank))


def report(*words):
    done = CliRunner().invoke(create_app(), [*map(str, words), "--json"], catch_exceptions=False)
    return json.loads(done.stdout)


@pytest.mark.parametrize(("backend", "count"), [("torch", 1), ("torch", 2), ("cpu", 2)])
def test_calibrate_eval_and_bench(ranks, tiny, tmp_path, backend, count):
    text, ours, whole = tmp_path / "text", tmp_path / "ours.npz", tmp_path / "whole.npz"
    text.write_text(PROSE[:3000])
    usual = tiny, "--text", text, "--dtype=fp32", f"--threads={count}"
    here = f"--backend={backend}", f"--tensor-parallel={count}"
    report("calibrate", *usual, *here, "--after-rope", "--out", ours)
    report("calibrate", *usual, "--after-rope", "--out", whole)
    assert np.allclose(np.load(ours)["variances"], np.load(whole)["variances"], atol=1e-4)

    loki = "--attention=loki", "--keep=50", "--calibration", ours
    got, expected = (report("eval", *usual, *flags, *loki, "--tokens=150") for flags in (here, ()))
    assert got["kl"] == pytest.approx(expected["kl"], rel=0.02)

    small = "--batch=2", "--prompt-tokens=90", "--new-tokens=3", "--repeats=1", "--warm-ups=0"
    timed = report("bench", *usual, *here, *loki, *small)
    assert (timed["backend"], timed["tensor_parallel"]) == (backend, count)
    assert "selection" in timed["sparse"]["stages"]


def test_bench_beside_the_ceilings(ranks, tiny):
    flags = (
        "--prompt-tokens=50",
        "--decode-contexts=9",
        "--clients=2",
        "--new-tokens=3",
        "--repeats=1",
    )
    timed = report("bench", tiny, *SPLIT, "--backend=torch", *flags)
    assert timed["first_token"][0]["share_of_ceiling"] > 0
    assert "attention" in timed["decode"][0]["profile"]
