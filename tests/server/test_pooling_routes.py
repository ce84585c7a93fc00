"""One server with a model of each kind, through the real clients of OpenAI and Cohere."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import cohere
import httpx
import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from serving import MESSAGES, fetch, launched, post, refusal, wait_until

TEXTS = [f"an object {'of a type ' * i}{i}" for i in range(5)]
LONG, QUERY = "word " * 400, "a type"
RERANK = {"query": QUERY, "documents": TEXTS}


@pytest.fixture(scope="module")
def server(tiny, embedder, reranker):
    flags = "--port=0", "--dtype=fp32", "--context=280", "--max-queue=8"
    with launched(embedder, tiny, reranker, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def reference(embedder):
    return SentenceTransformer(str(embedder), device="cpu")


@pytest.fixture(scope="module")
def cross_encoder(reranker):
    return CrossEncoder(str(reranker), device="cpu")


def embed(server, texts, **fields):
    return [
        each["embedding"] for each in post(server, "/v1/embeddings", input=texts, **fields)["data"]
    ]


def close_to(expected):
    return pytest.approx(np.asarray(expected), abs=1e-4)


def test_openais_client_gets_the_embeddings_in_either_encoding(server, embedder, reference):
    reply = server.client.embeddings.create(model=str(embedder), input=TEXTS)  # in base64
    vectors = [each.embedding for each in reply.data]
    assert vectors == close_to(reference.encode(TEXTS))
    assert vectors == embed(server, TEXTS, encoding_format="float")
    assert [each.index for each in reply.data] == [*range(5)]
    num_tokens = sum(map(len, reference.tokenizer(TEXTS)["input_ids"]))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == num_tokens
    line = rf"path=/v1/embeddings .*model={embedder} outcome=\w+ prompt_tokens={num_tokens} "
    wait_until(lambda: re.search(line, server.log()))


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"dimensions": 8}, {"truncate_dim": 8, "normalize_embeddings": True}),
        ({"prompt_name": "query"}, {"prompt_name": "query"}),
        ({"input_type": "search_query"}, {"prompt_name": "query"}),
        ({"input_type": "document"}, {"prompt_name": "passage"}),
        ({"user": "u", "add_special_tokens": True, "truncation_side": "right"}, {}),
    ],
)
def test_a_field_is_honoured(server, reference, fields, options):
    assert embed(server, TEXTS[1], **fields) == close_to(reference.encode([TEXTS[1]], **options))


def test_a_long_text_is_cut_only_on_request(server, reference, monkeypatch):
    error = refusal(server, "/v1/embeddings", input=["a", LONG])
    assert error["code"] == "context_length_exceeded"
    assert "Text 1 has more than the 256 tokens" in error["message"]  # --context is not for it
    for fields in ({"truncate": True}, {"truncate_prompt_tokens": -1}, {"truncation": True}):
        assert embed(server, LONG, **fields) == close_to(reference.encode([LONG]))
    monkeypatch.setattr(reference, "max_seq_length", 20)
    assert embed(server, LONG, truncate_prompt_tokens=20) == close_to(reference.encode([LONG]))


def test_coheres_clients_get_the_ranking(server, reranker, cross_encoder):
    expected = cross_encoder.rank(QUERY, TEXTS, top_k=3)
    with httpx.Client() as http:
        client = cohere.Client("none", base_url=server.url, httpx_client=http)
        old = client.rerank(query=QUERY, documents=[{"text": each} for each in TEXTS], top_n=3)
        new = client.v2.rerank(model=str(reranker), **RERANK, top_n=3)
        cut = client.v2.rerank(
            model=str(reranker), query=QUERY, documents=["a b c d", "a b"], max_tokens_per_doc=2
        )
        long = client.v2.rerank(model=str(reranker), query=QUERY, documents=[LONG, "a"])
    for reply in (old, new):
        assert [each.index for each in reply.results] == [each["corpus_id"] for each in expected]
        scores = [each.relevance_score for each in reply.results]
        assert scores == close_to([each["score"] for each in expected])
        assert not reply.meta.warnings
    assert all(each.document.text == TEXTS[each.index] for each in old.results)
    assert cut.results[0].relevance_score == cut.results[1].relevance_score
    (score,) = (each.relevance_score for each in long.results if each.index == 0)
    assert [score] == close_to(cross_encoder.predict([(QUERY, LONG)]))
    assert "1 of the documents reached the limit of 256" in long.meta.warnings[0]


def test_teis_shape(server):
    results = post(server, "/rerank", **RERANK, return_documents=False)["results"]
    expected = [{"index": each["index"], "score": each["relevance_score"]} for each in results]
    assert post(server, "/rerank", query=QUERY, texts=TEXTS) == expected
    fields = {"raw_scores": True, "return_text": True, "truncation_direction": "Right"}
    best = post(server, "/rerank", query=QUERY, texts=TEXTS, truncate=False, **fields)[0]
    assert best["text"] == TEXTS[expected[0]["index"]]
    assert 1 / (1 + np.exp(-best["score"])) == pytest.approx(expected[0]["score"])


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": [[1, 2]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [1, 2]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": []}, "input: "),
        ("/v1/embeddings", {"input": ["a"] * 10_001}, "may have 10000 texts"),
        ("/v1/embeddings", {"input": "\ud800"}, "Unicode|unicode"),
        ("/v1/embeddings", {"input": "a", "dimensions": 73}, "from 1 to 72"),
        ("/v1/embeddings", {"input": "a", "dimension": 8}, "Use dimensions"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "b"}, "Use .*query"),
        ("/v1/embeddings", {"input": "a", "task": "retrieval.query"}, "Use prompt_name"),
        ("/v1/embeddings", {"input": "a", "truncation_side": "left"}, "Only the end"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "no room for text"),
        ("/v1/rerank", {"query": "a"}, "either documents or texts"),
        ("/v1/rerank", RERANK | {"top_k": 1}, "Use top_n"),
        ("/v1/rerank", RERANK | {"rank_fields": ["title"]}, "rank_fields is not supported"),
        ("/v1/rerank", {"query": "a", "documents": [LONG], "truncate": False}, "document 0 has"),
        ("/v1/rerank", {"query": "a", "documents": [LONG * 9 + "\ud800"]}, "lone surrogate"),
        ("/rerank", {"query": "a", "texts": [LONG]}, "set truncate"),
    ],
)
def test_a_request_is_refused_with_its_remedy(server, path, body, message):
    assert re.search(message, refusal(server, path, **body)["message"])


def test_a_request_goes_to_the_model_of_its_kind(server, tiny, embedder, reranker):
    cards = {each.id: (each.kind, each.max_model_len) for each in server.client.models.list()}
    kinds = {tiny: ("generate", 280), embedder: ("embed", 256), reranker: ("rerank", 256)}
    assert cards == {str(name): card for name, card in kinds.items()}
    assert post(server, "/v1/chat/completions", messages=MESSAGES, max_tokens=1)["model"] == str(
        tiny
    )
    assert post(server, "/tokenize", prompt="a")["max_model_len"] == 280
    error = refusal(server, "/v1/completions", model=str(embedder), prompt="a")["message"]
    assert f"is for /v1/embeddings, and cannot generate text. Ask for '{tiny}'" in error
    error = refusal(server, "/v2/rerank", model=str(tiny), **RERANK)["message"]
    assert f"cannot rerank. Ask for '{reranker}'" in error
    assert fetch(server, "/health")[0] == 200
    metrics = fetch(server, "/metrics")[1].decode()
    assert all(f'vllm:prompt_tokens_total{{engine="0",model_name="{m}"}}' in metrics for m in kinds)


def test_an_encoders_tokens(server, embedder, reference):
    model, ids = str(embedder), reference.tokenizer("a b")["input_ids"]
    assert post(server, "/tokenize", model=model, prompt="a b")["tokens"] == ids
    assert post(server, "/detokenize", model=model, tokens=ids)["prompt"] == "[CLS] a b [SEP]"
    assert "template" in refusal(server, "/tokenize", model=model, messages=MESSAGES)["message"]
    assert "range" in refusal(server, "/detokenize", model=model, tokens=[-1])["message"]


def test_long_lists_do_not_fill_the_queue_or_change_a_vector(server):
    alone = embed(server, TEXTS)
    body = {"input": TEXTS * 120}
    with ThreadPoolExecutor(4) as pool:
        for status, reply in pool.map(lambda _: fetch(server, "/v1/embeddings", body), range(4)):
            assert status == 200
            assert [each["embedding"] for each in json.loads(reply)["data"]] == alone * 120
