"""What can be known of the GPU code without a GPU."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import triton
from paths import ROOT
from random_weights import LLAMA_2_13B, random_bases, random_model
from stepping import run_sequences, scripted_engine
from triton.backends.compiler import GPUTarget

from headstart.backends.base import BackendConfig
from headstart.backends.torch import backend, kernels
from headstart.backends.torch.triton_attention import TritonAttention
from headstart.engine.request import Request
from headstart.engine.sequence import SequenceState
from headstart.processing.prefill import PrefillTask
from headstart.settings import Settings

THIN = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 50}


@pytest.mark.slow(group="triton")
def test_the_kernels_under_the_interpreter():
    """Triton settles at import whether it interprets, so this takes a process of its own."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--noconftest",
        "-q",
        "tests/gpu/test_kernels_in_triton.py",
    ]
    variables = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]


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
    monkeypatch.setattr(backend, "_best_attention", lambda _: TritonAttention)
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
    return list(compiled.values())


@pytest.mark.builds
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.slow(group="triton")
def test_every_kernel_compiles_once_and_fits_a_small_gpu(architecture, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = compile_launches(monkeypatch, architecture, "bf16", 128)
    public = [
        name
        for name, each in vars(kernels).items()
        if isinstance(each, triton.JITFunction) and name[0] != "_"
    ]
    # Once each, whatever the batch; and that one both with and without a gather.
    assert sorted(each.name for each in compiled) == sorted([*public, "attend_decode"])
    for each in compiled:
        assert f".target sm_{architecture}" in each.asm["ptx"] and each.asm["cubin"]
        assert each.metadata.shared <= (99 if architecture == 80 else 227) * 1024
