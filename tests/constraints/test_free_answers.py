"""A constraint never makes an answer worse: a valid free answer comes out token for token."""

import itertools
import json
import random
import re

import jsonschema
import pytest
import schemas
from checkpoints import EOS, save_llama_2_tokenizer
from serving import MESSAGES, chat, complete, refusal
from stepping import reciting, record_steps

from headstart import LLM, RequestError
from headstart.constraints import constraint, matching

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {}},
}
JASON = {"name": "Jäson", "age": 25, "city": {"at": [59.9, None], "in": {}, "of": []}}
TAGS = {
    "type": "object",
    "properties": {"tags": {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True}},
    "required": ["tags"],
}
LAYOUTS = [
    {},
    {"separators": (",", ":"), "ensure_ascii": False},
    {"separators": (" , ", " : ")},
    {"indent": 2},
    {"indent": 8},
    {"indent": "\t"},
]


@pytest.fixture(scope="module")
def walker(tiny):
    return schemas.Walker(tiny)


def wanting(llm, text):
    tokens = [*llm.tokenize(text, add_special_tokens=False), EOS]
    return {"logits_processors": [reciting(tokens)], "temperature": 0}


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("schema", [PERSON, {"type": "object"}])
def test_the_models_own_tokens_come_out(llm, schema, layout):
    options = wanting(llm, " " + json.dumps(dict(reversed(JASON.items())), **layout))
    free, bound = llm.generate("a", **options), llm.generate("a", json_schema=schema, **options)
    assert ([*bound.token_ids, EOS], bound.text) == (free.token_ids, free.text.lstrip())


@pytest.mark.parametrize("required", [[], ["b"], ["d", "a"], ["a", "b", "c", "d"]], ids=str)
@pytest.mark.parametrize(
    "more",
    [
        {"additionalProperties": False},
        {"additionalProperties": {"type": "integer"}},
        {"additionalProperties": False, "minProperties": 2, "maxProperties": 4},
        {"additionalProperties": True, "minProperties": 1},
        {"additionalProperties": True, "maxProperties": 4},
        {"additionalProperties": {"type": "integer"}, "minProperties": 1, "maxProperties": 4},
        {"additionalProperties": False, "patternProperties": {"^[ax]": {"minimum": 1}}},
    ],
    ids=str,
)
def test_required_keys_keep_their_order_and_the_others_go_anywhere(walker, required, more):
    schema = {"properties": {name: {} for name in "abcd"}, "required": required} | more
    validator, allows = jsonschema.Draft202012Validator(schema), walker.judge(schema)
    for size in range(6):
        for keys in itertools.permutations("abcdx", size):
            value = dict.fromkeys(keys, 1)
            in_order = [key for key in keys if key in required] == sorted(required)
            assert allows(json.dumps(value)) == (validator.is_valid(value) and in_order), keys
    assert not allows('{"a": 1, "b": 1, "c": 1, "c": 1, "d": 1}')


@pytest.mark.parametrize("ensure_ascii", [False, True])
@pytest.mark.parametrize(
    "schema",
    [
        {"enum": ["café", "cafeteria", "😀", {"größe": "é\n"}]},
        {"enum": ["café", "thé", "😀"], "minLength": 3, "pattern": "^c"},
        {"enum": ["café", "thé"], "pattern": "^(?!t)"},
        {"properties": {"größe": {"const": 1}}, "required": ["größe"], "additionalProperties": {}},
        {"properties": {"😀": {"const": 2}}, "additionalProperties": {"const": 1}},
        {"propertyNames": {"enum": ["größe", "😀"]}},
    ],
    ids=str,
)
def test_a_fixed_string_or_a_key_may_be_spelt_with_escapes(walker, schema, ensure_ascii):
    validator, allows = jsonschema.Draft202012Validator(schema), walker.judge(schema)
    objects = {"größe": 1}, {"größe": "é\n"}, {"😀": 1}, {"😀": 2}, {"größe": 1, 'é"😀\\': 1}
    for value in ("café", "thé", "cafe", "😀", *objects):
        text = json.dumps(value, ensure_ascii=ensure_ascii)
        assert allows(text) == validator.is_valid(value), text


