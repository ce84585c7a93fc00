"""The published checkpoints, against transformers and through the official client."""

import pytest
import transformers
from checkpoints import PROSE, log_softmax, mean_kl, reference_logprobs
from serving import running_server

from headstart import LLM, _native

pytestmark = pytest.mark.real_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(("model", "length"), [(SMOLLM, 3000), ("openai-community/gpt2", 1000)])
def test_quality(model, length, monkeypatch):
    tokens = transformers.AutoTokenizer.from_pretrained(model).encode(PROSE)[:length]
    assert len(tokens) == length
    reference = reference_logprobs(model, tokens)
    with LLM(model, dtype="fp32") as exact:
        assert abs(log_softmax(exact.logits(tokens)) - reference).max() < 1e-3
    # There are two int8 schemes. `portable` has the one that is used with VNNI.
    supported = _native.supported_isas()
    for isa in {supported[0], "avx2" if "vnni" in supported[0] else "portable"}:
        monkeypatch.setenv("HEADSTART_ISA", isa)
        with LLM(model) as quantized:
            assert mean_kl(reference, log_softmax(quantized.logits(tokens))) < 0.005, isa


def test_the_official_client_streams_the_answer_to_a_long_prompt():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    document = tokenizer.decode(tokenizer.encode(PROSE)[:3000])
    question = "Which programming language is this text about? Answer in one sentence."
    messages = [{"role": "user", "content": f"{document}\n\n{question}"}]
    request = {"model": SMOLLM, "messages": messages, "temperature": 0, "max_tokens": 40}
    with running_server(SMOLLM) as server:
        *chunks, last = server.client.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        )
        again = server.client.chat.completions.create(**request)

    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert "Python" in text
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert last.usage.prompt_tokens == len(expected) > 3000
    assert last.usage.prompt_tokens_details.cached_tokens == 0
    assert again.choices[0].message.content == text
    assert again.usage.prompt_tokens_details.cached_tokens >= len(expected) - 64
