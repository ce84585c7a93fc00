"""Start-up time, peak memory, and the size of an installation made outside the checkout."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import common
from common import Corpus
from peers import Peers
from servers import HttpSubject, headstart_command, running

from headstart.measure import workloads
from headstart.measure.local import LocalEngine
from headstart.settings import Settings

PROMPT_TOKENS, NEW_TOKENS = 3000, 64


def seconds_to_start(command: list[object]) -> float:
    with running(command) as server:
        return server.seconds_to_start


def peak_bytes(command: list[object], model: str, corpus: Corpus) -> int:
    with running(command) as server:
        subject = HttpSubject(server.url, model, corpus)
        workloads.run_cold(subject, [corpus.prompt(PROMPT_TOKENS)], NEW_TOKENS)
        return server.peak_bytes()


def installed_bytes(source: str, model: str, corpus: Corpus) -> int:
    """The disk space of a new environment, pip included, once it has answered a request."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([f"{folder}/bin/pip", "install", "--quiet", source], check=True)
        with running([f"{folder}/bin/headstart", "serve", model], cwd=folder) as server:
            workloads.run_cold(HttpSubject(server.url, model, corpus), [corpus.prompt(50)], 8)
        return int(subprocess.check_output(["du", "-sk", folder]).split()[0]) * 1024


def installation_sizes(model: str, corpus: Corpus) -> tuple[int, int]:
    """From a wheel, and from a git URL."""
    with tempfile.TemporaryDirectory() as folder:
        build = ["wheel", "--quiet", "--no-deps", "--wheel-dir", folder, common.ROOT]
        subprocess.run([sys.executable, "-m", "pip", *build], check=True)
        from_wheel = installed_bytes(str(*Path(folder).glob("*.whl")), model, corpus)
    return from_wheel, installed_bytes(f"git+{common.ROOT.as_uri()}", model, corpus)


def main() -> None:
    arguments = common.parser(__doc__).parse_args()
    model, corpus = arguments.model, Corpus(arguments.model, arguments.text)
    peers = Peers(arguments.peers, model, arguments.threads)
    commands = {
        "Headstart": headstart_command(model, arguments.threads),
        "llama-server, 8 slots": peers.llama_server_command(one_stream=False),
        "llama-server, 1 slot": peers.llama_server_command(one_stream=True),
    }
    peaks = [peak_bytes(command, model, corpus) for command in commands.values()]
    starts = {name: partial(seconds_to_start, command) for name, command in commands.items()}
    seconds = common.in_turns(starts, arguments.rounds)

    from_wheel, from_git = installation_sizes(model, corpus)

    engine = LocalEngine(model, Settings())
    weights = engine.bytes_for_a_token(0)
    kv = engine.bytes_for_a_token(PROMPT_TOKENS + NEW_TOKENS) - weights
    common.publish(
        "footprint",
        arguments,
        ["", *commands],
        ["From launch to healthy, s", *(f"{each:.2f}" for each in seconds.values())],
        [
            f"Peak memory for a {PROMPT_TOKENS:,}-token prompt, MB",
            *(f"{p / 1e6:.0f}" for p in peaks),
        ],
        ["Of that, packed weights and KV, MB", f"{weights / 1e6:.0f} + {kv / 1e6:.0f}", "", ""],
        ["Installed from a wheel, MB", f"{from_wheel / 1e6:.0f}", "", ""],
        ["Installed from a git URL, MB", f"{from_git / 1e6:.0f}", "", ""],
    )


if __name__ == "__main__":
    main()
