"""What `headstart bench` reports and refuses. How fast anything is belongs in benchmarks/."""

import json
import subprocess
from functools import cache

import overhead
import pytest
import torch
import transformers
from serving import HEADSTART
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from headstart import EngineError, _native
from headstart.backends.cpu.sizing import CpuSizing
from headstart.checkpoint.base import Source
from headstart.cli.app import create_app
from headstart.loader.loading import load
from headstart.measure import workloads
from headstart.measure.bench import _Bench
from headstart.measure.local import LocalEngine
from headstart.measure.workloads import Timing
from headstart.settings import Settings

QUICK = ["--repeats=1", "--new-tokens=5", "--decode-contexts=9", "--clients=3"]


def bench(model, *flags):
    return subprocess.run([*HEADSTART, "bench", model, *flags], capture_output=True, text=True)


def test_json_and_a_plot_with_the_usual_lengths_cut_to_the_context(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(_Bench, "_ceilings", cache(_Bench._ceilings))  # once is enough here
    flags = *QUICK, "--json", "--plot", str(tmp_path / "plot.svg")
    report = json.loads(CliRunner().invoke(create_app(), ["bench", str(tiny), *flags]).stdout)
    assert [row["prompt_tokens"] for row in report["first_token"]] == [500, 1023]
    assert [row["context"] for row in report["decode"]] == [9]
    assert [row["clients"] for row in report["concurrency"]] == [3]
    for row in report["first_token"]:
        assert row["share_of_ceiling"] == row["operations_per_second"] / row["ceiling"] > 0
        assert {"attention", "head", "linear 132x200", "python"} <= row["profile"].keys()
    assert "first token, s" in (tmp_path / "plot.svg").read_text()


def test_tables_and_a_profile(tiny, monkeypatch):
    monkeypatch.setattr(_Bench, "_ceilings", lambda _: (1e11, 1e10))  # the test above measures them
    flags = "--prompt-tokens=70", "--profile", "--dtype=bf16"
    printed = CliRunner().invoke(create_app(), ["bench", str(tiny), *QUICK, *flags]).stdout
    for expected in ("bf16 weights", "Cold first token", "p99", "first of 70", "attention"):
        assert expected in printed


def test_the_matrix_unit_is_reported_only_if_it_multiplies_the_weights(tiny):
    def reported(**settings):
        return LocalEngine(str(tiny), Settings(backend="cpu", **settings)).hardware["matrix_unit"]

    isa = _native.supported_isas()[0]
    unit = _native.matrix_unit_for(isa)
    if unit and unit.needs_trial:
        assert reported() in (unit.name, None)
    else:
        assert reported() == (unit and unit.name)
    assert reported(dtype="bf16") is None
    assert reported(isa=isa) is None


def test_the_heading_says_that_the_ceilings_leave_out_a_matrix_unit(tiny, monkeypatch):
    monkeypatch.setattr(_Bench, "_ceilings", lambda _: (1e11, 1e10))
    monkeypatch.setattr(CpuSizing, "matrix_unit", "amx")
    flags = "--prompt-tokens=70", "--dtype=bf16"  # so that no real unit replaces it
    printed = CliRunner().invoke(create_app(), ["bench", str(tiny), *QUICK, *flags]).stdout
    assert f"{_native.supported_isas()[0]} with amx" in " ".join(printed.split())
    assert "measured without amx" in printed


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--prompt-tokens=2,000", "not a list"),
        ("--prompt-tokens=1024", "do not fit the context of 1024"),
        ("--plot=absent/plot.png", "folder that exists"),
    ],
)
def test_bad_flags(tiny, flag, message):
    done = bench(tiny, flag)
    assert done.returncode != 0
    assert message in done.stderr


def test_figures_from_known_arrivals():
    def subject(prompts, new_tokens):
        return [
            Timing([1 + i, 1.5 + i, 2 + i][:new_tokens], new_tokens, 0)
            for i, _ in enumerate(prompts)
        ]

    assert workloads.first_token_seconds(subject, [1]) == 1
    assert workloads.decode_rate(subject, [1], 3) == 2
    assert workloads.burst(subject, [[1]] * 3, 3) == pytest.approx((9 / 4, 2, 2.98, 0.5, 0.5))


@pytest.mark.parametrize("timing", [Timing([1, 2], 2, 1), Timing([1], 1, 0)])
def test_a_run_that_was_cached_or_cut_short_is_refused(timing):
    with pytest.raises(EngineError, match="cold and run to full length"):
        workloads.decode_rate(lambda *_: [timing], [1], 2)


def test_the_operations_counted_agree_with_torchs_counter(tiny):
    """One full layer, of the two; the last only as far as its K and V; one row of the head."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, attn_implementation="eager")
    with FlopCounterMode(display=False, depth=None) as counter:
        model(torch.ones(1, 100, dtype=torch.long), logits_to_keep=1)
    counts = {name.split(".", 1)[-1]: ops for name, ops in counter.get_flop_counts().items()}
    mm, bmm, first = torch.ops.aten.mm, torch.ops.aten.bmm, counts["model.layers.0"]
    last = sum(counts[f"model.layers.1.self_attn.{name}_proj"][mm] for name in "qkv")
    expected = first[mm] + first[bmm] // 2 + last + counts["lm_head"][mm]
    assert LocalEngine(str(tiny), Settings()).operations_to_first_token(100) == expected


def test_the_bare_steps_that_the_server_is_timed_against_do_the_whole_work(tiny, llm):
    *_, backend = load(Source(str(tiny)), Settings())
    overhead.bare_step_seconds(backend)
    tokens = [1] * (overhead.CONTEXT + overhead.NEW_TOKENS)
    assert (backend.compute_logits(0, 1)[0] == llm.logits(tokens)[-1]).all()
