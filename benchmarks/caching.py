"""What the cache and the scheduler do for the first token, beside llama-server."""

import os
import random
import signal
import statistics
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

import common
from peers import Peers
from servers import HttpSubject, headstart_command, running

from headstart.measure.workloads import Timing

DOCUMENT_TOKENS = 3000
QUESTIONS = "\nQuestion: who is this about?", "\nQuestion: in which year did it all begin?"
GREEDY = {"temperature": 0, "ignore_eos": True}

Figures = dict[str, float]


class Client:
    def __init__(self, url: str, model: str, corpus: common.Corpus) -> None:
        self._subject, self._corpus = HttpSubject(url, model, corpus), corpus

    def text(self, tokens: int) -> str:
        return self._corpus.spell(self._corpus.prompt(tokens))

    def ask(self, prompt: str, new_tokens: int = 1) -> Timing:
        return self._subject.time({"prompt": prompt, "max_tokens": new_tokens} | GREEDY)

    def first_token(self, prompt: str) -> float:
        return self.ask(prompt).arrivals[0]

    def waiting_for(self, prompt: str) -> AbstractContextManager[object]:
        return self._subject.sent({"prompt": prompt, "max_tokens": 1} | GREEDY)

    @contextmanager
    def streaming(self) -> Iterator[list[float]]:
        """Keeps a stream running, and fills a list with the times of its pieces."""
        body = {"prompt": self.text(32), "max_tokens": 3000, "seed": 0} | GREEDY
        with self._subject.following(body | {"temperature": 1}) as arrivals:
            time.sleep(0.5)
            yield arrivals


def second_question(client: Client) -> Figures:
    document = client.text(DOCUMENT_TOKENS)
    cold, warm = (client.first_token(document + question) for question in QUESTIONS)
    return {"cold": cold, "warm": warm}


def beside_a_stream(client: Client) -> Figures:
    alone = client.first_token(client.text(DOCUMENT_TOKENS))
    with client.streaming() as arrivals:
        beside = client.first_token(client.text(DOCUMENT_TOKENS))
        time.sleep(0.3)
    pause = max(later - earlier for earlier, later in pairwise(arrivals))
    return {"pause": pause, "slower": beside / alone - 1}


def behind_long_prompts(client: Client) -> Figures:
    with ExitStack() as stack:
        for length in (DOCUMENT_TOKENS, 2000, 2500, 2000):
            stack.enter_context(client.waiting_for(client.text(length)))
        time.sleep(random.uniform(1, 3))
        seconds = client.first_token(client.text(50))
    client.ask(client.text(8))  # which returns once the abandoned prompts are out of the way
    return {"short": seconds}


def after_a_kill(arguments: Namespace, corpus: common.Corpus) -> Figures:
    figures = {}
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        command = headstart_command(arguments.model, arguments.threads, "--cache-dir", folder)
        document = corpus.spell(corpus.prompt(DOCUMENT_TOKENS))
        runs = ("writing", QUESTIONS[0]), ("restart", QUESTIONS[1]), ("reboot", "\nIn short:")
        for name, question in runs:
            with running(command) as server:
                if name == "reboot":
                    _drop_from_page_cache(Path(folder))
                client = Client(server.url, arguments.model, corpus)
                figures[name] = client.first_token(document + question)
                time.sleep(1)
                os.kill(server.pid, signal.SIGKILL)
    return figures


def _drop_from_page_cache(folder: Path) -> None:
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


ROWS = {
    "cold": ("First question about 3,000 tokens", "{:.2f} s"),
    "warm": ("Second question", "{:.3f} s"),
    "writing": ("First question, with `--cache-dir`", "{:.2f} s"),
    "restart": ("Second question, after kill -9 and a restart", "{:.3f} s"),
    "reboot": ("The same, with the files out of the page cache", "{:.3f} s"),
    "pause": ("Longest pause in a stream while 3,000 tokens are prefilled", "{:.3f} s"),
    "slower": ("Time that the stream adds to that prompt", "{:+.0%}"),
    "short": ("50 tokens that arrive behind four long prompts", "{:.2f} s"),
}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--reuse-only", action="store_true", help="no peer, and no scheduling rows")
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to be measured")
    arguments = parser.parse_args()
    model, threads = arguments.model, arguments.threads
    corpus = common.Corpus(model, arguments.text)
    peers = None if arguments.reuse_only else Peers(arguments.peers, model, threads)
    seen: dict[str, dict[str, list[float]]] = {}

    def note(engine: str, figures: Figures) -> None:
        print(engine, {name: round(value, 3) for name, value in figures.items()}, flush=True)
        for name, value in figures.items():
            seen.setdefault(engine, {}).setdefault(name, []).append(value)

    def compare(workload: Callable[[Client], Figures], *flags: object, slots: int) -> None:
        commands = {"Headstart": headstart_command(model, threads)}
        if peers:
            commands["llama-server"] = peers.llama_server_with(slots, slots * 3328, *flags)
        with ExitStack() as stack:
            servers = {name: stack.enter_context(running(each)) for name, each in commands.items()}
            clients = {name: Client(server.url, model, corpus) for name, server in servers.items()}
            for client in clients.values():
                client.ask(client.text(64), 2)
            for _ in range(arguments.rounds):
                for engine, client in clients.items():
                    note(engine, workload(client))

    compare(second_question, "--flash-attn", "on", slots=1)
    if peers:
        # A smaller batch is llama-server's own remedy for pauses.
        compare(beside_a_stream, "--flash-attn", "on", "--batch-size", 64, slots=2)
        compare(behind_long_prompts, "--flash-attn", "on", slots=5)
    for _ in range(arguments.rounds):
        note("Headstart", after_a_kill(arguments, corpus))

    def cell(name: str, form: str, figures: dict[str, list[float]]) -> str:
        summary = max if name == "pause" else statistics.median
        return form.format(summary(figures[name])) if name in figures else ""

    rows = [
        [title, *(cell(name, form, figures) for figures in seen.values())]
        for name, (title, form) in ROWS.items()
        if name in seen["Headstart"]
    ]
    common.publish(f"caching {model.rpartition('/')[2]}", arguments, ["", *seen], *rows)


if __name__ == "__main__":
    main()
