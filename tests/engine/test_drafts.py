import pytest
from stepping import record_steps

from headstart import LLM
from headstart.sampling.proposer import NgramProposer

DOCUMENT = list(range(100, 200))


def drafts_along(prompt, answer, streams=1, final_length=9999):
    proposer = NgramProposer(final_length)
    return [proposer.propose(prompt + answer[:i], streams) for i in range(len(answer) + 1)]


def test_a_quotation_is_drafted_further_the_longer_it_holds():
    drafts = drafts_along([*DOCUMENT, 7], DOCUMENT[10:50])
    assert drafts[:4] == [[], [], [], [113]]
    assert drafts[-1] == DOCUMENT[50:61]
    assert [len(draft) for draft in drafts] == sorted(len(draft) for draft in drafts)


def test_a_busy_step_gets_shorter_drafts():
    alone, crowded = (drafts_along([*DOCUMENT, 7], DOCUMENT[10:25], n)[-1] for n in (1, 16))
    assert len(alone) > 4 * len(crowded) > 0


def test_drafting_stops_while_guesses_keep_failing():
    answer = [token for start in range(0, 90, 6) for token in DOCUMENT[start : start + 3]]
    drafts = drafts_along([*DOCUMENT, 7], answer)
    assert any(drafts[:10])
    assert not any(drafts[-10:])


def test_a_loop_is_drafted_past_the_end_of_the_text_but_not_of_the_answer():
    assert drafts_along([1, 2], [1, 2] * 20)[-1] == [1, 2] * 5 + [1]
    assert drafts_along([1, 2], [1, 2] * 20, final_length=46)[-1] == [1, 2, 1]


@pytest.mark.parametrize("temperature", [0, 0.05])
def test_speculation_saves_steps_and_changes_nothing_else(tiny, monkeypatch, temperature):
    steps = record_steps(monkeypatch)
    options = {"temperature": temperature, "seed": 1, "logprobs": 2, "ignore_eos": True}
    answers, counts = [], []
    for speculation in (False, True):
        steps.clear()
        with LLM(tiny, speculation=speculation) as llm:
            answers.append(llm.generate([5, 6, 7] * 100, max_tokens=500, **options))
        counts.append(len(steps))
    assert answers[0] == answers[1]
    assert counts[1] < counts[0]
