"""What the benchmarks share: their arguments, their prompts and their place in the docs."""

import argparse
import itertools
import os
import random
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from headstart import _native, machine
from headstart.checkpoint.base import Source
from headstart.checkpoint.files import Files
from headstart.checkpoint.locate import locate
from headstart.measure.texts import python_reference
from headstart.model.config_json import read_config
from headstart.text.tokenizer import Tokenizer

ROOT = Path(__file__).resolve().parent.parent

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed server starts from bytecode


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="where prompts come from (Python's reference)")
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the median of")
    parser.add_argument("--threads", type=int, default=machine.usable_cores())
    parser.add_argument("--peers", type=Path, default=ROOT / "build" / "peers")
    parser.add_argument(
        "--page",
        type=Path,
        default=ROOT / "docs" / "performance.md",
        help="gets the tables, with the plots in a folder beside it",
    )
    return parser


def add_encoders(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")


class Corpus:
    def __init__(self, model: str, path: Path | None) -> None:
        self.name = path.name if path else "Python's language reference"
        text = path.read_text("utf-8") if path else python_reference()
        self._tokenizer = Tokenizer(Files.find(locate(Source(model), read_config)))
        self.tokens = self._tokenizer.encode(text[:500_000], add_special_tokens=False)
        words = [t for t in set(self.tokens) if re.fullmatch(rb" [a-z]+", self._tokenizer.spell(t))]
        self._openers = itertools.cycle(random.sample(words, len(words)))
        # What the tokenizer puts before any prompt's text: a BOS token, and perhaps a space.
        pairs = zip(self._tokenizer.encode(" a"), self._tokenizer.encode(" the"), strict=False)
        self.num_shared_tokens = next(i for i, (one, other) in enumerate(pairs) if one != other)

    def prompt(self, length: int) -> list[int]:
        """A passage behind a word that has opened no other, so that no cache can serve it."""
        start = random.randrange(len(self.tokens) - length)
        return [next(self._openers), *self.tokens[start : start + length - 1]]

    def spell(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self._tokenizer.spell, tokens)).decode(errors="ignore")


def in_turns(runs: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each run's median. They take turns, so that a drift in the machine's speed hits them all."""
    figures: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            figures[name].append(run())
    print({name: [round(x, 3) for x in each] for name, each in figures.items()}, flush=True)
    return {name: statistics.median(each) for name, each in figures.items()}


def _kernels() -> str:
    if named := os.environ.get("HEADSTART_ISA"):
        return f"{named} kernels"
    isa = _native.supported_isas()[0]
    unit = _native.matrix_unit_for(isa)
    if unit is None:
        return f"{isa} kernels"
    return f"{isa} kernels with {unit.name}{' if it passed its trial' * unit.needs_trial}"


def publish(
    section: str,
    arguments: argparse.Namespace,
    *rows: Sequence[str],
    setting: str = "",
    note: str = "",
) -> None:
    """Print a table, and put it in its marked place in the page if there is one."""
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    runs = f"medians of {arguments.rounds}" if arguments.rounds > 1 else "single runs"
    setting = setting or (
        f"{arguments.model} on {arguments.threads} cores of {machine.processor_name()}, "
        f"{_kernels()}, {runs}."
    )
    content = f"{table}\n\n{setting}\n{note}".strip()
    print(content)
    opening, closing = f"<!-- {section} -->", f"<!-- /{section} -->"
    page = arguments.page
    before, found, rest = page.read_text("utf-8").partition(opening)
    if found:
        page.write_text(f"{before}{opening}\n{content}\n{rest[rest.index(closing) :]}", "utf-8")
