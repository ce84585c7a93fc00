"""The flags that several commands share. One that is left out is None."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Literal

from typer import Argument, Option

Model = Annotated[str, Argument(help="A Hugging Face id or a checkpoint folder.")]
Values = dict[str, Any]
Command = Callable[..., None]

_Dtype = Literal["int8", "bf16", "fp16", "fp32"]

# For each flag: its type, its help, and what its absence means.
_SETTINGS = {
    "dtype": (_Dtype, "How weights are stored.", "int8"),
    "kv_dtype": (_Dtype, "How keys and values are stored.", "--dtype"),
    "threads": (int, "Threads to compute on.", "usable cores"),
    "context": (int, "The most tokens in a prompt and answer.", "the model's"),
    "kv_tokens": (int, "Tokens that the K/V pool holds.", "fitted to memory"),
    "prefix_cache": (bool, "Reuse the beginnings of earlier prompts.", "on"),
    "speculation": (bool, "Guess tokens from the request's own text. Changes speed only.", "on"),
}
_SAMPLING = {
    "temperature": (float, "0 takes the likeliest token.", "the model's"),
    "top_k": (int, "Draw from the K likeliest tokens.", "the model's"),
    "top_p": (float, "Draw from this share of probability.", "the model's"),
    "min_p": (float, "Drop tokens less than this share as likely as the best.", "the model's"),
    "repetition_penalty": (float, "Above 1, discourages repeating a token.", "the model's"),
    "seed": (int, "Makes sampling repeatable.", "random"),
    "stop": (list[str], "End before this text. Repeatable.", "none"),
}


def with_settings(*, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Gives a command these flags, and their values as its argument `settings`."""
    return _group(
        "settings", {name: flag for name, flag in _SETTINGS.items() if name not in without}
    )


def with_sampling() -> Callable[[Command], Command]:
    """Likewise, as `sampling`."""
    return _group("sampling", _SAMPLING)


def _group(argument: str, flags: dict[str, Any]) -> Callable[[Command], Command]:
    def parameter(name: str, kind: Any, summary: str, default: str) -> inspect.Parameter:
        option = Option(help=summary, show_default=default, rich_help_panel=argument.title())
        annotation = Annotated[kind | None, option]
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            values = {name: given.pop(name) for name in flags}
            command(**given, **{argument: values})

        parameters = [
            p for p in inspect.signature(command).parameters.values() if p.name != argument
        ]
        parameters += [parameter(name, *flag) for name, flag in flags.items()]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate
