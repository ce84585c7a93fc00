"""The schemas that pydantic and Zod generate, with those libraries as the judges of the answers."""

import datetime as dt
import enum
import json
import shutil
import subprocess
from collections import Counter, OrderedDict
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic
import pytest
import schemas
from pydantic import BaseModel, Field
from serving import chat

from headstart import RequestError

ZOD = Path(__file__).parent / "zod"
AN_ID = "123e4567-e89b-42d3-a456-426614174000"


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 2


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Tree(BaseModel):
    child: "Tree | None" = None
    leaf: bool


class Point(NamedTuple):
    x: int
    y: bool = True


# Each type with a value that a model might well write.
PYDANTIC = {
    "str": (Annotated[str, Field(min_length=1, max_length=5)], 'é"\n'),
    "pattern": (Annotated[str, Field(pattern=r"^[a-z]{2}-\d\d$")], "ab-12"),
    "int": (Annotated[int, Field(gt=0, le=90, multiple_of=5)], 25),
    "float": (Annotated[float, Field(ge=-1, lt=1)], -0.25),
    "bytes": (bytes, "abc"),
    "date": (dt.date, "2024-02-29"),
    "datetime": (dt.datetime, "2024-05-01T14:30:00+02:00"),
    "aware": (pydantic.AwareDatetime, "2024-05-01T14:30:00.250Z"),
    "time": (dt.time, "14:30:00Z"),
    "timedelta": (dt.timedelta, "P1DT2H30M"),
    "uuid": (UUID, AN_ID),
    "uuid4": (pydantic.UUID4, AN_ID),
    "ipv4": (IPv4Address, "192.0.2.1"),
    "ipv6": (IPv6Address, "2001:db8::1"),
    "path": (Path, "a/b.txt"),
    "secret": (pydantic.SecretStr, "a"),
    "base64": (pydantic.Base64Bytes, "YQ=="),
    "enum": (Size, 2),
    "literal": (Literal["a", 1, None], None),
    "union": (int | str | list[bool] | None, [True]),
    "tuple": (tuple[int, bool], [1, False]),
    "named tuple": (Point, [1]),
    "list": (
        Annotated[list[Cat], Field(min_length=1, max_length=2)],
        [{"lives": 1, "kind": "cat"}],
    ),
    "dict": (dict[str, float], {"b": 1.5, "a": 2}),
    "dict by enum": (dict[Literal["a", "b"], bool], {"b": True, "a": False}),
    "dict by uuid": (dict[UUID, bool], {AN_ID: True}),
    "discriminated": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog"}),
    "recursive": (Tree, {"leaf": False, "child": {"child": None, "leaf": True}}),
    "any": (Any, {"a": [1]}),
}
# A JSON Schema says less or more than these types do, so only the class itself is exact.
AS_A_CLASS = {
    "set": (set[Size], [2, 1]),
    "frozenset": (frozenset[str], ["a"]),
    "decimal": (Decimal, "12.50"),
    "money": (Annotated[Decimal, Field(max_digits=4, decimal_places=2, gt=0)], 12.5),
    "dict by int": (dict[int, bool], {"-12": True}),
    "dict by bounded int": (dict[Annotated[int, Field(gt=0, le=12)], bool], {"12": True}),
    "dict by float": (dict[float, bool], {"1.5": True}),
    "dict by decimal": (dict[Annotated[Decimal, Field(max_digits=2)], bool], {"1.5": True}),
    "dict by bool": (dict[bool | None, bool], {"true": True}),
    "dict by int enum": (dict[Size, Size], {"2": 1}),
    "dict by pattern": (dict[Annotated[str, Field(pattern="^a$")], bool], {"a": True}),
    "dict by time": (dict[dt.time, bool], {"14:30:00": True}),
    "dict by any": (dict[Any, bool], {"a": True}),
    "ordered dict": (OrderedDict[int, bool], {"1": True}),
    "counter": (Counter[int], {"1": 2}),
    "local time": (dt.time, "14:30:00"),
    "naive": (pydantic.NaiveDatetime, "2024-05-01T14:30:00"),
}

