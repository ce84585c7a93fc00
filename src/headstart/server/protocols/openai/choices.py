"""How each endpoint words an answer, whole or in pieces."""

from collections.abc import Sequence
from typing import Protocol

from headstart.engine.outputs import Completion
from headstart.processing.renderer import Echo
from headstart.sampling.logprobs import TokenLogprob, finite_logprob, token_name
from headstart.text.tools import ToolCall

Json = dict[str, object]


class Formatter(Protocol):
    id_prefix: str
    whole_object: str
    piece_object: str

    def whole(self, index: int, answer: Completion) -> Json: ...

    def chunks(self, index: int, piece: Completion, first: bool) -> list[Json]: ...

    def beside_choices(self, answer: Completion) -> Json: ...


class CompletionFormatter:
    id_prefix, whole_object, piece_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, echoes: Sequence[Echo], logprobs: int | None, prompt_logprobs: int | None
    ) -> None:
        """`echoes` has one for each choice, or none at all."""
        self._echoes, self._logprobs, self._prompt_logprobs = echoes, logprobs, prompt_logprobs

    def whole(self, index: int, answer: Completion) -> Json:
        return self.chunks(index, answer, first=True)[0]

    def chunks(self, index: int, piece: Completion, first: bool) -> list[Json]:
        echo = self._echoes[index] if self._echoes else Echo("", [], [])
        choice: Json = {"text": echo.text + piece.text if first else piece.text, "logprobs": None}
        if piece.logprobs is not None:
            entries: list[TokenLogprob | None] = [*piece.logprobs]
            names = [entry.token for entry in piece.logprobs]
            offsets = [len(echo.text) + offset for offset in piece.text_offsets]
            if first and self._echoes:
                entries[:0] = piece.prompt_logprobs or ()
                names[:0], offsets[:0] = map(token_name, echo.spellings), echo.offsets
            choice["logprobs"] = {
                "tokens": names,
                "token_logprobs": [entry and finite_logprob(entry) for entry in entries],
                "top_logprobs": [
                    entry and self._alternatives(name, entry)
                    for name, entry in zip(names, entries, strict=True)
                ],
                "text_offset": offsets,
            }
        return [choice | _prompt_logprobs(piece, self._prompt_logprobs) | _ending(piece)]

    def beside_choices(self, answer: Completion) -> Json:
        return {}

    def _alternatives(self, name: str, entry: TokenLogprob) -> dict[str, float]:
        """Of tokens that are spelt alike, such as `a` and the byte 0x61, the likeliest stands."""
        logprobs: dict[str, float] = {}
        for other in entry.top[: self._logprobs]:
            logprobs.setdefault(other.token, finite_logprob(other))
        logprobs.setdefault(name, finite_logprob(entry))
        return logprobs


class ChatFormatter:
    id_prefix, whole_object, piece_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, prompt_logprobs: int | None, *, may_call: bool) -> None:
        self._prompt_logprobs, self._may_call = prompt_logprobs, may_call

    def whole(self, index: int, answer: Completion) -> Json:
        message: Json = {"role": "assistant", "content": answer.text}
        if answer.tool_calls:
            calls = [_call(call) for call in answer.tool_calls]
            message |= {"content": answer.text or None, "tool_calls": calls}
        return {"message": message, "logprobs": _chat_logprobs(answer)} | _ending(answer)

    def chunks(self, index: int, piece: Completion, first: bool) -> list[Json]:
        # The role comes with the first token, not before it: load generators time the first chunk.
        delta: Json = {"role": "assistant"} if first else {}
        opening: list[Json] = []
        if first and piece.logprobs:  # which the official client would count twice in this chunk
            opening, delta = [{"delta": delta, "logprobs": None, "finish_reason": None}], {}
        if piece.tool_calls:
            delta["tool_calls"] = [{"index": call.index} | _call(call) for call in piece.tool_calls]
        if piece.text or not self._may_call:  # a reply of calls alone has no content
            delta["content"] = piece.text
        return [*opening, {"delta": delta, "logprobs": _chat_logprobs(piece)} | _ending(piece)]

    def beside_choices(self, answer: Completion) -> Json:
        return _prompt_logprobs(answer, self._prompt_logprobs)


def _ending(answer: Completion) -> Json:
    return {"finish_reason": answer.finish_reason}


def _call(call: ToolCall) -> Json:
    """Clients concatenate every string of a stream, so the id and the name are sent only once."""
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _chat_logprobs(answer: Completion) -> Json | None:
    def described(entry: TokenLogprob) -> Json:
        return {
            "token": entry.token,
            "logprob": finite_logprob(entry),
            "bytes": list(entry.token_bytes),
        }

    if answer.logprobs is None:
        return None
    return {
        "content": [
            described(entry) | {"top_logprobs": [described(other) for other in entry.top]}
            for entry in answer.logprobs
        ]
    }


def _prompt_logprobs(answer: Completion, alternatives: int | None) -> Json:
    """In vLLM's form, where each position's own token comes first."""

    def by_id(entry: TokenLogprob) -> Json:
        return {
            str(e.token_id): {
                "logprob": finite_logprob(e),
                "rank": e.rank,
                "decoded_token": e.token,
            }
            for e in (entry, *entry.top[:alternatives])
        }

    if alternatives is None or answer.prompt_logprobs is None:
        return {}
    return {"prompt_logprobs": [entry and by_id(entry) for entry in answer.prompt_logprobs]}
