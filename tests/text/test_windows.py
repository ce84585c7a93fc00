"""A text that is tokenized in windows has the ids that the library gives for all of it at once."""

import random

import pytest
from checkpoints import PROSE, save_llama_2_tokenizer
from layouts import sentencepiece_model
from tokenizers import Regex, pre_tokenizers, processors

from headstart import RequestError
from headstart.checkpoint.files import Files
from headstart.text import windows
from headstart.text.vocabularies import read_vocabulary

LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
REPEATED = "1", "12", "e", "th", " ", "\n", " \n", "世", "🙂", "e\u0301", "<s>", "</s> ", "-", "a b"


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_CHARACTERS", 512)
    monkeypatch.setattr(windows, "_OVERLAP_CHARACTERS", 128)


@pytest.fixture(params=["gpt2", "llama 3", "llama 2", "sentencepiece", "unigram"])
def tokenizer(request, tiny, tmp_path):
    if request.param == "llama 2":
        save_llama_2_tokenizer(tmp_path)
    elif request.param in ("sentencepiece", "unigram"):
        options = {"model_type": "unigram"} if request.param == "unigram" else {}
        (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model(**options))
    tokenizer, *_ = read_vocabulary(Files.find(tmp_path if any(tmp_path.iterdir()) else tiny))
    if request.param == "llama 3":
        words = pre_tokenizers.Split(Regex(LLAMA_3_WORDS), "isolated")
        letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
        tokenizer.post_processor = processors.TemplateProcessing(
            "A $0 B", special_tokens=[("A", 0), ("B", 1)]
        )
    return tokenizer


def test_prose_and_runs_of_any_length(tokenizer):
    rng = random.Random(0)
    for attempt in range(40):
        text = ""
        while len(text) < 4000:
            start = rng.randrange(len(PROSE))
            text += PROSE[start : start + rng.randrange(300)]
            text += rng.choice(REPEATED) * rng.randrange(rng.choice([5, 100, 700]))
        add = attempt % 2 == 0
        expected = tokenizer.encode(text, add_special_tokens=add).ids
        assert windows.encode(tokenizer, text, add_special_tokens=add) == expected


def test_chats_whose_data_spells_control_tokens(llm, monkeypatch):
    special = llm._client.renderer.tokenizer.named_tokens["eos_token"]
    messages = [{"role": "user", "content": f"{PROSE[:700]}{special}{PROSE[:300]}"}] * 5
    in_windows = llm.tokenize(messages)
    monkeypatch.undo()
    assert in_windows == llm.tokenize(messages)


def test_a_word_that_is_too_long_for_any_window_is_refused(llm, monkeypatch):
    monkeypatch.setattr(windows, "_MAX_WINDOW_CHARACTERS", 2048)
    assert llm.tokenize("An object has a type. " * 500) and llm.tokenize("a" * 2048)
    with pytest.raises(RequestError, match="2048 characters with too few breaks"):
        llm.tokenize("a" * 2049)