ZOD_VALUES = {
    "string": "é",
    "regex": "ab-12",
    "affixes": "a.b/z",
    "email": "ada.l@example.org",
    "url": "https://example.org/a?b=1",
    "uuid": AN_ID,
    "cuid2": "tz4a98xxat96iws9zmbrgj3a",
    "ulid": "01ARZ3NDEKTSV4RRFFQ69G5FAV",
    "nanoid": "V1StGXR8_Z5jdHi6B-myT",
    "base64": "YWI=",
    "date": "2024-02-29",
    "time": "14:30:00",
    "datetime": "2024-05-01T14:30:00.250Z",
    "offset": "2024-05-01T14:30:00+02:00",
    "duration": "P1DT2H",
    "number": 0.5,
    "int": -3,
    "positive": 15,
    "enum": "b",
    "nullable": None,
    "nullableEnum": None,
    "nullableObject": None,
    "defaults": {"b": None, "a": False},
    "partial": {"c": {"y": True, "x": True}, "a": True},
    "catchall": {"z": True, "x": False},
    "reused": {"from": {"x": True}, "to": {"y": False, "x": True}},
    "array": [{"x": True}],
    "tuple": [True, "a"],
    "union": 1.5,
    "discriminated": {"on": True, "kind": "b"},
    "intersection": {"x": True, "z": True, "y": False},
    "record": {"b": 1, "a": 2.5},
    "enumRecord": {"a": True, "b": False},
    "patternRecord": {"cab": True},
    "tree": {"leaf": False, "children": [{"leaf": True, "children": []}]},
    "any": [None],
    "partialRecord": {"b": True},
    "uuidRecord": {AN_ID: True},
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "cidr": "192.0.2.0/24",
    "hostname": "example.org",
    "phone": "+4712345678",
    "lowercase": "abc",
    "template": "a-true",
    "json": {"a": [1, "b"]},
}
# These schemas allow values that their types do not, so only the usual value has to pass.
LOOSER_THAN_THE_TYPE = {
    *(f"zod4-openapi {name}" for name in ("tuple", "enumRecord", "patternRecord")),
    *(f"zod3-openapi {name}" for name in ("partial", "patternRecord")),
    # Zod 3 has its own idea of an address, refuses offsets, and counts in doubles and UTF-16.
    *(
        f"{dialect} {name}"
        for dialect in ("zod3", "zod3-openapi")
        for name in ("email", "datetime", "positive", "string", "nullable")
    ),
}
# The format `time` needs an offset, and Zod 3 refuses one. No value satisfies both.
CONTRADICTORY = {"zod3 time", "zod3-openapi time"}


@pytest.fixture(scope="module")
def walker(tiny):
    return schemas.Walker(tiny)


@pytest.mark.parametrize("name", PYDANTIC | AS_A_CLASS)
def test_pydantic(walker, name):
    kind, value = (PYDANTIC | AS_A_CLASS)[name]
    model = pydantic.create_model("Model", value=(kind, ...))
    for schema in [model] if name in AS_A_CLASS else [model, model.model_json_schema()]:
        usual = json.dumps({"value": value}, indent=2)
        assert walker.judge(schema)(usual)
        answers = list(walker.answers(schema, 6))
        assert len(answers) > 3
        for answer in (usual, *answers):
            model.model_validate_json(answer)


@pytest.mark.parametrize(
    "limits",
    [
        {"max_digits": 4, "decimal_places": 2},
        {"max_digits": 2, "decimal_places": 2},
        {"max_digits": 3},
        {"max_digits": 40, "ge": 0},
        {"decimal_places": 1},
        {"gt": 0},
        {"ge": Decimal("-0.5"), "lt": 100, "multiple_of": Decimal("0.25")},
    ],
    ids=str,
)
def test_a_decimal_keeps_to_its_limits_as_a_number_or_a_string(walker, limits):
    model = pydantic.create_model("Model", value=(Decimal, Field(**limits)))
    allows = walker.judge(model)
    numbers = [
        "-5",
        "-0.5",
        "0",
        "0.00",
        "0.001",
        "0.0001",
        "0.12",
        "0.250",
        "1",
        "3.14159",
        "12.5",
        "99.99",
        "100",
        "999",
        "1000.0",
    ]
    for value in (*numbers, *map(json.dumps, numbers)):
        try:
            is_valid = bool(model.model_validate_json(text := f'{{"value": {value}}}'))
        except pydantic.ValidationError:
            is_valid = False
        assert allows(text) == is_valid, text


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Annotated[set[str], Field(min_length=3)], "A set has a min_length"),
        (Annotated[frozenset[int], Field(min_length=2)], "A set has a min_length"),
        (dict[tuple[int, int], str], "A dict has keys"),
        (dict[Literal[1], str], "A dict has keys"),
    ],
    ids=str,
)
def test_a_type_that_no_grammar_can_keep_valid_is_refused(llm, kind, message):
    with pytest.raises(RequestError, match=message):
        llm.parse("a", pydantic.create_model("Model", value=(kind, ...)))


def test_a_model_with_a_set_goes_through_response_format(server, llm):
    model = pydantic.create_model("Model", sizes=(set[Size], ...), at=(dt.time, ...))
    form = {
        "type": "json_schema",
        "json_schema": {"name": "m", "schema": model.model_json_schema()},
    }
    bias = {llm.tokenize("]", add_special_tokens=False)[0]: 5}
    reply = chat(server, response_format=form, seed=0, logit_bias=bias, max_tokens=400)
    model.model_validate_json(reply.choices[0].message.content)


def zod(*arguments, given=None):
    command = ["node", ZOD / "types.js", *arguments]
    return json.loads(subprocess.check_output(command, input=json.dumps(given), text=True))


@pytest.mark.skipif(
    not (shutil.which("node") and (ZOD / "node_modules").exists()),
    reason="Zod needs Node and npm; `make zod` then installs it",
)
def test_zod(walker):
    named = {name: schema for name, schema in zod().items() if name not in CONTRADICTORY}
    pairs, answers = [], {}
    for name, schema in named.items():
        usual = json.dumps(ZOD_VALUES[name.split()[1]], indent=2)
        text = json.dumps(schema | {"$schema": None}, sort_keys=True)
        if text not in answers:  # the dialects often agree
            assert walker.judge(schema)(usual), name
            answers[text] = list(walker.answers(schema, 4))
        pairs += [(name, usual)]
        pairs += [(name, each) for each in answers[text] if name not in LOOSER_THAN_THE_TYPE]
    assert zod("check", given=pairs) == []
    assert len(pairs) > 700
