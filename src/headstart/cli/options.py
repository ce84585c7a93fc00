"""The arguments of every command that loads a model. None defers to HEADSTART_* variables."""

from typing import Annotated, Literal

from typer import Argument, Option

Model = Annotated[str, Argument(help="A Hugging Face id or a checkpoint folder.")]

_Dtype = Literal["int8", "bf16", "fp16", "fp32"] | None
Dtype = Annotated[_Dtype, Option(help="How weights are stored.", show_default="int8")]
KvDtype = Annotated[_Dtype, Option(help="How keys and values are stored.", show_default="--dtype")]
Threads = Annotated[int | None, Option(help="Threads to compute on.", show_default="usable cores")]
Context = Annotated[
    int | None, Option(help="The most tokens in a prompt and answer.", show_default="the model's")
]
KvTokens = Annotated[
    int | None, Option(help="Tokens that the K/V pool holds.", show_default="fitted to memory")
]
PrefixCache = Annotated[
    bool | None,
    Option(
        "--prefix-cache/--no-prefix-cache",
        help="Reuse the beginnings of earlier prompts.",
        show_default="on",
    ),
]
Speculation = Annotated[
    bool | None,
    Option(
        "--speculation/--no-speculation",
        help="Guess tokens from the request's own text. Changes speed only.",
        show_default="on",
    ),
]
