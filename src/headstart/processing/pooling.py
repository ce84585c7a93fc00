"""Makes the requests that embed texts, or that score documents against a query."""

import copy
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np

from headstart.cache.hashes import Tenant
from headstart.engine.request import Request
from headstart.errors import EngineError, Fault, RequestError
from headstart.model.pooling import Pooling, sigmoid
from headstart.model.rankers import Floats
from headstart.model.sentence_transformers import Pipeline
from headstart.processing.logits import RowsTask
from headstart.processing.prompt_lists import Prepared
from headstart.text.encoder_tokenizer import EncoderTokenizer

Kind = Literal["generate", "embed", "rerank"]

_USES: dict[Kind, tuple[str, str]] = {
    "generate": ("a model that generates text", "generate and chat, or /v1/chat/completions"),
    "embed": ("an embedding model", "embed, or /v1/embeddings"),
    "rerank": ("a cross-encoder", "rerank, or /v1/rerank"),
}


def wrong_kind(kind: Kind, *needed: Kind) -> RequestError:
    (name, calls), needed_name = _USES[kind], " or ".join(_USES[each][0] for each in needed)
    return RequestError(f"This needs {needed_name}, but the model is {name}. Use {calls}.", "model")


class PoolingTask(RowsTask):
    """Pools a text's hidden states, which it gets in place of the last token's logits."""

    def __init__(
        self,
        pooling: Pooling,
        num_tokens: int,
        num_prompt_tokens: int = 0,
        pair_start: int | None = None,
    ) -> None:
        super().__init__([num_tokens - 1])
        self._pooling, self._num_prompt_tokens = pooling, num_prompt_tokens
        self.pair_start = pair_start

    def reduce(self, position: int, logits: Floats) -> Floats:
        vector = self._pooling(np.atleast_2d(logits), self._num_prompt_tokens)
        if not np.isfinite(vector).all():
            raise EngineError("The model gave NaN or infinity. Check its weights, or use fp32.")
        return vector


class Pooler:
    """All that an embedding model or a cross-encoder needs apart from its weights."""

    def __init__(
        self, kind: Kind, tokenizer: EncoderTokenizer, pipeline: Pipeline, width: int, context: int
    ) -> None:
        """`width` is that of the hidden states."""
        self.kind, self.context, self.tokenizer = kind, context, tokenizer.inner
        self._texts, self._pipeline = tokenizer, pipeline
        self.dimensions = pipeline.pooling.width(width)
        self.prompts = {name: text or "" for name, text in pipeline.prompts.prompts.items()}

    def with_context(self, context: int) -> Self:
        """The same model, with texts limited to fewer tokens."""
        texts = self._texts
        if context <= (
            texts.num_pair_tokens if self.kind == "rerank" else texts.num_special_tokens
        ):
            raise RequestError(
                f"A limit of {context} leaves no room for text. Raise it.", "truncate_prompt_tokens"
            )
        shorter = copy.copy(self)
        shorter.context = min(context, self.context)
        return shorter

    def embed(
        self,
        texts: Sequence[str],
        *,
        tenant: Tenant = Tenant(),  # noqa: B008  # it is immutable
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
        first_index: int = 0,
    ) -> Prepared[Floats]:
        """The result has a row for each text. An error numbers them from `first_index`."""
        self._check_kind("embed")
        pipeline, prompt = self._pipeline, self._prompt(prompt, prompt_name)
        if dimensions is None:
            dimensions = min(pipeline.prompts.truncate_dim or self.dimensions, self.dimensions)
        if not 0 < dimensions <= self.dimensions:
            raise RequestError(f"dimensions must be from 1 to {self.dimensions}.", "dimensions")
        normalize = pipeline.normalizes if normalize is None else normalize
        num_prompt_tokens = 0
        if prompt and not pipeline.pooling.include_prompt:
            num_prompt_tokens = self._texts.num_prompt_tokens(prompt)
        result = np.empty((len(texts), dimensions), np.float32)

        def request(index: int, ids: list[int]) -> Request:
            subject = f"Text {first_index + index}"
            if not truncate:
                self._check_fit(len(ids) + self._texts.num_special_tokens, subject, "input")
            if not (ids := self._texts.single(ids, self.context)):
                raise RequestError(f"{subject} is empty. Give at least one token.", "input")

            def store(_: int, vector: Floats) -> None:
                vector = vector[:dimensions]
                length = np.sqrt(np.square(vector).sum()) if normalize else 1
                result[index] = vector / max(length, 1e-12)

            task = PoolingTask(pipeline.pooling, len(ids), num_prompt_tokens)
            return Request(ids, task, tenant, on_row=store)

        encoded = self._texts.encode([prompt + text for text in texts], self.context)
        return Prepared([request(*each) for each in enumerate(encoded)], lambda _: result)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        truncate: bool = False,
        raw: bool = False,
        first_index: int = 0,
    ) -> Prepared[Floats]:
        """The result has a score for each document: from 0 to 1, or the logit if `raw`."""
        self._check_kind("rerank")
        (query_ids,) = self._texts.encode([self._prompt(None, None) + query], self.context)
        result = np.empty(len(documents), np.float32)

        def request(index: int, ids: list[int]) -> Request:
            if not truncate:
                num_tokens = len(query_ids) + len(ids) + self._texts.num_pair_tokens
                self._check_fit(
                    num_tokens, f"With the query, document {first_index + index}", "documents"
                )
            ids, pair_start = self._texts.pair(query_ids, ids, self.context)

            def store(_: int, logit: Floats) -> None:
                result[index] = (logit if raw else sigmoid(logit))[0]

            task = PoolingTask(self._pipeline.pooling, len(ids), pair_start=pair_start)
            return Request(ids, task, on_row=store)

        encoded = self._texts.encode(documents, self.context)
        return Prepared([request(*each) for each in enumerate(encoded)], lambda _: result)

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        """What goes before each text."""
        if prompt is not None:
            if name is not None:
                raise RequestError("Give prompt or prompt_name, not both.", "prompt_name")
            return prompt
        if name is None:
            return self.prompts.get(self._pipeline.prompts.default_prompt_name or "", "")
        if name not in self.prompts:
            remedy = f"Use {' or '.join(self.prompts)}" if self.prompts else "Leave it out"
            raise RequestError(f"The model has no prompt {name[:100]!r}. {remedy}.", "prompt_name")
        return self.prompts[name]

    def _check_kind(self, needed: Kind) -> None:
        if self.kind != needed:
            raise wrong_kind(self.kind, needed)

    def _check_fit(self, num_tokens: int, subject: str, param: str) -> None:
        if num_tokens > self.context:
            raise RequestError(
                f"{subject} has more than the {self.context} tokens that the model takes. "
                "Split it, or set truncate to cut it.",
                param,
                Fault.TOO_LONG,
            )
