"""Decoding with and without prompt lookup, on tasks that repeat their prompt and on others."""

import inspect
import textwrap
from functools import partial

import common
from common import Corpus
from servers import HttpSubject, headstart_command, running


def tasks(corpus: Corpus) -> dict[str, tuple[str, float]]:
    """A request and a temperature, by name."""
    passage, code = corpus.spell(corpus.tokens[:250]), inspect.getsource(textwrap.indent)
    return {
        "Quote a passage": (f"Repeat this text exactly:\n\n{passage}", 0),
        "Edit code": (f"Rename `prefix` to `margin` and give the whole code:\n```\n{code}```", 0),
        "Summarize": (f"Summarize this text:\n\n{passage}", 0),
        "Explain": ("Explain how vaccines work.", 0),
        "Write a story, sampled": ("Write a long story about a lighthouse.", 0.8),
    }


def decode_rate(subject: HttpSubject, request: str, temperature: float) -> float:
    messages = [{"role": "user", "content": request}]
    body = {"messages": messages, "temperature": temperature, "seed": 0, "max_tokens": 200}
    timing = subject.time(body, "/v1/chat/completions")
    return (timing.new_tokens - 1) / (timing.arrivals[-1] - timing.arrivals[0])


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(rounds=7)
    arguments = parser.parse_args()
    model, corpus = arguments.model, Corpus(arguments.model, arguments.text)
    command = headstart_command(model, arguments.threads)

    rows = [["", "Plain, tokens/s", "With speculation", "Gain"]]
    with running([*command, "--no-speculation"]) as plain, running(command) as drafting:
        for name, task in tasks(corpus).items():
            runs = {
                label: partial(decode_rate, HttpSubject(server.url, model, corpus), *task)
                for label, server in {"plain": plain, "drafting": drafting}.items()
            }
            before, after = common.in_turns(runs, arguments.rounds).values()
            rows.append([name, f"{before:.0f}", f"{after:.0f}", f"{after / before:.2f}x"])
    common.publish("speculation", arguments, *rows)


if __name__ == "__main__":
    main()
