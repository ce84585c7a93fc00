"""A text far beyond a tiny model's context, with one sentence that answers a question."""

from checkpoints import PROSE

FACT = "The lighthouse keeper of Skarvik was Ingrid Halvorsen."
QUESTION = "Who was the lighthouse keeper of Skarvik?"
_MIDDLE, _END = PROSE.index(". ", 6000) + 2, PROSE.index(". ", 9000) + 1
# The emoji make code points differ from UTF-16's units and from bytes.
TEXT = f"Notes 🙂🙂🙂 on objects. {PROSE[:_MIDDLE]}{FACT} {PROSE[_MIDDLE:_END]}"
PROMPT = f"{TEXT}\n\n{QUESTION}"
BUDGET = 150


def asking(content=PROMPT):
    return [{"role": "user", "content": content}]
