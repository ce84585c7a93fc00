"""Replies that are sent in slices have the bytes that they would have if encoded at once."""

import base64
import io
import json

import numpy as np
import requests
from checkpoints import PROSE
from pydantic_core import to_json
from serving import running_server

POSITIONS = [0, 1, 2] * 333


def sliced(server, path, body):
    response = requests.post(server.url + path, json=body)
    assert (response.status_code, response.headers["Transfer-Encoding"]) == (200, "chunked")
    return response.content


def compact(server, path, **body):
    reply = json.loads(data := sliced(server, path, body))
    assert data == to_json(reply)
    return reply


def test_logits_in_each_encoding(server, llm):
    body = {"prompt": [5, 6, 7], "positions": POSITIONS, "cache_salt": "slices"}
    expected, file = llm.logits([5, 6, 7])[POSITIONS], io.BytesIO()
    np.save(file, expected)
    assert sliced(server, "/v1/logits", body | {"encoding_format": "npy"}) == file.getvalue()
    assert compact(server, "/v1/logits", **body)["logits"] == base64.b64encode(expected).decode()
    floats = compact(server, "/v1/logits", **body, encoding_format="float")
    assert floats["logits"] == expected.tolist()
    top = compact(server, "/v1/logits", **body, top=100)
    assert top["logits"] == np.take_along_axis(expected, np.array(top["token_ids"]), 1).tolist()


def test_log_probabilities(server):
    body = {"prompt": [5] * 600, "n": 4, "max_tokens": 1, "temperature": 0, "cache_salt": "slices"}
    choices = compact(server, "/v1/completions", **body, echo=True, logprobs=20)["choices"]
    assert [choice["index"] for choice in choices] == [0, 1, 2, 3]
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [601] * 4


def test_tokens(server, llm):
    text = PROSE * 4
    reply = compact(server, "/tokenize", prompt=text, with_pieces=True)
    assert [token["id"] for token in reply["tokens"]] == llm.tokenize(text)


def test_a_small_reply_has_a_length(server):
    response = requests.post(
        server.url + "/v1/logits", json={"prompt": [5], "cache_salt": "slices"}
    )
    assert int(response.headers["Content-Length"]) == len(response.content)


def test_the_old_protocols(tiny):
    parameters = {"max_new_tokens": 100, "ignore_eos": True, "top_n_tokens": 20}
    body = {"inputs": ["héllo"] * 4, "parameters": parameters}
    with running_server(tiny, "--handler=lmi") as server:
        plain = sliced(server, "/invocations", body).decode()
        kserve = sliced(server, f"/v1/models/{server.model}:predict", {"instances": [body]})
    assert plain == json.dumps(json.loads(plain), indent=2, ensure_ascii=False)
    assert kserve.decode() == json.dumps(json.loads(kserve), indent=2) + "\n"