def test_a_listed_key_cannot_pass_for_another_by_its_spelling(walker):
    allows = walker.judge({"properties": {"aéé": {"const": 1}}, "additionalProperties": True})
    for key in (r"a\u00e9\u00e9", r"a\u00E9\u00e9", r"a\u00e9é", r"\u0061éé"):
        assert not allows(f'{{"{key}": 2}}')


def test_random_values_are_allowed_only_if_valid_and_in_any_layout(walker):
    """Each answer under one schema is also put to the next, which mostly has to refuse it."""
    rng, values, refused = random.Random(0), [], 0
    for seed in range(1000, 1060):
        if (made := schemas.Generator(seed)).unenforceable:
            continue
        validator, allows = jsonschema.Draft202012Validator(made.schema), walker.judge(made.schema)
        for value in values[-9:]:
            refused += not validator.is_valid(value)
            assert validator.is_valid(value) or not allows(json.dumps(value, ensure_ascii=False))
        for text in walker.answers(made.schema, 3):
            validator.validate(value := json.loads(text))
            values.append(value)
            if not re.search(r"\d[eE.]", text):  # Python would write such a number otherwise
                layout = rng.choice(LAYOUTS) | {"ensure_ascii": False}
                assert allows(json.dumps(value, **layout)), (made.schema, value)
    assert min(len(values), refused) > 100


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "nullable": True}, [None, "null"], [1]),
        ({"allOf": [{"enum": ["a"]}], "nullable": True}, [None, "a"], ["b"]),
        ({"minimum": 0, "exclusiveMinimum": True, "type": "integer"}, [1], [0]),
        ({"items": [{"const": 1}], "additionalItems": False}, [[], [1]], [[2], [1, 1]]),
        ({"prefixItems": [{"const": 1}], "minItems": 3, "maxItems": 4}, [[1, 2, 3]], [[1, 2]]),
        ({"items": {"const": 1}, "maxItems": 2}, [[], [1, 1]], [[1, 1, 1]]),
        ({"maxItems": 2**31, "maxLength": 2**31, "maxProperties": 2**31}, [[1], "a", {"a": 1}], []),
        ({"anyOf": [{"not": {}}, {"type": "null"}]}, [None], [1]),
        ({"properties": {"a": False, "b": {}}}, [{"b": 1}], [{"a": 1}]),
        ({"propertyNames": {"type": "string"}}, [{"a": 1}], []),
        ({"propertyNames": {"enum": ["a", "b"]}}, [{"b": 1, "a": 1}], [{"c": 1}]),
        ({"propertyNames": {"maxLength": 1}}, [{"b": 1}], [{"bb": 1}]),
        ({"propertyNames": False, "type": "object"}, [{}], [{"a": 1}]),
        ({"required": ["a"], "maxProperties": 2}, [{"b": 1, "a": 1}], [{"a": 1, "b": 1, "c": 1}]),
        (
            {"properties": {"b": {}}, "required": ["a"], "minProperties": 2, "maxProperties": 2},
            [{"a": 1, "b": 1}, {"c": 1, "a": 1}],
            [{"a": 1}, {"b": 1, "c": 1}, {"a": 1, "b": 1, "c": 1}],
        ),
        ({"enum": [1, True, [1], {"a": None}]}, [1, True, [1], {"a": None}], [False, [], {}]),
        ({"$ref": "#x", "$defs": {"a": {"$anchor": "x", "const": 1}}}, [1], [2]),
        ({"$id": "urn:a", "$ref": "#/$defs/a~1b%20", "$defs": {"a/b ": {"const": 1}}}, [1], [2]),
        ({"$id": "a/b.json", "items": {"$ref": "#"}, "maxItems": 1}, [[[[]]]], [[[[1, 2]]]]),
        ({"format": "date"}, ["2000-02-29", "2024-02-29"], ["2023-02-29", "1900-02-29"]),
        ({"format": "time"}, ["14:30:00.123456789Z"], ["14:30:00.0000000000Z", "14:30:00"]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_keywords_and_dialects(walker, schema, valid, invalid):
    allows = walker.judge(schema)
    assert [value for value in valid + invalid if allows(json.dumps(value))] == valid


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",  # Decimal, in pydantic 2.12 and 2.13
        r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,1}|(?=[\d.]{1,4}0*$)\d{0,1}\.\d{0,2}0*$)",
        r"^(?!\.)(?!.*\.\.)[1.]*-$",
        r"(?=.*0)1(?!\.|$)",
        r"^(1(?=0))?[01]+$|-$",
    ],
)
def test_a_look_ahead_means_what_it_does_to_re(walker, pattern):
    allows = walker.judge({"type": "string", "pattern": pattern})
    for size in range(5):
        for text in map("".join, itertools.product("01.-", repeat=size)):
            assert allows(json.dumps(text)) == bool(re.search(pattern, text)), text


