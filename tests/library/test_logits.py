"""Reading the model: logits, scores and the logprobs of a prompt."""

import base64
import io
import weakref

import numpy as np
import pytest
import transformers
from checkpoints import PROSE, VOCAB, log_softmax, random_tokens, reference_logprobs
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import MESSAGES, chat, complete, fetch, post, refusal
from stepping import record_steps

from headstart import LLM, RequestError
from headstart.backends.cpu.backend import CpuBackend

PROMPT = random_tokens(150, seed=21)


@pytest.fixture(scope="module")
def exact(tiny):
    with LLM(tiny, dtype="fp32") as loaded:
        yield loaded


def test_prompt_logprobs_equal_those_of_transformers_cached_or_not(exact, tiny):
    cold = exact.generate(PROMPT, max_tokens=0, prompt_logprobs=2)
    assert (cold.text, cold.token_ids, cold.prompt_logprobs[0]) == ("", [], None)
    rows = reference_logprobs(tiny, PROMPT)[:-1]
    for entry, token, row in zip(cold.prompt_logprobs[1:], PROMPT[1:], rows, strict=True):
        assert (entry.token_id, entry.logprob) == (token, pytest.approx(row[token], abs=1e-4))
        assert entry.rank == pytest.approx(1 + (row > row[token]).sum(), abs=1)
        assert [other.logprob for other in entry.top] == pytest.approx(np.sort(row)[:-3:-1], 1e-4)

    assert exact.generate(PROMPT, max_tokens=1).cached_tokens == 149
    first, *rest = exact.stream(PROMPT, max_tokens=3, prompt_logprobs=2, ignore_eos=True)
    assert first.prompt_logprobs == cold.prompt_logprobs
    assert [piece.prompt_logprobs for piece in rest] == [None, None]


def test_scores_equal_those_of_transformers(exact, tiny):
    encode = transformers.AutoTokenizer.from_pretrained(tiny).encode
    prompt, choices = PROSE[:400].rpartition(" ")[0], [" the", " object is", " 世界"]
    start, expected = len(encode(prompt)), []
    for tokens in (encode(prompt + choice) for choice in choices):
        rows = reference_logprobs(tiny, tokens)
        expected.append(sum(rows[i - 1, tokens[i]] for i in range(start, len(tokens))))
    scores = exact.score(prompt, choices)
    assert scores == pytest.approx(expected, abs=1e-3)
    assert exact.score(prompt + " ", [choice[1:] for choice in choices]) == scores
    assert exact.score(encode(prompt), [encode(choice)[1:] for choice in choices]) == scores
    assert [exact.score(prompt, [choice])[0] for choice in choices] == scores
    assert exact.score(prompt, []) == []


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_scoring_reads_the_prompt_once(tiny, monkeypatch, prefix_cache):
    steps = record_steps(monkeypatch)
    with LLM(tiny, prefix_cache=prefix_cache) as llm:
        llm.score(PROMPT, [[5], [6, 7], [8, 9, 10]])
    assert sum(len(batch.tokens) for batch in steps) == len(PROMPT) - 1 + 6


def test_more_continuations_than_the_pool_has_room_for(tiny, llm):
    choices = [[token, 7] for token in range(5, 25)]
    with LLM(tiny, kv_tokens=256) as small:
        assert small.score(PROMPT, choices) == llm.score(PROMPT, choices)


def test_a_long_prompt_is_scored_a_few_rows_at_a_time(llm, monkeypatch):
    blocks, most_rows, head = [], [0], CpuBackend.compute_logits

    def watched_head(*arguments):
        logits = head(*arguments)
        blocks.append((weakref.ref(logits.base), len(logits)))
        most_rows.append(sum(rows for block, rows in blocks if block() is not None))
        return logits

    monkeypatch.setattr(CpuBackend, "compute_logits", watched_head)
    llm.generate(random_tokens(1000), max_tokens=0, prompt_logprobs=5)
    llm.score([5], [random_tokens(1000)])
    assert sum(rows for _, rows in blocks) == 2000
    assert max(most_rows) < 100


