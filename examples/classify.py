"""Classify by score: compare how likely the model finds each label."""

import numpy as np

import headstart

LABELS = ["positive", "negative"]
SHOTS = """\
Review: A joy from start to finish.
Sentiment: positive

Review: Dull, slow and far too long.
Sentiment: negative

"""

with headstart.LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for review in ("I loved every minute of it.", "A terrible waste of money."):
        prompt = f"{SHOTS}Review: {review}\nSentiment:"
        logprobs = llm.score(prompt, [f" {label}" for label in LABELS])
        shares = np.exp(logprobs - np.logaddexp.reduce(logprobs))
        print(f"{LABELS[shares.argmax()]} ({shares.max():.0%}): {review}")
