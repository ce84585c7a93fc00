"""peer_worker.py JOB WEIGHTS THREADS: runs in the peers' environment, on JSON lines of input."""

import json
import sys

import numpy as np


def openvino_settings(threads: int) -> dict[str, object]:
    return {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "KV_CACHE_PRECISION": "f16",  # its default, 8 bits, decodes slower
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "64",  # with VNNI, reads prompts 10% faster than 32
    }


def time_openvino(weights: str, threads: int) -> None:
    import openvino
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(weights, "CPU", **openvino_settings(threads))
    for line in sys.stdin:
        prompts, new_tokens = json.loads(line)
        config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        if len(prompts) == 1:
            given = openvino.Tensor(np.array(prompts, np.int64))
        else:  # it batches only text
            given, config.apply_chat_template = pipeline.get_tokenizer().decode(prompts), False
        figures = pipeline.generate(given, config).perf_metrics
        arrivals = [figures.get_ttft().mean / 1000, figures.get_generate_duration().mean / 1000]
        generated = figures.get_num_generated_tokens() // len(prompts)
        print(json.dumps([arrivals, generated, 0]), flush=True)


def score_openvino(weights: str, threads: int) -> None:
    import torch
    from optimum.intel import OVModelForCausalLM

    tokens, path = json.load(sys.stdin)
    model = OVModelForCausalLM.from_pretrained(weights, ov_config=openvino_settings(threads))
    prompt = torch.tensor([tokens])
    np.save(path, model(prompt, attention_mask=torch.ones_like(prompt)).logits[0].numpy())


def score_llama_cpp(weights: str, threads: int) -> None:
    from llama_cpp import Llama

    tokens, path = json.load(sys.stdin)
    model = Llama(
        weights, n_ctx=len(tokens), n_threads_batch=threads, logits_all=True, verbose=False
    )
    model.eval(tokens)
    np.save(path, model.scores[: len(tokens)])


JOBS = {
    "time-openvino": time_openvino,
    "score-openvino": score_openvino,
    "score-llama.cpp": score_llama_cpp,
}

if __name__ == "__main__":
    JOBS[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
