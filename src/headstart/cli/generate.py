import sys
from typing import Annotated

from typer import Argument, Option

from headstart.cli import options
from headstart.errors import RequestError


def generate(
    model: options.Model,
    prompt: Annotated[str, Argument(help="The text to continue, or - to read standard input.")],
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message.")] = False,
    max_tokens: Annotated[int, Option(help="The most tokens to generate.")] = 256,
    temperature: Annotated[float | None, Option(help="0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(help="Draw from the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Draw from this share of probability.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. Repeatable.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past end tokens.")] = False,
    dtype: options.Dtype = None,
    kv_dtype: options.KvDtype = None,
    threads: options.Threads = None,
    context: options.Context = None,
) -> None:
    """Continue a prompt, and print the text as it comes."""
    from headstart.llm import LLM
    from headstart.sampling.params import SamplingOptions

    sampling = SamplingOptions(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop,
        ignore_eos=ignore_eos,
    )
    if prompt == "-":
        try:
            prompt = sys.stdin.buffer.read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise RequestError(f"The prompt is not UTF-8 ({error}). Convert it first.") from None
    with LLM(model, dtype=dtype, kv_dtype=kv_dtype, threads=threads, context=context) as llm:
        if chat:
            pieces = llm.chat([{"role": "user", "content": prompt}], stream=True, **sampling)
        else:
            pieces = llm.stream(prompt, **sampling)
        for piece in pieces:
            print(piece.text, end="", flush=True)
        print()
