"""From a prompt and its options to checked requests. Whatever is wrong with one is found here."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from headstart.cache.hashes import Tenant
from headstart.engine.request import Request, as_family
from headstart.processing.generation import Generation
from headstart.processing.renderer import Prompt, Renderer, as_conversation
from headstart.sampling.defaults import Defaults
from headstart.sampling.logprobs import Scorer
from headstart.sampling.params import SamplingParams
from headstart.sampling.proposer import NgramProposer
from headstart.sampling.sampler import Sampler
from headstart.text.call_parser import parser_for
from headstart.text.conversation import Conversation
from headstart.text.detokenizer import IncrementalDetokenizer

if TYPE_CHECKING:
    from headstart.constraints.constraint import Constraint
    from headstart.constraints.matching import Compiler


class InputProcessor:
    def __init__(
        self,
        renderer: Renderer,
        defaults: Defaults,
        *,
        isa: str,
        speculation: bool,
        prefix_cache: bool,
    ) -> None:
        self.renderer, self.scorer = renderer, Scorer(isa, renderer.tokenizer.spell)
        self._defaults, self._isa, self._speculation = defaults, isa, speculation
        self.prefix_cache = prefix_cache
        self._compiler: Compiler | None = None
        self._making_compiler = threading.Lock()

    def request(
        self, prompt: Prompt | Conversation, options: Mapping[str, object], api_key: str = ""
    ) -> Request:
        return self.samples(prompt, options, 1, api_key)[0]

    def samples(
        self,
        prompt: Prompt | Conversation,
        options: Mapping[str, object],
        count: int,
        api_key: str = "",
    ) -> list[Request]:
        """Independent answers to one prompt, which is read once. Their seeds count upwards."""
        params, conversation = self._defaults.updated(options), as_conversation(prompt)
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self.renderer.check_range(getattr(params, name) or (), name)
        tokens = self.renderer.fit(prompt, params)
        start_constraint = self._constraint_maker(params, tokens, conversation)

        requests = []
        for index in range(count):
            if index and params.seed is not None:
                params = params.model_copy(update={"seed": params.seed + 1})
            request = self._answer(params, tokens, conversation, api_key, start_constraint())
            request.recipe = partial(
                InputProcessor._answer_anew,
                params=params,
                tokens=tokens,
                conversation=conversation,
                api_key=api_key,
            )
            requests.append(request)
        as_family(requests)
        return requests

    def _answer_anew(
        self,
        params: SamplingParams,
        tokens: list[int],
        conversation: Conversation | None,
        api_key: str,
    ) -> Request:
        constraint = self._constraint_maker(params, tokens, conversation)()
        return self._answer(params, tokens, conversation, api_key, constraint)

    def _answer(
        self,
        params: SamplingParams,
        tokens: list[int],
        conversation: Conversation | None,
        api_key: str,
        constraint: "Constraint | None",
    ) -> Request:
        generation = self._generation(params, tokens, conversation, constraint)
        first_output = len(tokens) - 1 if params.prompt_logprobs is None else 0
        tenant = Tenant(api_key, params.cache_salt)
        return Request(
            tokens.copy(),
            generation.consume,
            first_output,
            guess=generation.guess,
            tenant=tenant,
            max_logprobs=generation.max_logprobs,
        )

    def _generation(
        self,
        params: SamplingParams,
        prompt: list[int],
        conversation: Conversation | None,
        constraint: "Constraint | None",
    ) -> Generation:
        tokenizer, context = self.renderer.tokenizer, self.renderer.context
        final_length = self._defaults.final_length(params, len(prompt), context)
        end_tokens = frozenset(params.stop_token_ids)
        if not params.ignore_eos:
            end_tokens |= {t for t in tokenizer.end_tokens if 0 <= t < self.renderer.vocab_size}

        processors = self._defaults.processors(params, prompt, end_tokens)

        # A reply is a text of its own, where a continuation needs the space before its first word.
        # Under a constraint, the grammar decides whether a space is a part of the answer.
        is_reply = conversation is not None and conversation.opens_reply
        text = IncrementalDetokenizer(
            params.stop,
            keep_stop=params.include_stop_str_in_output,
            drop_first_space=is_reply and tokenizer.pads_first_word and not params.constraints,
            may_end=constraint.is_whole if constraint else None,
        )
        calls = None
        if conversation:
            form, end = self.renderer.template.call_format, tokenizer.decode(prompt[-16:])
            calls = parser_for(conversation, form, end, is_constrained=bool(params.constraints))
        return Generation(
            params=params,
            prompt_tokens=len(prompt),
            final_length=final_length,
            end_tokens=end_tokens,
            tokenizer=tokenizer,
            score=self.scorer,
            sampler=Sampler(params, self._isa, processors, constraint),
            text=text,
            constraint=constraint,
            calls=calls,
            proposer=NgramProposer(final_length) if self._speculation else None,
        )

    def _constraint_maker(
        self, params: SamplingParams, prompt: list[int], conversation: Conversation | None
    ) -> Callable[[], "Constraint | None"]:
        if not params.constraints and not (conversation and conversation.functions):
            return lambda: None
        # Loaded by the first request that needs them, to keep the start quick.
        from headstart.constraints import grammars, matching

        if conversation:
            grammar = grammars.for_reply(params, conversation, self.renderer.template.call_format)
        else:
            grammar = grammars.for_answer(params)
        if grammar is None:
            return lambda: None
        with self._making_compiler:
            if self._compiler is None:
                self._compiler = matching.Compiler(
                    self.renderer.tokenizer, self.renderer.vocab_size
                )
        return partial(
            self._compiler.start,
            grammar,
            may_pad=self._may_pad(prompt, conversation, is_json=grammar.is_json),
            ends_with_line=grammar.param not in ("grammar", "tools") and not params.min_tokens,
        )

    def _may_pad(
        self, prompt: list[int], conversation: Conversation | None, *, is_json: bool
    ) -> bool:
        """Whether the model, left free, would put whitespace before its answer.

        Elsewhere, a model that would rather write prose stalls with it, and then answers worse.
        """
        tokenizer = self.renderer.tokenizer
        is_reply = conversation is not None and conversation.opens_reply
        if tokenizer.pads_first_word if is_reply else is_json:
            return True
        return not tokenizer.spell(prompt[-1])[-1:].isspace()
