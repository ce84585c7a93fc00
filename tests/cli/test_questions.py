"""`headstart eval --questions`, and its file."""

import json

import pytest
from paths import ROOT
from typer.testing import CliRunner

from headstart import LLM, SettingsError
from headstart.cli.app import create_app
from headstart.measure.answers import Examiner
from headstart.measure.questions import Question, read_questions

HANDBOOK = (ROOT / "benchmarks/questions/island.md").read_text("utf-8")
FERRY, ASKED = HANDBOOK.partition("## The harbour")[0], "How long does the crossing take?"


def run(*words):
    return CliRunner().invoke(create_app(), ["eval", *map(str, words)], catch_exceptions=False)


def write(folder, *lines):
    (folder / "questions.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in lines))
    return folder / "questions.jsonl"


@pytest.mark.real_model
def test_a_real_model_is_marked_at_each_budget(tmp_path):
    (tmp_path / "ferry.md").write_text(FERRY)
    path = write(
        tmp_path,
        {"question": ASKED, "answers": [55], "path": "ferry.md"},
        {"question": ASKED, "answers": ["two days"], "path": "ferry.md"},
        {"question": ASKED, "answers": "55 Minutes", "document": HANDBOOK},
        {"question": "Summarize it.", "answers": ["two days"], "path": "ferry.md"},
    )
    flags = "--questions", path, "--budgets=40", "--context=512", "--max-tokens=12"
    flags += "--skim-model=bm25", "--json", "--plot", tmp_path / "plot.svg"
    skimmed, whole = json.loads(run("HuggingFaceTB/SmolLM2-135M-Instruct", *flags).stdout)[
        "budgets"
    ]
    keys = "budget", "right", "read_whole", "refused"
    assert [skimmed[key] for key in keys] == [40, 2, 1, 0]
    assert [whole[key] for key in keys] == [0, 1, 0, 1]
    assert skimmed["replies"][0]["prompt_tokens"] < whole["replies"][0]["prompt_tokens"] - 80
    assert "skim=40" in (tmp_path / "plot.svg").read_text()


def test_the_table_when_everything_is_too_long(tiny, tmp_path):
    path = write(
        tmp_path, {"question": "Summarize it.", "answers": ["x"], "document": HANDBOOK * 2}
    )
    flags = "--questions", path, "--budgets=50", "--skim-model=bm25", "--no-whole"
    row = run(tiny, *flags).stdout.splitlines()[-1]
    assert row.split() == ["50", "0", "(0%)", "-", "-", "0", "1"]


def test_only_cold_requests_are_timed(tiny, monkeypatch):
    with LLM(tiny, skim_model="bm25") as llm:
        chat, cached = llm.chat, []

        def recording(*arguments, **options):
            deltas = list(chat(*arguments, **options))
            cached.append(deltas[0].cached_tokens)
            return iter(deltas)

        monkeypatch.setattr(llm, "chat", recording)
        examiner, questions = Examiner(llm, max_tokens=1), [Question(ASKED, ("55",), FERRY)] * 2
        examiner.ask_all(questions, 100)
        first, second = examiner.ask_all(questions, 0)
    assert cached[:3] == [0, 0, 0] and cached[3] > 0
    assert second.seconds == first.seconds


@pytest.mark.parametrize(
    ("answer", "reply", "right"),
    [
        ("the Post Office", "Inside a post-office.", True),
        ("17", "It is 170 m, or 17.5 m.", False),
        ("41", "About 41m.", True),
        ("ten", "Often.", False),
        ("四十一米", "高度是四十一米。", True),
    ],
)
def test_an_answer_is_matched_by_whole_words(answer, reply, right):
    assert Question("?", (answer,), "").is_answered_by(reply) == right


def test_a_file_as_windows_saves_it(tmp_path):
    line = json.dumps(
        {"id": 1, "question": ASKED, "answers": [1.50], "document": "é\u2028é"}, ensure_ascii=False
    )
    (path := tmp_path / "q.jsonl").write_text(f"{line}\r\n\r\n{line}", "utf-16")
    assert read_questions(path) == [Question(ASKED, ("1.5",), "é\u2028é")] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ([], "not a JSON object"),
        ({"answers": ["x"], "document": "x"}, 'no "question"'),
        ({"question": "x", "answers": [""], "document": "x"}, '"answers" must be'),
        ({"question": "x", "answers": ["x"]}, "either the text"),
        ({"question": "x", "answers": ["x"], "document": "x", "path": "x"}, "either the text"),
        ({"question": "x", "answers": ["x"], "path": "absent.txt"}, "Cannot read .*absent.txt"),
    ],
)
def test_a_bad_line_is_named_before_the_model_loads(tmp_path, line, message):
    path = write(tmp_path, {"question": "x", "answers": ["x"], "document": "x"}, line)
    with pytest.raises(SettingsError, match=f"Line 2 of .*{message}"):
        run("no/model", "--questions", path)


@pytest.mark.parametrize("flags", [(), ("--questions=q", "--text=t"), ("--questions=q", "--sweep")])
def test_it_needs_either_a_text_or_questions(flags):
    result = run("no/model", *flags)
    assert result.exit_code == 2 and "--text" in result.stderr
