"""How each endpoint words an answer, whole or in pieces."""

from collections.abc import Callable
from typing import NamedTuple

from headstart.engine.completion import Completion
from headstart.sampling.logprobs import TokenLogprob

Json = dict[str, object]


class Wording(NamedTuple):
    id_prefix: str
    whole_object: str
    piece_object: str
    whole: Callable[[Completion], Json]
    piece: Callable[[Completion, bool], Json]  # the flag marks a choice's first piece


def _finite(entry: TokenLogprob) -> float:
    return max(entry.logprob, -9999.0)  # JSON has no minus infinity


def _by_spelling(*ranked: TokenLogprob) -> dict[str, float]:
    """Of tokens that are spelt alike, such as `a` and the byte 0x61, the likeliest stands."""
    logprobs: dict[str, float] = {}
    for entry in ranked:
        logprobs.setdefault(entry.token, _finite(entry))
    return logprobs


def _text_choice(answer: Completion) -> Json:
    logprobs = None
    if answer.logprobs is not None:
        logprobs = {
            "tokens": [entry.token for entry in answer.logprobs],
            "token_logprobs": [_finite(entry) for entry in answer.logprobs],
            "top_logprobs": [_by_spelling(*entry.top, entry) for entry in answer.logprobs],
            "text_offset": answer.text_offsets,
        }
    return {"text": answer.text, "logprobs": logprobs}


def _chat_logprobs(answer: Completion) -> Json | None:
    def described(entry: TokenLogprob) -> Json:
        return {"token": entry.token, "logprob": _finite(entry), "bytes": list(entry.token_bytes)}

    if answer.logprobs is None:
        return None
    return {
        "content": [
            described(entry) | {"top_logprobs": [described(other) for other in entry.top]}
            for entry in answer.logprobs
        ]
    }


def _chat_choice(answer: Completion) -> Json:
    message = {"role": "assistant", "content": answer.text}
    return {"message": message, "logprobs": _chat_logprobs(answer)}


def _chat_piece(piece: Completion, first: bool) -> Json:
    # The role comes with the first token, not before it: load generators time the first chunk.
    delta = {"role": "assistant", "content": piece.text} if first else {"content": piece.text}
    return {"delta": delta, "logprobs": _chat_logprobs(piece)}


TEXT = Wording(
    "cmpl", "text_completion", "text_completion", _text_choice, lambda p, _: _text_choice(p)
)
CHAT = Wording("chatcmpl", "chat.completion", "chat.completion.chunk", _chat_choice, _chat_piece)
