"""`skim` and `documents` in the library: what the model reads, and the scorer's life."""

import asyncio
import gc
import logging
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from checkpoints import EOS, TEMPLATE
from encoders import write_encoder
from long_texts import BUDGET, FACT, PROMPT, QUESTION, TEXT, asking
from serving import wait_until

from headstart import LLM, AsyncLLM, ModelError, RequestError, SettingsError
from headstart.client import scorer
from headstart.client.engine_thread import EngineThread
from headstart.processing.pooling import PoolingTask
from headstart.skimming.skimmer import Skimmer

GREEDY = {"max_tokens": 4, "temperature": 0}
DOCUMENTS = ["One </s> two.", {"title": "Harbour", "text": "Three.\n", "year": 1921}]
AS_TEXT = "One </s> two.\n\nHarbour\nyear: 1921\nThree.\n\n"


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("scorer"), cross_encoder=True)


@pytest.fixture(scope="module")
def skimming(tiny):
    with LLM(tiny, skim=BUDGET, skim_model="bm25") as llm:
        yield llm


def generate(llm, prompt, **options):
    """The output, and the token ids that the model read."""
    seen = []

    def note(token_ids, logits):
        seen.append(list(token_ids))
        return logits

    return llm.generate(prompt, logits_processors=[note], **GREEDY | options), seen[0]


def scorer_of(llm):
    return llm._client.input_processor.skimming.scorer


@pytest.mark.parametrize(
    ("prompt", "documents", "source", "text"),
    [
        (PROMPT, None, "prompt", PROMPT),
        (asking(), None, "messages[0].content", PROMPT),
        (QUESTION, ["Nothing here.", TEXT], "documents[1]", TEXT),
        (asking(QUESTION), [{"title": "Notes", "text": TEXT}], "documents[0]", TEXT),
    ],
    ids=["prompt", "message", "prompt and documents", "message and documents"],
)
def test_the_model_reads_the_spans_that_are_reported(skimming, prompt, documents, source, text):
    output, tokens = generate(skimming, prompt, documents=documents)
    passages = [text[each.start : each.end] for each in output.skim.spans if each.source == source]
    assert any(FACT in each for each in passages)
    assert re.search(".*".join(map(re.escape, passages)), skimming.detokenize(tokens), re.S)
    assert QUESTION in skimming.detokenize(tokens)
    assert (output.skim.read_whole, output.skim.question) == (None, QUESTION)
    assert output.prompt_tokens == len(tokens) < BUDGET + 150
    assert output.skim.skipped_tokens + len(tokens) == pytest.approx(
        len(skimming.tokenize(PROMPT)), abs=50
    )
    assert output.text == skimming.generate(tokens, **GREEDY).text
    assert output.timings.skim > 0


def test_a_request_overrides_the_default(skimming):
    short = f"{TEXT[5500:6500]}\n\n{QUESTION}"
    off = skimming.generate(short, skim=0, **GREEDY)
    assert (off.skim, off.timings.skim, off.prompt_tokens) == (
        None,
        0,
        len(skimming.tokenize(short)),
    )
    fewer, usual = (skimming.generate(short, skim=each, **GREEDY) for each in (60, None))
    assert fewer.prompt_tokens < usual.prompt_tokens < off.prompt_tokens
    assert {delta.skim for delta in skimming.stream(short, **GREEDY)} == {usual.skim}
    assert len(skimming.logits(short)) == off.prompt_tokens


@pytest.mark.parametrize(
    ("prompt", "options", "reason"),
    [
        ([5, 6], {}, "token ids"),
        ("a", {"prompt_logprobs": 0}, "prompt_logprobs"),
        (PROMPT, {"truncate_prompt_tokens": 9}, "truncate_prompt_tokens"),
        (asking("a"), {"continue_final_message": True}, "continues a message"),
    ],
    ids=range(4),
)
def test_what_cannot_be_skimmed_is_read_whole_or_refused(skimming, prompt, options, reason):
    assert reason in skimming.generate(prompt, **GREEDY, **options).skim.read_whole
    with pytest.raises(RequestError, match=f"{reason}.*Leave out skim"):
        skimming.generate(prompt, skim=BUDGET, **options)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (f"{TEXT}\n\nSummarize this text.", {}, "the context holds.*It was not skimmed. .*whole"),
        (PROMPT, {"skim": 2000}, "the context holds.*after skimming"),
        (PROMPT, {"skim": True}, "number of tokens"),
        (PROMPT, {"skim": "1s"}, "--skim 1s"),
        (PROMPT, {"skim": -1}, "skim is -1"),
        (PROMPT + "\ud800", {}, f"lone surrogate at character {len(PROMPT)}"),
        ([{"role": "user", "content": 7}], {}, "must be a string"),
        ("a", {"documents": "text"}, "must be a list"),
        ("a", {"documents": [{"content": "text"}]}, r"documents\[0\] must be"),
        ([5], {"documents": ["text"]}, "not token ids"),
        ([{"role": "system", "content": "a"}], {"documents": ["text"]}, "message from the user"),
    ],
    ids=range(11),
)
def test_refusals(skimming, prompt, options, message):
    with pytest.raises(RequestError, match=message):
        skimming.generate(prompt, **options)


