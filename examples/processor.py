"""A logits processor that never lets three tokens in a row occur twice.

To offer it in the server, run `headstart serve MODEL --plugin processor:no_repeats` in this folder,
and send "logits_processors": ["no_repeats"].
"""

import numpy as np

import headstart


def no_repeats(token_ids: list[int], logits: np.ndarray) -> np.ndarray:
    for start in range(len(token_ids) - 2):
        if token_ids[start : start + 2] == token_ids[-2:]:
            logits[token_ids[start + 2]] = -np.inf
    return logits


if __name__ == "__main__":
    prompt = "Row your boat, row your boat, row your boat, row your"
    with headstart.LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
        for label, processors in (("Without", []), ("With", [no_repeats])):
            answer = llm.generate(
                prompt, max_tokens=16, temperature=0, logits_processors=processors
            )
            print(f"{label}: {answer.text!r}")
