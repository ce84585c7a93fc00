"""What can be known of the GPU code without a GPU."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
from paths import ROOT, SUPPORT
from random_weights import LLAMA_2_13B, random_bases, random_model
from stepping import run_sequences, scripted_engine
from triton.backends.compiler import GPUTarget

from headstart.backends.base import BackendConfig
from headstart.backends.torch import attention_kernels, backend, mlp_kernels, sizing
from headstart.backends.torch.weights import DTYPES
from headstart.engine.request import Request
from headstart.engine.sequence import SequenceState
from headstart.processing.prefill import PrefillTask
from headstart.settings import Settings

THIN = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 50}
EXPERTS = THIN | {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "model_type": "gpt_oss",
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_local_experts": 8,
}


@pytest.mark.slow(group="triton")
def test_make_gpu_as_a_rehearsal(tmp_path):
    variables = {
        "TRITON_INTERPRET": "1",
        "PYTEST_XDIST_AUTO_NUM_WORKERS": "0",  # this test shares the cores already
        "PYTHONPATH": str(SUPPORT / "loopback_only"),
        "REFUSED_HOSTS": str(tmp_path / "refused"),
    }
    command = ["make", "gpu", f"PYTHON={sys.executable}", "ARGS=--rounds=1"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-3000:]
    assert done.stdout.count("| 2 streams, top-p 0.9, tokens/s |") == 1
    assert "| selection |" in done.stdout
    assert not (tmp_path / "refused").exists()


def compile_launches(monkeypatch, architecture, dtype, head_size):
    """Compiles each kernel for the very arguments that Llama-2-13B's heads launch it with."""
    compiled, run = {}, triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )

    def compile_only(kernel, *arguments, warmup, **options):
        result = run(kernel, *arguments, warmup=True, **options)
        compiled[result.hash] = result

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(sizing, "_has_triton", lambda _: True)
    model = random_model(LLAMA_2_13B | THIN | {"head_dim": head_size})
    for attention, bases in (("dense", None), ("loki", random_bases(model))):
        settings = Settings(
            backend="torch", dtype=dtype, attention=attention, kv_tokens=256, threads=1
        )
        sequence = SequenceState(Request([1] * 100, PrefillTask([99])))  # no kernel makes logits
        sequence.num_prompt_tokens = 90
        engine = scripted_engine(
            backend.TorchBackend(model, BackendConfig(settings, 256, bases=bases)), (33, 60, 6, 1)
        )
        run_sequences(engine, [sequence])
    dense = Settings(backend="torch", dtype=dtype, kv_tokens=256, threads=1)
    ops = backend.TorchBackend(experts := random_model(EXPERTS), BackendConfig(dense, 256))._ops
    for rows in (1, 3, 40, 100):
        x, logits = (torch.zeros(rows, width, dtype=DTYPES[dtype]) for width in (256, 8))
        ops.experts(x, logits, experts.layers[0].mlp, norm=None)
    return list(compiled.values())


@pytest.mark.builds
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.slow(group="triton")
def test_every_kernel_compiles_once_and_fits_a_small_gpu(architecture, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = compile_launches(monkeypatch, architecture, "bf16", 128)
    public = [
        name
        for name, each in (vars(attention_kernels) | vars(mlp_kernels)).items()
        if isinstance(each, triton.JITFunction) and name[0] != "_"
    ]
    # Once each, whatever the batch. But decoding goes with and without a gather, and each of the
    # experts' two products has two sizes of tile.
    again = ["attend_decode", *["multiply_experts"] * 3]
    assert sorted(each.name for each in compiled) == sorted(public + again)
    for each in compiled:
        assert f".target sm_{architecture}" in each.asm["ptx"] and each.asm["cubin"]
        assert each.metadata.shared <= (99 if architecture == 80 else 227) * 1024
