"""The three generations of fields that ask for a constraint."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from headstart.errors import RequestError
from headstart.validation import Items

_Schema = dict[str, Any] | bool | str
_ANY_OBJECT = {"type": "object"}


class NamedSchema(BaseModel):
    content: _Schema | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    content: _Schema | None = Field(None, alias="schema")  # where llama.cpp's clients put it

    def chosen_schema(self) -> _Schema | None:
        given = self.json_schema.content if self.json_schema else self.content
        if self.type == "json_schema" and given is None:
            raise RequestError("response_format needs json_schema.schema.", "response_format")
        return None if self.type == "text" else _ANY_OBJECT if given is None else given


class StructuredOutputs(BaseModel):
    model_config = ConfigDict(extra="forbid")  # an unknown kind must not pass for no constraint

    content: _Schema | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class Constrained(BaseModel):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    def constraint(self) -> dict[str, object]:
        """The engine's option for it, if there is one."""
        asked = self._asked()
        if len(asked) > 1:
            fields = [field for field, _, _ in asked]
            raise RequestError(f"Give one constraint, not {' and '.join(fields)}.", fields[1])
        return {option: value for _, option, value in asked}

    def field_for(self, option: str | None) -> str | None:
        """The name under which the client sent an option."""
        return next((field for field, name, _ in self._asked() if name == option), option)

    def _asked(self) -> list[tuple[str, str, object]]:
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
