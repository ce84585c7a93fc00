"""Each benchmark runs to its table, on a tiny model and a smaller load. No figure is judged."""

import os
import re
import subprocess
import sys

import checkpoints
import common
import cores
import pytest
import stand_in_peers
from paths import ROOT, SUPPORT

BENCHMARKS = ROOT / "benchmarks"
slow = pytest.mark.slow(group="benchmarks")

# A script and its flags, and Python that shrinks the load by changing the script's globals.
RUNS = {
    "agent_loop": "TURNS, PREAMBLE_TOKENS, RESULT_TOKENS = 2, 100, 20",
    "caching": """
        DOCUMENT_TOKENS = 200
        GREEDY["logits_processors"] = ["slowly"]  # so that a stream outlasts the prompt beside it
        usual_command = headstart_command
        headstart_command = lambda *words: usual_command(*words, "--plugin=user_code:slowly")
        from types import SimpleNamespace
        time = SimpleNamespace(sleep=lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.3)))
    """,
    "chats": "CHATS, TURNS = 2, 2",
    "compare --quality-tokens=50": "PROMPT_TOKENS, CONTEXTS, CLIENTS = (50, 100), (64,), 2",
    "constraint_accuracy": "PEOPLE = PEOPLE[:2]",
    "constraints": "NEW_TOKENS = 4",
    "cores": """
        small = {"hidden_size": 64, "intermediate_size": 9, "num_attention_heads": 1}
        SHAPES, PROMPT_TOKENS = {"Llama": LLAMA_2_13B | small | {"vocab_size": 50}}, 100
    """,
    "embeddings": """
        import encoders, sys
        PASSAGES, QUERIES, sys.argv[1] = 5, 3, str(encoders.write_encoder(Path("encoder")))
    """,
    "footprint": "installation_sizes = lambda *_: (0, 0)",  # which compiles the C++ twice
    "large_model --layers=1": "WIDTH, MLP_WIDTH, HEADS, VOCABULARY = 64, 96, 2, 400",
    "lora": "PROMPT_TOKENS, NEW_TOKENS = 50, 4",
    "migration": "PROMPT_TOKENS = (50,)",
    "models": """
        PUBLISHED, PROMPT_TOKENS, NEW_TOKENS = (), (50,), 2
        small = {"hidden_size": 32, "intermediate_size": 9, "vocab_size": 50}
        SHAPES = {"LFM2": SHAPES["LFM2-1.2B"] | small}
    """,
    "overhead": "NEW_TOKENS = 16",
    "precision": "PROMPT_TOKENS, NEW_TOKENS = 50, 4",
    "quantized --quality-tokens=50": """
        import compare, sys
        compare.PROMPT_TOKENS, FILES, Peers.path = (50, 100), ("Q4_0",), lambda *_: sys.argv[1]
    """,
    "replicas": "REAL = REAL._replace(chats=2, turns=2); SIMULATED = REAL",
    "scaling": "CLIENTS = (2,)",
    "shapes": "EDGES, LENGTHS = EDGES[:3], [64, 65, 500]",
    "sharing {encoders}": """
        SECONDS, PASSAGES, PROMPT_TOKENS = 0.1, 4, 100
        usual_command, follow = headstart_command, HttpSubject.following
        headstart_command = lambda *words: usual_command(*words, "--plugin=user_code:slowly")
        slow = {"logits_processors": ["slowly"]}  # so that a stream outlasts the load beside it
        HttpSubject.following = lambda self, body: follow(self, body | slow)
    """,
    "sizes --scale=0.001": """
        import atexit, contextlib, functools  # to start one server for all the requests
        atexit.register((servers := contextlib.ExitStack()).close)
        start = functools.cache(lambda *words, usual=running: servers.enter_context(usual(words)))
        running = lambda command: contextlib.nullcontext(start(*command))
    """,
    "skimming --squad=squad.json --skim-model=bm25 --questions=1": """
        import json
        cases = hard_cases("held-out")
        answer = {"text": "1889", "answer_start": cases[0].document.index("1889")}
        asked = {"question": "When did the first train run?", "answers": [answer]}
        article = {"paragraphs": [{"context": cases[0].document, "qas": [asked]}]}
        Path("squad.json").write_text(json.dumps({"data": [article, article]}))
        hard_cases, LONG, NEW_TOKENS = lambda _: cases[::9], 5000, 2
    """,
    "soak --minutes=0.05 --clients=4 --skim-model=bm25 {encoders}": "DOCUMENTS = 2",
    "sparse --part=methods --pass-keys=1": "WINDOW, SCORED_TOKENS = 256, 256",
    "sparse --part=loki": "",
    "sparse --part=calibrations --calibration-text=prose.txt": "WINDOW, SCORED_TOKENS = 256, 256",
    "sparse --part=prefill --pass-keys=1": "PREFILL_LENGTHS = (500,)",
    "speculation": "",
}
SHRINK_AND_RUN = """
import gc, importlib, random, sys, textwrap
gc.set_threshold(10_000)
random.seed(0)
script = importlib.import_module(sys.argv.pop(1))
exec(textwrap.dedent(sys.argv.pop(1)), vars(script))
script.main()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = checkpoints.llama(max_position_embeddings=4096, num_hidden_layers=1)
    return checkpoints.write(tmp_path_factory.mktemp("model"), config)


@pytest.fixture(scope="module")
def peers(model, tmp_path_factory):
    return stand_in_peers.install(tmp_path_factory.mktemp("peers"), model)


@slow
@pytest.mark.parametrize("run", RUNS)
def test_a_benchmark_prints_its_table(run, model, peers, embedder, reranker, tmp_path):
    script, *flags = run.format(encoders=f"--embedder={embedder} --reranker={reranker}").split()
    (tmp_path / "prose.txt").write_text(checkpoints.PROSE)
    (tmp_path / "page.md").touch()
    (tmp_path / "plots").mkdir()
    flags += ["--text=prose.txt", "--page=page.md", "--rounds=1", "--threads=1", "--peers", peers]
    variables = {
        "PYTHONPATH": f"{SUPPORT / 'loopback_only'}:{SUPPORT}:{BENCHMARKS}",
        "REFUSED_HOSTS": str(tmp_path / "refused"),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # to compile sooner
    }
    done = subprocess.run(
        [sys.executable, "-c", SHRINK_AND_RUN, script, RUNS[run], model, *flags],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert re.search(r"^\| --- .*\n\| .*\d", done.stdout, re.M), done.stdout
    assert not (tmp_path / "refused").exists()


def test_every_benchmark_has_a_smoke_test():
    scripts = {path.stem for path in BENCHMARKS.glob("*.py") if "def main(" in path.read_text()}
    assert scripts == {run.split()[0] for run in RUNS} | {"gpu"}  # test_triton.py rehearses that


def test_the_replay_of_a_job_follows_the_pools_rules():
    overhead = cores.JOB_SECONDS + 2 * cores.WORKER_SECONDS
    assert cores.job_seconds([1, 2, 3], 1) == 6
    assert cores.job_seconds([1, 1, 1], 2) == pytest.approx(2 + overhead)
    assert cores.job_seconds([4, 1, 1, 1, 1, 1], 2) == pytest.approx(5 + overhead)  # one steals two


def test_a_table_replaces_only_its_own_part_of_the_page(tmp_path):
    (page := tmp_path / "page.md").write_text("Before\n<!-- a -->\nold\n<!-- /a -->\nAfter\n")
    arguments = common.parser(None).parse_args([f"--page={page}"])
    common.publish("a", arguments, ["Heading"], ["new"])
    common.publish("absent", arguments, ["Heading"], ["other"])
    table = re.escape("| Heading |\n| --- |\n| new |")
    assert re.fullmatch(
        f"Before\n<!-- a -->\n{table}\n\n.*\n<!-- /a -->\nAfter\n", page.read_text()
    )
