"""The float dtypes beside transformers at the same precision, both in this process."""

import time
from collections.abc import Sequence
from functools import partial

import common
import torch
from common import Corpus
from transformers import AutoModelForCausalLM, PreTrainedModel

from headstart.measure import workloads
from headstart.measure.local import LocalEngine
from headstart.measure.workloads import Timing
from headstart.settings import Settings

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PROMPT_TOKENS, CONTEXT, NEW_TOKENS = 500, 64, 32


@torch.inference_mode()
def generate(model: PreTrainedModel, prompts: Sequence[Sequence[int]], count: int) -> list[Timing]:
    start, arrivals, tokens, cache = time.perf_counter(), [], torch.tensor(prompts), None
    for _ in range(count):
        output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = output.logits.argmax(-1), output.past_key_values
        arrivals.append(time.perf_counter() - start)
    return [Timing(arrivals, count, 0)]


def main() -> None:
    arguments = common.parser(__doc__).parse_args()
    corpus = Corpus(arguments.model, arguments.text)
    torch.set_num_threads(arguments.threads)
    figures = (
        partial(workloads.first_token_seconds, prompt=corpus.prompt(PROMPT_TOKENS)),
        partial(workloads.decode_rate, prompt=corpus.prompt(CONTEXT), new_tokens=NEW_TOKENS),
    )

    headings = f"First token of {PROMPT_TOKENS}, s", "Decode, tokens/s"
    rows = [["", *(cell for heading in headings for cell in (heading, "transformers"))]]
    for name, dtype in DTYPES.items():
        settings = Settings(dtype=name, threads=arguments.threads, speculation=False)
        reference = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
        subjects = {
            "ours": LocalEngine(arguments.model, settings),
            "theirs": partial(generate, reference),
        }
        rows.append([name])
        for figure, form in zip(figures, (".2f", ".1f"), strict=True):
            runs = {label: partial(figure, subject) for label, subject in subjects.items()}
            rows[-1] += [format(x, form) for x in common.in_turns(runs, arguments.rounds).values()]
    common.publish("precision", arguments, *rows)


if __name__ == "__main__":
    main()