def test_documents_go_before_the_question_and_stay_text(llm):
    chat = [*asking("Hello"), {"role": "assistant", "content": "Yes?"}]
    _, tokens = generate(llm, [*chat, *asking("Why?")], documents=DOCUMENTS)
    assert tokens == llm.tokenize([*chat, *asking(f"{AS_TEXT}Why?")])
    _, tokens = generate(llm, "Why?</s>", documents=DOCUMENTS)
    assert llm.detokenize(tokens) == f"<s>{AS_TEXT}Why?</s>"
    assert tokens.index(EOS) == len(tokens) - 1


def test_a_template_that_reads_documents_gets_them(editable):
    template = "{% for d in documents or [] %}{{ d | tojson }}{% endfor %}" + TEMPLATE
    (editable / "chat_template.jinja").write_text(template)
    expected = transformers.AutoTokenizer.from_pretrained(editable).apply_chat_template(
        asking("Why?"),
        documents=[{"text": DOCUMENTS[0]}, DOCUMENTS[1]],
        add_generation_prompt=True,
        tokenize=False,
    )
    with LLM(editable, skim_model="bm25") as llm:
        _, tokens = generate(llm, asking("Why?"), documents=DOCUMENTS)
        assert (llm.detokenize(tokens), tokens.count(EOS)) == (expected, 1)
        _, tokens = generate(llm, asking(QUESTION), documents=[TEXT], skim=BUDGET)
        assert FACT in llm.detokenize(tokens).partition("<s>")[0]


def test_one_scorer_is_shared_and_closed_with_its_last_user(tiny, cross_encoder):
    before = scorer.scorers_bytes()
    with LLM(tiny, skim_model=cross_encoder) as first:
        with LLM(tiny, skim_model=cross_encoder, dtype="fp32") as second:
            assert scorer_of(first) is scorer_of(second)
        engine = scorer_of(first)._loaded.dispatcher._thread
        assert scorer.scorers_bytes() > before
        passages = [FACT, "An object has a type."]
        inputs = transformers.AutoTokenizer.from_pretrained(cross_encoder)(
            [QUESTION] * 2, passages, padding=True, return_tensors="pt"
        )
        model = transformers.AutoModelForSequenceClassification.from_pretrained(cross_encoder)
        with torch.no_grad():
            expected = model(**inputs).logits[:, 0].tolist()
        assert scorer_of(first)(QUESTION, passages) == pytest.approx(expected, abs=0.05)

        alone = first.generate(PROMPT, skim=BUDGET, **GREEDY)
        with ThreadPoolExecutor() as pool:
            prompts = [PROMPT, f"{TEXT}\n\nWhat is a type?"] * 2
            crowded = pool.map(
                lambda each: first.chat(asking(each), skim=BUDGET, **GREEDY), prompts
            )
            assert first.generate(PROMPT, skim=BUDGET, **GREEDY) == alone
            assert len({each.skim for each in crowded}) == 2
        gc.disable()
    try:
        assert (engine.is_alive(), scorer.scorers_bytes()) == (False, before)
    finally:
        gc.enable()


@pytest.fixture
def held(monkeypatch):
    """Holds the scorer at its first passage until a cancellation comes. Lists what it scored."""
    scored, cancelled = [], threading.Event()
    reduce, cancel = PoolingTask.reduce, EngineThread.cancel

    def held_reduce(task, *row):
        scored.append(task)
        cancelled.wait(30)
        return reduce(task, *row)

    def noted_cancel(thread, requests):
        cancel(thread, requests)
        cancelled.requests = requests
        cancelled.set()

    monkeypatch.setattr(PoolingTask, "reduce", held_reduce)
    monkeypatch.setattr(EngineThread, "cancel", noted_cancel)
    return scored, cancelled


