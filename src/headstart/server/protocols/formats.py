"""The fields that ask for a constraint: OpenAI's `response_format`, and vLLM's two forms."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from headstart.constraints.json_schema.sources import Loose
from headstart.errors import RequestError
from headstart.validation import Items

_Schema = dict[str, Any] | bool | str
_ANY_OBJECT = {"type": "object"}


class NamedSchema(BaseModel):
    content: _Schema | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    content: _Schema | None = Field(None, alias="schema")  # where llama.cpp's clients put it

    def chosen_schema(self) -> object:
        """As at OpenAI, a named schema may be left out, and is fully enforced only if strict."""
        if self.type == "text":
            return None
        if (named := self.json_schema) and named.content is not None:
            return named.content if named.strict else Loose(named.content)
        if self.type == "json_schema" and not named and self.content is None:
            raise RequestError(
                "response_format has the type json_schema, but no json_schema. Add that, or use "
                "the type json_object.",
                "response_format",
            )
        return _ANY_OBJECT if self.content is None else self.content


class StructuredOutputs(BaseModel):
    model_config = ConfigDict(extra="forbid")  # or an unknown kind would be silently ignored

    content: _Schema | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class Constrained(BaseModel):
    """The constraint fields of a body. A request may set at most one of them."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    def constraint(self) -> dict[str, object]:
        """The engine's option for the constraint, or an empty dict."""
        asked = self._given_constraints()
        if len(asked) > 1:
            fields = [field for field, _, _ in asked]
            raise RequestError(f"Give one constraint, not {' and '.join(fields)}.", fields[1])
        return {option: value for _, option, value in asked}

    def field_for(self, option: str | None) -> str | None:
        """The name under which the client sent an option."""
        return next(
            (field for field, name, _ in self._given_constraints() if name == option), option
        )

    def _given_constraints(self) -> list[tuple[str, str, object]]:
        outputs = self.structured_outputs or StructuredOutputs.model_validate({})
        formatted = self.response_format.chosen_schema() if self.response_format else None
        places: list[tuple[str, str, object]] = [
            ("response_format", "json_schema", formatted),
            ("structured_outputs.json", "json_schema", outputs.content),
            (
                "structured_outputs.json_object",
                "json_schema",
                _ANY_OBJECT if outputs.json_object else None,
            ),
            ("structured_outputs.regex", "regex", outputs.regex),
            ("structured_outputs.choice", "choices", outputs.choice),
            ("structured_outputs.grammar", "grammar", outputs.grammar),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choices", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
        ]
        return [place for place in places if place[2] is not None]
