"""A conversation with the tools on offer, checked, in OpenAI's shapes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from headstart.errors import RequestError
from headstart.validation import checked

Message = Mapping[str, Any]


class Function(BaseModel):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


ToolChoice = Literal["none", "auto", "required"] | Tool


class Conversation(BaseModel):
    model_config = ConfigDict(frozen=True)

    messages: Any = None  # checked by the template, which knows what it accepts
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] = {}
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False

    @classmethod
    def take_from(cls, options: dict[str, object], messages: object) -> Self:
        """Removes its own options from `options`."""
        own = {name: options.pop(name, None) for name in cls.model_fields}
        return checked(cls, own | {"messages": messages})

    @property
    def functions(self) -> list[Function]:
        """Those that the reply may call."""
        offered = [tool.function for tool in self.tools if self.tool_choice != "none"]
        if isinstance(self.tool_choice, Tool):
            return [each for each in offered if each.name == self.tool_choice.function.name]
        return offered

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, Tool)

    @property
    def opens_reply(self) -> bool:
        return self.add_generation_prompt is not False and not self.continue_final_message

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise RequestError("Two tools have the same name. Rename one.", "tools")
        if self.must_call and not self.functions:
            raise RequestError(
                "tool_choice asks for a function that is not in tools. Add it there.", "tool_choice"
            )
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError(
                "Set either add_generation_prompt or continue_final_message, not both.",
                "continue_final_message",
            )
        return self
