"""Schemas with many parts: their grammars must grow no faster than they do."""

import json

import pytest
import schemas

from headstart import RequestError
from headstart.constraints.json_schema.patterns import literal_prefix
from headstart.constraints.json_schema.rules import rules_for
from headstart.constraints.spec import Schema


@pytest.fixture(scope="module")
def walker(tiny):
    return schemas.Walker(tiny)


def rules(schema):
    return rules_for(Schema(json.dumps(schema)), "output", "json_schema")


def with_patterns(count):
    by_pattern = {f"^a{index}x": {"const": index} for index in range(count)}
    return {"type": "object", "patternProperties": by_pattern, "additionalProperties": False}


def test_patterns_that_begin_differently_do_not_rule_each_other_out(walker):
    short, long = (len(rules(with_patterns(count))) for count in (100, 200))
    assert long < 2.2 * short
    allows = walker.judge(with_patterns(200))
    assert allows('{"a17xy":17,"a1x":1}')
    assert not allows('{"a17x":1}')


def test_a_key_that_matches_two_patterns_never_satisfies_only_one(walker):
    by_pattern = {"^ab": {"minimum": 5}, "^abc?d": {"maximum": 7}, "z$": {"const": 6}}
    allows = walker.judge({"properties": {"abd": {}}, "patternProperties": by_pattern})
    assert all(allows(json.dumps(value)) for value in ({"ab": 9}, {"abd": 6}, {"z": 6}))
    assert not any(allows(json.dumps({key: 9})) for key in ("abd", "abcd", "abdd", "abz"))


@pytest.mark.parametrize(
    ("pattern", "prefix"),
    [("^x-.+", "x-"), ("^ab*", "a"), ("^ab{0}", "a"), ("^a|b", ""), ("ab", ""), (r"^a\d", "a")],
)
def test_the_literal_prefix_of_a_pattern(pattern, prefix):
    assert literal_prefix(pattern) == prefix


def tagged(tag):
    return {"type": "object", "properties": {"kind": {"const": tag}}, "required": ["kind"]}


@pytest.mark.parametrize("branch", [tagged, lambda tag: {"const": tag}])
def test_branches_with_their_own_constants_are_not_compared_in_pairs(branch):
    assert rules({"oneOf": [branch(index) for index in range(600)]})
    with pytest.raises(RequestError, match="could fit two branches"):
        rules({"oneOf": [branch(1), branch(2), branch(1.0)]})
