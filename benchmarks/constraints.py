"""What a constraint costs for each token, and what the tokens that it forces save."""

import statistics
import time
from functools import partial

import common
from servers import HttpSubject, headstart_command, running

NEW_TOKENS = 48
STORY = 'A story as JSON.\n{"story": "Once upon a time"}\nA much longer one.\n'
NUMBERS = "The first hundred primes, as JSON:\n"

# Constraints that leave the model a choice at every token, so that forcing hides none of the cost.
OPEN_ENDED = {
    "A JSON string": (STORY, {"guided_json": {"type": "string", "minLength": 2000}}),
    "A JSON array of integers": (
        NUMBERS,
        {"guided_json": {"type": "array", "items": {"type": "integer"}, "minItems": 99}},
    ),
    "A regex": (STORY, {"guided_regex": r"([A-Za-z]+[ ,.]+){200}"}),
    "A Lark grammar": (
        STORY,
        {"guided_grammar": 'start: item~200\nitem: WORD " " | "(" item+ ")"\nWORD: /[A-Za-z,.]+/'},
    ),
}

FLAGS = (
    "customer_is_asking_for_a_refund",
    "customer_mentions_a_competitor",
    "message_contains_personal_data",
    "order_number_is_included",
    "needs_a_reply_from_a_person",
    "written_in_the_english_language",
)
FORM = {
    "type": "object",
    "properties": {flag: {"type": "boolean"} for flag in FLAGS},
    "required": FLAGS,
}
TICKET = "Ticket: My lamp came broken and I want my money back.\nLabels as JSON:\n"


def seconds_a_token(subject: HttpSubject, prompt: str, fields: dict[str, object]) -> float:
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS + 1, "ignore_eos": True, "temperature": 1}
    timing = subject.time(body | fields)
    assert timing.new_tokens == NEW_TOKENS + 1
    return (timing.arrivals[-1] - timing.arrivals[0]) / NEW_TOKENS


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(rounds=31)
    arguments = parser.parse_args()
    model, rounds = arguments.model, range(arguments.rounds)

    rows = [["", "Free, ms", "Constrained, ms", "Change"]]

    def compare(name: str, free: partial[float], constrained: partial[float]) -> None:
        pairs = [(free(), constrained()) for _ in rounds]
        medians = (statistics.median(each) for each in zip(*pairs, strict=True))
        change = statistics.median(bound / unbound - 1 for unbound, bound in pairs)
        rows.append([name, *(f"{each * 1e3:.2f}" for each in medians), f"{change:+.1%}"])

    def seconds(subject: HttpSubject, **fields: object) -> float:
        return subject.time({"prompt": TICKET, "ignore_eos": True} | fields).arrivals[-1]

    corpus = common.Corpus(model, arguments.text)
    with (
        running(headstart_command(model, arguments.threads, "--no-speculation")) as plain,
        running(headstart_command(model, arguments.threads)) as usual,
    ):
        subject, drafting = (HttpSubject(each.url, model, corpus) for each in (plain, usual))
        start = time.perf_counter()
        form = {"max_tokens": 999, "guided_json": FORM, "temperature": 0}
        length = subject.time({"prompt": TICKET} | form).new_tokens
        note = f"The server's first constrained request took {time.perf_counter() - start:.2f} s."
        for name, (prompt, fields) in OPEN_ENDED.items():
            run = partial(seconds_a_token, subject, prompt)
            compare(f"{name}, for each token", partial(run, {}), partial(run, fields))
        for name, each in (("no speculation", subject), ("with speculation", drafting)):
            compare(
                f"{len(FLAGS)} flags with fixed keys, all {length} tokens, {name}",
                partial(seconds, subject, max_tokens=length),
                partial(seconds, each, **form),
            )
    common.publish("constraints", arguments, *rows, note=note)


if __name__ == "__main__":
    main()
