"""The library's `embed` and `rerank`, apart from how they wait."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Annotated, Generic, NamedTuple, TypedDict, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from headstart.cache.hashes import Tenant
from headstart.client.engine_client import EngineClient
from headstart.client.text_lists import TextList, as_texts
from headstart.errors import RequestError
from headstart.model.rankers import Floats
from headstart.processing.pooling import Kind, Pooler, wrong_kind
from headstart.processing.ranking import RankedDocument, ranked
from headstart.validation import checked

Result = TypeVar("Result")
_Count = Annotated[int, Field(ge=1)]


class EmbedOptions(TypedDict, total=False):
    prompt: str | None
    prompt_name: str | None
    dimensions: int | None
    normalize: bool | None
    truncate: bool | None
    cache_salt: str | None


class RerankOptions(TypedDict, total=False):
    top_n: int | None
    truncate: bool | None
    raw_scores: bool | None


class _Embed(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: str | None = None
    prompt_name: str | None = None
    dimensions: _Count | None = None
    normalize: bool | None = None
    truncate: bool = False
    cache_salt: str = ""


class _Rerank(BaseModel):
    model_config = ConfigDict(extra="forbid")

    top_n: _Count | None = None
    truncate: bool = False
    raw_scores: bool = False


class Call(NamedTuple, Generic[Result]):
    """The texts to run, and what makes the call's result from their rows."""

    texts: TextList
    result: Callable[[Floats], Result]


def embedding(
    client: EngineClient, texts: str | Iterable[str], options: Mapping[str, object]
) -> Call[Floats]:
    pooler, chosen = _pooler(client, "embed"), checked(_Embed, options)
    tenant = Tenant(salt=chosen.cache_salt)
    prepare = partial(pooler.embed, tenant=tenant, **chosen.model_dump(exclude={"cache_salt"}))
    listed = as_texts(texts, "texts")
    return Call(
        TextList("Embedding", listed, prepare, may_be_too_long=not chosen.truncate),
        lambda rows: rows[0] if isinstance(texts, str) else rows,
    )


def reranking(
    client: EngineClient, query: str, documents: Iterable[str], options: Mapping[str, object]
) -> Call[list[RankedDocument]]:
    pooler, chosen = _pooler(client, "rerank"), checked(_Rerank, options)
    if not isinstance(query, str):
        raise RequestError(f"query is of type {type(query).__name__}. Give a str.", "query")
    prepare = partial(pooler.rerank, query, truncate=chosen.truncate, raw=chosen.raw_scores)
    listed = as_texts(documents, "documents")
    return Call(
        TextList("Scoring", listed, prepare, may_be_too_long=not chosen.truncate),
        lambda scores: ranked(scores, listed, chosen.top_n),
    )


def _pooler(client: EngineClient, kind: Kind) -> Pooler:
    if client.kind != kind:
        raise wrong_kind(client.kind, kind)
    return client.pooler
