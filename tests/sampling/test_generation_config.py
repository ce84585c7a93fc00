"""How a checkpoint's generation config meets a request's options.

test_altered_checkpoints.py compares the keys themselves with transformers.
"""

import pytest
import transformers
from checkpoints import EOS, edit_json
from serving import chat, complete, running_server

from headstart import LLM, ModelError
from headstart.checkpoint.base import Source
from headstart.checkpoint.layouts import open_checkpoint
from headstart.loader.compiling import compile_artifact
from headstart.sampling import defaults
from headstart.settings import Settings

PROMPT = [5, 6, 7]
# Keys of transformers that cannot change the tokens of one answer: speed, the form of the output,
# padding, and the details of the beam search, which is itself refused.
HARMLESS = """
    use_cache cache_implementation cache_config max_cache_len prefill_chunk_size low_memory
    compile_config disable_compile continuous_batching_config renormalize_logits
    remove_invalid_values use_mtp speculation_type is_assistant num_assistant_tokens
    num_assistant_tokens_schedule assistant_confidence_threshold assistant_early_exit
    assistant_lookbehind assistant_ensemble_weight target_lookbehind prompt_lookup_num_tokens
    max_matching_ngram_size num_return_sequences output_attentions output_hidden_states
    output_scores output_logits return_dict_in_generate pad_token_id bos_token_id
    decoder_start_token_id early_stopping length_penalty num_beam_groups diversity_penalty
    transformers_version _from_model_config
"""


def configured(folder, **keys):
    edit_json(folder / "generation_config.json", **keys)
    return folder


def test_every_key_of_transformers_is_honoured_refused_or_harmless():
    honoured = {*defaults._OPTIONS, *defaults._Rules.model_fields}
    refused = {
        *defaults._UNSUPPORTED,
        *defaults._UNSUPPORTED_IF_SAMPLING,
        *defaults._UNSUPPORTED_IF_GREEDY,
    }
    known = honoured | refused | set(HARMLESS.split())
    assert transformers.GenerationConfig().to_dict().keys() - known == set()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_beams": 4, "max_time": 2.0}, "sets num_beams and max_time.* remove"),
        ({"forced_eos_token_id": 0}, "sets forced_eos_token_id"),
        ({"typical_p": 0.9, "do_sample": True}, "sets typical_p"),
        ({"penalty_alpha": 0.6}, "sets penalty_alpha"),
        ({"stop_strings": [""]}, "invalid stop_strings"),
        ({"bad_words_ids": [5]}, "invalid bad_words_ids"),
        ({"max_new_tokens": -1}, "invalid max_new_tokens"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(editable, keys, message):
    with pytest.raises(ModelError, match=rf"generation_config\.json .*{message}"):
        LLM(configured(editable, **keys))


def test_an_artifact_with_such_a_key_still_opens(editable, tmp_path, caplog):
    checkpoint = open_checkpoint(configured(editable, num_beams=4), Source(""))
    compile_artifact(tmp_path / "old.headstart", checkpoint, Settings())
    LLM(tmp_path / "old.headstart").close()
    assert "sets num_beams" in caplog.text


def test_the_defaults_that_transformers_4_wrote_into_config_json(llm, editable):
    (editable / "generation_config.json").unlink()
    edit_json(
        editable / "config.json", **transformers.GenerationConfig._get_default_generation_params()
    )
    with LLM(editable, context=50) as old:
        answer = old.generate(PROMPT, ignore_eos=True)
    assert answer.text == llm.generate(PROMPT, ignore_eos=True, temperature=0, max_tokens=47).text


def test_a_request_overrides_the_lengths(editable):
    configured(editable, max_new_tokens=6, min_new_tokens=4, sequence_bias=[[[EOS], 99.0]])
    with LLM(editable) as llm:

        def length(**options):
            return len(llm.generate(PROMPT, **options).token_ids)

        assert [length(), length(min_tokens=0), length(max_tokens=2)] == [5, 1, 2]
        assert [length(ignore_eos=True), length(ignore_eos=True, max_tokens=9)] == [6, 9]
        assert length(min_tokens=8) == 8


def test_a_max_length_that_the_prompt_has_passed_is_no_limit(editable):
    with LLM(configured(editable, max_length=10), context=30) as llm:
        answers = llm.generate([[5] * 4, [5] * 10], ignore_eos=True)
    assert [len(answer.token_ids) for answer in answers] == [6, 20]


def test_a_constraint_overrides_a_ban(editable):
    with LLM(configured(editable, no_repeat_ngram_size=1, repetition_penalty=1.5)) as llm:
        assert llm.generate(PROMPT, regex="~{9}").text == "~" * 9


def test_stop_strings_and_lengths_through_the_server(llm, editable):
    (a,), (b,) = (llm.tokenize(text, add_special_tokens=False) for text in "~^")
    bias = [[[a], 50.0], [[a, a, b], 99.0]]
    configured(editable, sequence_bias=bias, stop_strings="^", max_new_tokens=7)
    with running_server(editable) as server:
        assert complete(server, max_tokens=6).choices[0].text == "~~"
        assert complete(server, max_tokens=6, stop="z").choices[0].text == "~~^~~^"
        free = chat(server, extra_body={"ignore_eos": True}).choices[0]
        assert (free.message.content, free.finish_reason) == ("~~^~~^~", "length")


def test_a_seed_of_minus_one_is_random(llm, server):
    options = {"temperature": 1, "max_tokens": 20}
    assert len({llm.generate(PROMPT, seed=-1, ignore_eos=True, **options).text for _ in "abc"}) == 3
    assert len({llm.generate(PROMPT, seed=-2, **options).text for _ in "abc"}) == 1
    options["extra_body"] = {"ignore_eos": True}
    replies = [complete(server, seed=-1, n=2, **options) for _ in "ab"]
    assert len({choice.text for reply in replies for choice in reply.choices}) == 4
