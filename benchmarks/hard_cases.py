"""The questions of skimming.py, in two halves: one to tune the method on, and one to report.

Those here and in questions/ are model-labelled, and the places that they describe are made up.
"""

import getpass
import inspect
import json
import netrc
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from headstart.measure.questions import Question

HALVES = "tuning", "held-out"
_FOLDER = Path(__file__).parent / "questions"


@dataclass(frozen=True)
class Case(Question):
    kind: str
    evidence: tuple[str, ...] | None  # what the model must see. None: all of the text


def hard_cases(half: str) -> list[Case]:
    cases = []
    for line in (_FOLDER / f"{half}.jsonl").read_text("utf-8").splitlines():
        each = json.loads(line)
        document = (_FOLDER / each["path"]).read_text("utf-8").strip()
        evidence = tuple(each["evidence"]) if "evidence" in each else None
        answers = tuple(each.get("answers", ()))
        cases.append(Case(each["question"], answers, document, each["kind"], evidence))
    return [*cases, *_table(half), *_log(half), *_json(half), *_code(half)]


def squad_cases(path: Path, half: str, size: Callable[[str], int], tokens: int) -> list[Case]:
    """Every other article of a file in SQuAD's layout, joined into documents of about `tokens`."""
    articles = json.loads(path.read_text("utf-8"))["data"][HALVES.index(half) :: 2]
    groups, filled = [[]], 0
    for paragraph in (each for article in articles for each in article["paragraphs"]):
        if filled + size(paragraph["context"]) / 2 > tokens:
            groups.append([])
            filled = 0
        groups[-1].append(paragraph)
        filled += size(paragraph["context"])
    if len(groups) > 1 and filled < 0.9 * tokens:
        groups.pop()
    return [case for group in groups for case in _squad_document(group)]


def _squad_document(paragraphs: Sequence[dict]) -> Iterator[Case]:
    document = "\n\n".join(paragraph["context"].strip() for paragraph in paragraphs)
    for paragraph in paragraphs:
        for each in paragraph["qas"]:
            if answers := tuple(answer["text"] for answer in each["answers"]):
                # With the few characters before it, so that the same words elsewhere do not count.
                context, start = paragraph["context"], each["answers"][0]["answer_start"]
                before = context[max(0, start - 12) : start].rpartition(". ")[2].lstrip()
                evidence = (before + answers[0],)
                yield Case(each["question"].strip(), answers, document, "SQuAD", evidence)


def _table(half: str) -> Iterator[Case]:
    draw = random.Random(half)
    parts = [
        f"{metal} {part}"
        for metal in ("brass", "steel", "nylon", "copper", "zinc", "bronze")
        for part in ("hinge", "washer", "bolt", "valve", "bracket", "spring", "rivet")
    ]
    draw.shuffle(parts)
    stock = draw.sample(range(100, 990), len(parts))
    rows = [
        (part, f"{draw.choice('ABCDEF')}{draw.randrange(10, 99)}", str(count), f"{price:.2f}")
        for part, count in zip(parts, stock, strict=True)
        for price in [draw.uniform(1, 40)]
    ]
    header = "part", "shelf", "stock", "price"
    if half == "tuning":
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * 4, *rows)]
        head, *lines = "\n".join(lines[:2]), *lines[2:]
    else:
        head, *lines = [",".join(row) for row in (header, *rows)]
    document = "\n".join(["Inventory of the north warehouse", "", head, *lines])
    forms = (
        ("On which shelf is the {0}?", 1),
        ("How many {0}s are in stock?", 2),
        ("What does a {0} cost?", 3),
        ("Which part has a stock of {2}?", 0),
    )
    for (form, column), index in zip(forms, draw.sample(range(len(rows)), 4), strict=True):
        row = rows[index]
        yield Case(form.format(*row), (row[column],), document, "table", (head, lines[index]))
    for text in ("Which part has the highest price?", "How many parts are made of brass?"):
        yield Case(text, (), document, "whole text", None)


def _log(half: str) -> Iterator[Case]:
    draw = random.Random(half)
    jobs = draw.sample(range(1000, 9999), 30)
    times = [f"09:{minute:02}:{draw.randrange(60):02}" for minute in range(len(jobs))]
    spent = [str(each) for each in draw.sample(range(100, 999), len(jobs))]
    lines = [
        f"{time} INFO job {job} finished in {ms} ms"
        for time, job, ms in zip(times, jobs, spent, strict=True)
    ]
    one, failed, warned = draw.sample(range(len(jobs)), 3)
    cause = "disk quota exceeded" if half == "tuning" else "certificate has expired"
    lines[failed] = f"{times[failed]} ERROR job {jobs[failed]} aborted: {cause}"
    lines[warned] = f"{times[warned]} WARN replica eu-west lags by {spent[warned]} s"
    document = "\n".join(lines)
    for text, answer, index in (
        (f"How long did job {jobs[one]} take?", spent[one], one),
        (f"Why was job {jobs[failed]} aborted?", cause, failed),
        ("Which job failed?", str(jobs[failed]), failed),
        ("Which replica is lagging?", "eu-west", warned),
    ):
        yield Case(text, (answer,), document, "log", (lines[index],))
    for text in ("How many jobs finished?", "Which job was the slowest?"):
        yield Case(text, (), document, "whole text", None)


def _json(half: str) -> Iterator[Case]:
    draw = random.Random(half)
    cities = ["Lyon", "Porto", "Graz", "Turku", "Ghent", "Brno", "Cork", "Split"]
    orders = [
        {
            "id": f"ORD-{number}",
            "status": draw.choice(["shipped", "pending", "returned"]),
            "delivery": {"city": draw.choice(cities), "weight_kg": draw.randrange(11, 99)},
        }
        for number in draw.sample(range(1000, 9999), 24)
    ]
    document = json.dumps({"orders": orders}, separators=(",", ":"))
    first, second, third = draw.sample(orders, 3)
    for text, answer, order in (
        ("What is the status of order {id}?", first["status"], first),
        ("To which city does {id} go?", second["delivery"]["city"], second),
        ("How heavy is order {id}?", str(third["delivery"]["weight_kg"]), third),
    ):
        evidence = (json.dumps(order, separators=(",", ":")),)
        yield Case(text.format_map(order), (answer,), document, "JSON", evidence)
    yield Case("Which orders were returned?", (), document, "whole text", None)


_CODE = {
    "tuning": (
        netrc,
        (
            "What does authenticators return for an unknown host?",
            "None",
            "def authenticators",
            "return None",
        ),
        ("Which login skips the security check?", "anonymous", 'login != "anonymous"'),
        (
            "Which exception is raised for a bad toplevel token?",
            "NetrcParseError",
            'raise NetrcParseError(\n                    "bad toplevel',
        ),
        ("Which encoding is tried after a UnicodeDecodeError?", "locale", 'encoding="locale"'),
    ),
    "held-out": (
        getpass,
        ("Which environment variables does getuser try?", "LOGNAME", "'LOGNAME', 'USER'"),
        ("Which device does unix_getpass open first?", "tty", "os.open('/dev/tty'"),
        ("What is the base class of GetPassWarning?", "UserWarning", "GetPassWarning(UserWarning)"),
        (
            "Which exception does _raw_input raise if there is no line?",
            "EOFError",
            "raise EOFError",
        ),
    ),
}


def _code(half: str) -> Iterator[Case]:
    """About a module of Python's own library."""
    module, *questions = _CODE[half]
    document = inspect.getsource(module).strip()
    for text, answer, *evidence in questions:
        yield Case(text, (answer,), document, "code", tuple(evidence))
