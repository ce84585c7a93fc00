"""From each row of a request's logits to the next piece of its answer."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from headstart.engine.outputs import Completion, FinishReason
from headstart.engine.request import Request
from headstart.sampling.logprobs import Scorer, TokenLogprob
from headstart.sampling.params import Logits, SamplingParams
from headstart.sampling.proposer import NgramProposer
from headstart.sampling.sampler import Sampler
from headstart.text.call_parser import CallParser
from headstart.text.detokenizer import IncrementalDetokenizer
from headstart.text.tokenizer import Tokenizer
from headstart.text.tools import ToolCall

if TYPE_CHECKING:
    from headstart.constraints.constraint import Constraint

# A longer run of forced tokens takes several steps, or it would stall the other streams.
_MAX_FORCED = 64


@dataclass(slots=True, kw_only=True)
class Generation:
    """Serves as a Request's `consume` and `guess`."""

    params: SamplingParams
    prompt_tokens: int
    final_length: int
    end_tokens: frozenset[int]
    tokenizer: Tokenizer
    score: Scorer
    sampler: Sampler
    text: IncrementalDetokenizer
    constraint: "Constraint | None"
    calls: CallParser | None
    proposer: NgramProposer | None
    _prompt_logprobs: list[TokenLogprob | None] = field(default_factory=lambda: [None])

    @property
    def max_logprobs(self) -> int:
        parts = (
            (self.prompt_tokens, self.params.prompt_logprobs),
            (self.final_length - self.prompt_tokens, self.params.logprobs),
        )
        return sum(tokens * (1 + others) for tokens, others in parts if others is not None)

    def guess(self, tokens: list[int], streams: int) -> list[int]:
        """What a grammar forces is a draft that cannot fail, and needs no path of its own."""
        if constraint := self.constraint:
            most = max(0, min(_MAX_FORCED, self.final_length - len(tokens) - 1))
            known = constraint.likely_tokens(most) if self.proposer else constraint.forced_tokens()
            if known:
                return known[:most]
        return self.proposer.propose(tokens, streams) if self.proposer else []

    def consume(self, request: Request, position: int, logits: Logits) -> Completion | None:
        params, length = self.params, position + 1
        if length < self.prompt_tokens:
            entry = self.score(logits, request.tokens[length], params.prompt_logprobs or 0)
            self._prompt_logprobs.append(entry)
            return None

        tokens: list[int] = []
        calls: list[ToolCall] = []
        text, finish_reason = "", None
        if length < self.final_length:
            tokens.append(self.sampler.sample(request.tokens, logits))
            text, calls, finish_reason = self._write(tokens[0], length + 1)
        else:
            finish_reason = "length"

        logprobs = None
        if params.logprobs is not None:
            logprobs = [self.score(logits, token, params.logprobs) for token in tokens]
        scores_prompt = params.prompt_logprobs is not None and length == self.prompt_tokens
        return Completion(
            text=text,
            token_ids=tokens,
            finish_reason=finish_reason,
            stop_string=self.text.stop_string,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=request.cached_tokens,
            text_offsets=[self.text.offset] * len(tokens),
            logprobs=logprobs,
            prompt_logprobs=self._prompt_logprobs if scores_prompt else None,
            tool_calls=calls,
        )

    def _write(self, token: int, length: int) -> tuple[str, list[ToolCall], FinishReason | None]:
        params, ended, constraint = self.params, token in self.end_tokens, self.constraint
        complete = silent = False
        if constraint:  # where the value is unfinished, a stop token is a part of it
            ended = (ended or token in self.tokenizer.end_tokens) and constraint.may_end()
            silent, complete = constraint.ends_at(token), constraint.accept(token)
        silent |= (ended and not params.include_stop_str_in_output) or (
            (params.skip_special_tokens and self.tokenizer.is_special(token))
            and not (self.calls and self.calls.needs(self.tokenizer.spell(token)))
        )
        spelt = b"" if silent else self.tokenizer.spell(token)
        full = length == self.final_length
        text = self.text.push(
            constraint.unpadded(spelt) if constraint else spelt,
            last=ended or complete or full,
            may_stop=length - self.prompt_tokens > params.min_tokens,
        )
        stopped = ended or complete or self.text.stopped
        calls: list[ToolCall] = []
        if self.calls:
            text, calls = self.calls.push(text, last=stopped or full)
            if self.calls.finished or (stopped and self.calls.has_whole_calls):
                return text, calls, "tool_calls"
        return text, calls, "stop" if stopped else "length" if full else None