@pytest.mark.parametrize("constraint", [{"choices": ["type", "value"]}, {"regex": "type|value"}])
@pytest.mark.parametrize(("prompt", "wanted"), [("Topic:", " value"), ("Topic:\n", "value")])
def test_a_label_is_spelt_as_the_prompt_calls_for(llm, constraint, prompt, wanted):
    answer = llm.generate(prompt, **constraint, **wanting(llm, wanted))
    assert (answer.text, llm.detokenize(answer.token_ids)) == ("value", wanted)


def test_a_sentencepiece_reply_may_open_with_its_usual_token(editable):
    save_llama_2_tokenizer(editable)
    with LLM(editable) as llm:
        options = wanting(llm, "word7")
        free, bound = (llm.chat(MESSAGES, choices=c, **options) for c in (None, ["a", "word7"]))
        assert (bound.text, bound.token_ids) == ("word7", free.token_ids[: len(bound.token_ids)])


def test_a_reply_that_opens_a_line_cannot_stall_with_whitespace(editable):
    (editable / "chat_template.jinja").write_text("{{ messages[0].content + '\\n' }}")
    with LLM(editable) as llm:
        answer = llm.chat(MESSAGES, json_schema=PERSON, max_tokens=1, **wanting(llm, "\n{}"))
        assert answer.text == "{"


def test_a_space_that_the_constraint_allows_is_kept(llm):
    assert llm.generate("a", regex="[a-z ]{6}", **wanting(llm, " value")).text == " value"


@pytest.mark.parametrize(
    "constraint",
    [{"regex": r"\d+"}, {"choices": ["25", "250"]}, {"json_schema": {"type": "integer"}}],
)
def test_a_line_break_ends_a_whole_value(llm, constraint):
    answer = llm.generate("Age:", **constraint, **wanting(llm, " 25\n0000"))
    assert (answer.text, answer.finish_reason) == ("25", "stop")


def test_the_layout_is_drafted_once_the_model_has_shown_it(tiny, monkeypatch):
    flags = {f"the object is value {name}": index % 3 == 0 for index, name in enumerate("abcdefgh")}
    schema = {"properties": {name: {"type": "boolean"} for name in flags}, "required": [*flags]}
    steps, text, answers, counts = record_steps(monkeypatch), json.dumps(flags, indent=2), [], []
    for speculation in (False, True):
        steps.clear()
        with LLM(tiny, speculation=speculation) as llm:
            answers.append(llm.generate("a", json_schema=schema, logprobs=1, **wanting(llm, text)))
        counts.append(len(steps))
    assert (answers[0], answers[0].text) == (answers[1], text)
    assert counts[1] < 0.7 * counts[0] < 0.7 * len(answers[0].token_ids)


