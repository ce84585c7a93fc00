"""A schema's numbers on a grid of bounds and spellings, with exact arithmetic as the judge."""

import itertools
import json
import operator
import random
from decimal import Decimal
from fractions import Fraction

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from headstart import RequestError
from headstart.constraints.grammars import translate
from headstart.processing.constraining import output_spec
from headstart.sampling.params import SamplingParams

BYTES = LLTokenizer("byte")
BOUNDS = [-120, -1.5, -1, -0.25, 0, 0.001, 0.1, 0.105, 0.5, 0.95, 1, 1.5, 9.99, 99.99, 1005]
INTEGERS = [str(n) for n in (*range(-3, 13), -121, -120, -119, 21, 99, 100, 999, 1005, 1006, 1050)]
PLAIN = [
    *INTEGERS,
    *(f"{bound:.{places}f}" for bound in BOUNDS for places in (3, 4)),
    *(f"{bound + offset:.4f}" for bound in BOUNDS for offset in (-0.0001, 0.0001)),
    *("-1.5", "-1.2", "-1.0", "-0.2", "0.0", "0.00", "0.01", "0.05", "0.1", "0.10", "0.25", "0.3"),
    *("0.5", "0.9", "0.95", "0.99", "1.0", "1.2", "1.5", "2.5", "3.0", "7.5", "9.9", "99.9"),
]
SCIENTIFIC = [f"{Decimal(text):e}" for text in PLAIN if Decimal(text)]
SCIENTIFIC += ["5e-5", "5e-05", "1E3", "1e+003", "1e0", "1e-0", "-1e-300", "1e300"]
MALFORMED = ["", "-", "01", "1.", ".5", "+1", "1e", "00.5", "-01", "1.5.0"]
CHECKS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: value % step == 0,
}
LOWER = [{name: bound} for name in ("minimum", "exclusiveMinimum") for bound in BOUNDS]
UPPER = [{name: bound} for name in ("maximum", "exclusiveMaximum") for bound in BOUNDS]
RANGES = [
    low | high
    for low, high in itertools.product([{}, *LOWER], [{}, *UPPER])
    if not (low and high) or [*low.values()] <= [*high.values()]
]


def allowed(schema, texts):
    try:
        grammar = translate(output_spec(SamplingParams(json_schema=schema)))
    except RequestError as error:
        if "no value can satisfy it" in str(error):
            return []
        raise
    start = LLMatcher(BYTES, grammar.lark, log_level=0)
    assert not start.is_error(), start.get_error()
    whole = ([*text.encode(), BYTES.eos_token] for text in texts)
    return [t for t, w in zip(texts, whole, strict=True) if start.validate_tokens(w) == len(w)]


def valid(keywords, texts):
    checks = [(CHECKS[name], Fraction(str(limit))) for name, limit in keywords.items()]
    return [text for text in texts if all(check(EXACT[text], limit) for check, limit in checks)]


EXACT = {text: Fraction(text) for text in PLAIN + SCIENTIFIC}


def test_a_range_allows_exactly_its_numbers():
    texts = PLAIN + SCIENTIFIC
    for bounds in RANGES[1::3]:
        assert allowed({"type": "number"} | bounds, texts + MALFORMED) == valid(bounds, texts), (
            bounds
        )


@pytest.mark.parametrize("step", [None, 1, 2, 3, 7, 50, 0.5, 1.5])
def test_integers(step):
    for bounds in random.Random(step).sample(RANGES, 40):
        keywords = bounds | ({"multipleOf": step} if step else {})
        texts = [*INTEGERS, "0.5", "1e-1", *MALFORMED]
        assert allowed({"type": "integer"} | keywords, texts) == valid(keywords, INTEGERS), keywords


@pytest.mark.parametrize("step", [0.001, 0.01, 0.05, 0.25, 0.5, 1, 2.5, 3, 10, 21])
def test_multiples(step):
    for bounds in random.Random(step).sample(RANGES, 25):
        keywords = bounds | {"multipleOf": step}
        found = allowed({"type": "number"} | keywords, PLAIN + MALFORMED)
        assert found == valid(keywords, PLAIN), keywords


@pytest.mark.parametrize("step", [0.3, 0.15, 1.5])
def test_a_fraction_that_divides_no_power_of_ten_needs_bounds(step):
    for low, high in itertools.combinations([-1.5, 0, 0.95, 9.99, 99.99], 2):
        keywords = {"multipleOf": step, "exclusiveMinimum": low, "maximum": high}
        assert allowed({"type": "number"} | keywords, PLAIN) == valid(keywords, PLAIN), keywords
    with pytest.raises(RequestError, match=r"multipleOf at #: .* need bounds"):
        allowed({"type": "number", "multipleOf": step, "minimum": 0}, [])


@pytest.mark.parametrize(
    ("keywords", "texts"),
    [
        ({"enum": [1.0, 1.5, 2]}, ["1", "1.0", "1.50", "2.0", "1.5e0", "1.05", "15", "-1"]),
        ({"enum": [1e-7, -100, 0]}, ["1e-07", "1e-7", "0.0000001", "-1e2", "0.0", "1e-8", "100"]),
        ({"enum": [1, 2, 3, 4], "exclusiveMinimum": 2, "multipleOf": 2}, ["2", "3", "4"]),
        ({"const": 1e23}, ["1e+23", "1" + "0" * 23, str(int(1e23))]),
        ({"minimum": 1e23}, ["1e+24", "9e22", "9" * 22]),
        ({"minimum": 0}, ["5e-5", "25e-3", "0.5e3", "-5e-5"]),
        ({"exclusiveMinimum": 0}, ["25e-3", "0e5", "0.0e-3", "1e-400", "0." + "0" * 400 + "1"]),
        ({"exclusiveMaximum": 0}, ["-25e-3", "-0", "-0.0", "-1e-400"]),
        ({"exclusiveMaximum": 1}, ["0." + "9" * 15, "0." + "9" * 17, "-0.0"]),
        ({"exclusiveMinimum": 1}, ["1." + "0" * 14 + "1", "1." + "0" * 17 + "1"]),
        ({"allOf": [{"multipleOf": 0.5}, {"multipleOf": 1.25}]}, ["0.5", "1.25", "2.5", "5"]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_number_is_judged_as_a_reader_of_doubles_would(keywords, texts):
    validator = jsonschema.Draft202012Validator(schema := {"type": "number"} | keywords)
    assert allowed(schema, texts) == [t for t in texts if validator.is_valid(json.loads(t))]


@pytest.mark.parametrize("keyword", [{"multipleOf": 0}, {"minimum": float("nan")}], ids=str)
def test_a_limit_that_means_nothing_is_refused(keyword):
    with pytest.raises(RequestError, match=f"{next(iter(keyword))} at #"):
        allowed({"type": "number"} | keyword, [])