def test_chosen_logits_are_a_slice_of_them_all_and_cost_only_their_rows(llm, monkeypatch):
    whole, steps = llm.logits(PROMPT), record_steps(monkeypatch)
    chosen = llm.logits(PROMPT, positions=[140, 3, -11, 140], token_ids=[9, 2, 9])
    assert np.array_equal(chosen, whole[np.ix_([140, 3, -11, 140], [9, 2, 9])])
    assert sum(len(batch.output_rows) for batch in steps) == 3
    assert np.array_equal(llm.logits(MESSAGES), llm.logits(llm.tokenize(MESSAGES)))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda llm: llm.logits([5, 6], positions=[2]), "from -2 to 1"),
        (lambda llm: llm.logits([5, 6], positions=[]), "one or more positions"),
        (lambda llm: llm.logits([5, 6], positions="last"), "list of integers"),
        (lambda llm: llm.logits([5, 6], token_ids=[VOCAB]), "out of range"),
        (lambda llm: llm.score("a", "bc"), "must be a list"),
        (lambda llm: llm.score("a ", [""]), "continuation is empty"),
        (lambda llm: llm.score([], ["a"]), "prompt is empty"),
        (lambda llm: llm.score("a", [[-1]]), "out of range"),
        (lambda llm: llm.score([5] * 1000, [[6] * 25]), "1025 tokens.*1024"),
    ],
)
def test_bad_input_is_named(llm, ask, message):
    with pytest.raises(RequestError, match=message):
        ask(llm)


def test_logits_over_http_in_each_form(server, llm):
    whole = llm.logits(PROMPT)
    last = post(server, "/v1/logits", prompt=PROMPT)
    assert (last["positions"], last["shape"]) == ([149], [1, VOCAB])
    assert np.array_equal(np.frombuffer(base64.b64decode(last["logits"]), "<f4"), whole[-1])

    body = {"prompt": PROMPT, "positions": "all", "encoding_format": "npy"}
    assert np.array_equal(np.load(io.BytesIO(fetch(server, "/v1/logits", body)[1])), whole)

    chosen = post(server, "/v1/logits", prompt=PROMPT, positions=[130, -1], token_ids=[9, 2])
    assert chosen["logits"] == whole[np.ix_([130, -1], [9, 2])].tolist()
    assert chosen["usage"]["prompt_tokens_details"]["cached_tokens"] == 130

    top = post(server, "/v1/logits", prompt=PROMPT, positions=[0, 5], top=30)
    assert top["token_ids"] == np.argsort(-whole[[0, 5]])[:, :30].tolist()
    assert top["logits"] == (-np.sort(-whole[[0, 5]]))[:, :30].tolist()

    asked = post(server, "/v1/logits", messages=MESSAGES, encoding_format="float")
    assert asked["prompt_token_ids"] == llm.tokenize(MESSAGES)
    assert asked["logits"] == llm.logits(MESSAGES)[-1:].tolist()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"top": VOCAB + 1}, f"at most {VOCAB}"),
        ({"top": 1, "token_ids": [1]}, "cannot go with token_ids"),
        ({"top": 1, "encoding_format": "npy"}, "no room"),
        ({"positions": [0] * 9999, "encoding_format": "float"}, "fewer positions"),
        ({"messages": MESSAGES}, "either prompt or messages"),
    ],
)
def test_logits_that_cannot_be_sent_are_refused(server, body, message):
    assert message in refusal(server, "/v1/logits", prompt="a", **body)["message"]


def test_scores_over_http(server, llm):
    reply = post(server, "/v1/score", prompt=PROMPT, continuations=[" the object", [7, 8]])
    assert [each["logprob"] for each in reply["data"]] == llm.score(PROMPT, [" the object", [7, 8]])
    rows = log_softmax(llm.logits([*PROMPT, 7]))
    assert reply["data"][1]["token_ids"] == [7, 8]
    assert reply["data"][1]["token_logprobs"] == pytest.approx([rows[-2, 7], rows[-1, 8]], abs=1e-5)
    (asked,) = post(server, "/v1/score", messages=MESSAGES, continuations=["Yes"])["data"]
    assert [asked["logprob"]] == llm.score(MESSAGES, ["Yes"])