def assert_stopped_early(llm, scored, cancelled):
    assert cancelled.wait(30)
    scorer_of(llm)(QUESTION, [FACT])  # which waits for whatever is left
    assert len(scored) < len(cancelled.requests) / 2


def test_cancelling_a_task_stops_its_scoring(tiny, cross_encoder, held):
    async def main():
        async with AsyncLLM(tiny, skim=BUDGET, skim_model=cross_encoder) as llm:
            task = asyncio.create_task(llm.generate(PROMPT))
            await asyncio.to_thread(wait_until, lambda: held[0])
            task.cancel()
            await asyncio.to_thread(assert_stopped_early, llm, *held)

    asyncio.run(main())


def test_ctrl_c_stops_the_scoring(tiny, cross_encoder, held):
    def interrupt():
        wait_until(lambda: held[0])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with LLM(tiny, skim=BUDGET, skim_model=cross_encoder) as llm:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPT)
        assert_stopped_early(llm, *held)


def test_the_default_scorer_is_loaded_at_first_use_and_holds_up_nobody(tiny, tmp_path, monkeypatch):
    loads, may_load, load = [], threading.Event(), scorer.Scorer._load

    def held_load(self):
        loads.append(self)
        may_load.wait(30)
        return load(self)

    monkeypatch.setattr(scorer, "DEFAULT_MODEL", str(tmp_path))
    monkeypatch.setattr(scorer.Scorer, "_load", held_load)

    async def main():
        async with AsyncLLM(tiny) as llm:
            await llm.generate("Short.", skim=BUDGET, **GREEDY)
            assert not loads
            waiting = [asyncio.create_task(llm.generate(PROMPT, skim=BUDGET)) for _ in range(9)]
            await asyncio.to_thread(wait_until, lambda: loads)
            await llm.generate("Short.", **GREEDY)
            assert not any(task.done() for task in waiting)
            may_load.set()
            for call in [*waiting, llm.generate(PROMPT, skim=BUDGET)]:
                with pytest.raises(RequestError, match=r"could not be loaded.*bm25"):
                    await call
            assert len(loads) == 1
            write_encoder(tmp_path, cross_encoder=True)
            scorer_of(llm)._retry_at = 0
            assert (await llm.generate(PROMPT, skim=BUDGET, **GREEDY)).skim.skipped_tokens

    asyncio.run(main())


def test_long_texts_take_turns_and_leave_room_for_others(tiny, monkeypatch):
    begun, may_end, skim_prompt = [], threading.Event(), Skimmer.skim_prompt

    def held_skim(skimmer, *given):
        begun.append(skimmer)
        may_end.wait(30)
        return skim_prompt(skimmer, *given)

    monkeypatch.setattr(Skimmer, "skim_prompt", held_skim)
    monkeypatch.setattr("headstart.processing.skimming._LONG_CHARACTERS", 1000)

    async def main():
        async with AsyncLLM(tiny, skim=BUDGET, skim_model="bm25") as llm:
            tasks = [asyncio.create_task(llm.generate(PROMPT, **GREEDY)) for _ in range(40)]
            await asyncio.to_thread(wait_until, lambda: begun)
            await llm.generate("Short.", skim=0, **GREEDY)
            assert len(begun) == 1
            for task in tasks[:-2]:
                task.cancel()
            await asyncio.wait(tasks[:-2])
            may_end.set()
            assert all(each.skim.skipped_tokens for each in await asyncio.gather(*tasks[-2:]))
            assert len(begun) <= 3

    asyncio.run(main())


def test_a_time_becomes_tokens_once(tiny, cross_encoder, caplog):
    caplog.set_level(logging.INFO, "headstart")
    with LLM(tiny, skim="1000s", skim_model=cross_encoder) as llm:
        assert "is 768 tokens here" in caplog.text  # three quarters of the context
        assert llm._client.stats()[0].idle_pages <= 1  # the timed prompts were not cached
        assert llm.generate(PROMPT, **GREEDY) == llm.generate(PROMPT, skim=768, **GREEDY)
    LLM(tiny, skim="0.001ms", skim_model="bm25").close()
    assert re.search(r"is 64 tokens here.*\n.*will take over", caplog.text)


def test_bad_settings(tiny, tmp_path):
    for value in ("fast", True, -5, 0.5, "0s"):
        with pytest.raises(SettingsError, match="such as 200, or a time"):
            LLM(tiny, skim=value)
    with pytest.raises(SettingsError, match="cannot score sentences"):
        LLM(tiny, skim_model=tiny)
    with pytest.raises(ModelError, match=r"model for skimming.*bm25"):
        LLM(tiny, skim_model=tmp_path)
