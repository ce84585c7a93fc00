"""A request's `documents`, in the shape that transformers and vLLM give them to chat templates."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator

from headstart.errors import RequestError
from headstart.validation import checked

Document = Mapping[str, Any]  # has a `text`. Its other fields, such as `title`, describe that


def _as_documents(given: object) -> tuple[Document, ...]:
    if isinstance(given, str | bytes) or not isinstance(given, Sequence):
        raise RequestError("documents must be a list. Put a single one in a list too.", "documents")
    return tuple(_as_document(index, each) for index, each in enumerate(given))


def _as_document(index: int, given: object) -> Document:
    match given:
        case str():
            return {"text": given}
        case Mapping() if isinstance(given.get("text"), str) and all(
            map(_is_scalar, given.values())
        ):
            return {name: value for name, value in given.items() if value is not None}
    raise RequestError(
        f'documents[{index}] must be a string, or an object such as {{"title": "...", "text": '
        '"..."} whose other fields are strings or numbers.',
        "documents",
    )


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | int | float | None)


Documents = Annotated[tuple[Document, ...], BeforeValidator(_as_documents)]


class _Options(BaseModel):
    documents: Documents = ()


def read_documents(given: object) -> tuple[Document, ...]:
    return checked(_Options, {"documents": given}).documents


def as_text(documents: Sequence[Document]) -> str:
    """To go before a question: each one's title, other fields and text, and then a blank line."""
    lines = []
    for document in documents:
        lines += [str(document["title"])] if document.get("title") else []
        lines += [f"{k}: {value}" for k, value in document.items() if k not in ("title", "text")]
        lines += [document["text"].rstrip(), ""]
    return "".join(line + "\n" for line in lines)