@settings(max_examples=40)
@given(st.text("ab the世🙂\n", min_size=1, max_size=9), st.integers(0, 12), st.integers(0, 99))
def test_an_echo_lines_up_with_its_text_streamed_or_not(server, llm, prompt, max_tokens, seed):
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "seed": seed}
    (choice,) = complete(server, prompt, **options).choices
    answer = llm.generate(prompt, max_tokens=max_tokens, seed=seed, logprobs=0, prompt_logprobs=0)
    scores, entries = choice.logprobs, answer.prompt_logprobs + answer.logprobs
    assert choice.text == prompt + answer.text
    assert scores.token_logprobs == [entry and entry.logprob for entry in entries]
    assert (scores.top_logprobs[0], scores.text_offset) == (None, sorted(scores.text_offset))
    for token, offset, top in zip(
        scores.tokens, scores.text_offset, scores.top_logprobs, strict=True
    ):
        assert top is None or token in top
        if not token.startswith("bytes:") and token not in ("<s>", "</s>"):
            assert choice.text.startswith(token, offset)

    parts = [chunk.choices[0] for chunk in complete(server, prompt, **options, stream=True)]
    assert "".join(part.text for part in parts) == choice.text
    for field, whole in scores.to_dict().items():
        assert [item for part in parts for item in getattr(part.logprobs, field)] == whole


def test_a_batch_of_token_ids_is_scored_as_it_is(server, llm):
    prompts = [PROMPT, [5, 1, 6], [7]]
    reply = complete(server, prompts, echo=True, logprobs=0, max_tokens=0)
    for choice, prompt in zip(reply.choices, prompts, strict=True):
        rows = log_softmax(llm.logits(prompt))
        expected = [None, *(row[token] for row, token in zip(rows, prompt[1:], strict=False))]
        assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-5)
        assert choice.text == llm.detokenize(prompt)
    assert reply.usage.completion_tokens == 0
    assert complete(server, "Say", echo=True, max_tokens=0).choices[0].text == "Say"


def test_prompt_logprobs_in_vllms_form(server, llm):
    tokens = llm.tokenize(MESSAGES)
    entries = llm.generate(tokens, max_tokens=0, prompt_logprobs=2).prompt_logprobs
    expected = [
        entry
        and {
            str(e.token_id): {"logprob": e.logprob, "rank": e.rank, "decoded_token": e.token}
            for e in (entry, *entry.top)
        }
        for entry in entries
    ]
    options = {"max_tokens": 1, "extra_body": {"prompt_logprobs": 2}}
    assert complete(server, tokens, **options).choices[0].prompt_logprobs == expected
    assert (
        next(complete(server, tokens, **options, stream=True)).choices[0].prompt_logprobs
        == expected
    )
    assert chat(server, **options).prompt_logprobs == expected


def test_a_score_does_not_depend_on_the_other_continuations(llm):
    continuations = ["object", [5, 6]]
    alone = [llm.score("It is an ", [each])[0] for each in continuations]
    assert llm.score("It is an ", continuations) == alone


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/v1/logits", "truncate_prompt_tokens"),
        ("/v1/score", "add_special_tokens"),
        ("/v1/completions", "return_token_ids"),
        ("/v1/completions", "top_logprobs"),
    ],
)
def test_a_field_that_a_route_would_ignore_is_refused(server, path, field):
    assert refusal(server, path, prompt="a", continuations=["b"], **{field: 1})["param"] == field


def test_a_completion_takes_a_chats_name_for_its_limit(server):
    reply = post(server, "/v1/completions", prompt="a", max_completion_tokens=2, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 2


def test_logprobs_false_asks_for_none(server):
    assert (
        post(server, "/v1/completions", prompt="a", logprobs=False)["choices"][0]["logprobs"]
        is None
    )