def test_a_thousand_optional_keys_stream_to_an_answer(server, llm):
    schema = {"type": "object", "properties": {f"k{i}": {"const": i} for i in range(1000)}}
    bias = {llm.tokenize(c, add_special_tokens=False)[0]: n for c, n in {'"': 20, "}": 9}.items()}
    chunks = complete(
        server,
        stream=True,
        seed=0,
        max_tokens=300,
        logit_bias=bias,
        extra_body={"guided_json": schema},
    )
    value = json.loads("".join(chunk.choices[0].text for chunk in chunks))
    assert value
    assert all(key == f"k{number}" for key, number in value.items())


@pytest.mark.parametrize("max_gil_seconds", [1, -1])
def test_an_answer_goes_on_when_its_masks_exceed_the_limits(tiny, monkeypatch, max_gil_seconds):
    options = {"regex": r"=(\w+ ?){1,200}", "temperature": 0, "max_tokens": 60, "min_tokens": 60}
    with LLM(tiny) as llm:
        expected = llm.generate("a", **options)
    monkeypatch.setattr(constraint, "_MAX_GIL_SECONDS", max_gil_seconds)
    fuels, make = [], matching._matcher
    monkeypatch.setattr(matching, "_FUEL", 3000)
    monkeypatch.setattr(matching, "_matcher", lambda *a: fuels.append(a[2]) or make(*a))
    with LLM(tiny) as llm:
        assert llm.generate("a", **options) == expected
    assert fuels[-1] > 3000


def test_a_grammar_beyond_every_limit_gets_an_error_in_our_words(tiny, monkeypatch):
    monkeypatch.setattr(matching, "_FUEL", 3000)
    monkeypatch.setattr(matching, "_HIGHER_FUEL", 3000)
    with (
        LLM(tiny) as llm,
        pytest.raises(RequestError, match=r"further: it is too complex.*inside another\.$"),
    ):
        llm.generate("a", regex=r"=(\w+ ?){1,200}", min_tokens=200, seed=0)


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [tool("tag", TAGS), tool("person", PERSON, strict=True)]},
        {"tools": [tool("tag", TAGS)], "response_format": {"type": "json_object"}},
        {
            "tools": [tool("tag", {"not": {}}), tool("s", {"type": "string"})],
            "tool_choice": "required",
        },
        {"response_format": {"type": "json_schema", "json_schema": {"name": "no_schema"}}},
    ],
)
def test_a_loose_part_does_not_fail_the_request(server, fields):
    assert chat(server, max_tokens=2, **fields).usage.completion_tokens


def test_a_tool_that_is_not_allowed_cannot_be_called(llm):
    tools = [tool("tag", TAGS), tool("person", PERSON)]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    options = wanting(llm, '<tool_call>\n{"name": "tag", "arguments": {"tags": []}}\n</tool_call>')
    for choice, name in (("auto", "tag"), (allowed, "person")):
        reply = llm.chat(MESSAGES, tools=tools, tool_choice=choice, max_tokens=200, **options)
        assert reply.tool_calls[0].name == name


def test_only_a_strict_schema_promises_every_keyword(server, llm):
    bias = {llm.tokenize("]", add_special_tokens=False)[0]: 5}
    options = {"seed": 0, "logit_bias": bias, "max_tokens": 400}
    form = {"type": "json_schema", "json_schema": {"name": "tags", "schema": TAGS}}
    calling = {"tool_choice": "required", "parallel_tool_calls": False}
    answer = chat(server, response_format=form, **options).choices[0].message.content
    reply = chat(server, tools=[tool("tag", TAGS)], **calling, **options).choices[0].message
    for text in (answer, reply.tool_calls[0].function.arguments):
        assert set(json.loads(text)["tags"]) <= {1, 2}
    for title in ("The JSON Schema", "tag's parameters"):
        assert re.search(f"{title} is not strict.*uniqueItems at #/properties/tags", server.log())

    form["json_schema"]["strict"] = True
    for fields in ({"response_format": form}, {"tools": [tool("tag", TAGS, strict=True)]}):
        error = refusal(server, "/v1/chat/completions", messages=MESSAGES, **fields)
        assert "uniqueItems at #/properties/tags" in error["message"]
