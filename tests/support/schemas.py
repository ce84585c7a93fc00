"""Random JSON Schemas, some with a keyword that cannot be enforced, and random answers to them."""

import random

import numpy as np
from checkpoints import VOCAB

from headstart.checkpoint.files import Files
from headstart.constraints.compiler import Compiler
from headstart.processing.constraining import output_spec
from headstart.sampling.params import SamplingParams
from headstart.text.tokenizer import Tokenizer

NAMES = ["a", "name", "größe", "two words", 'q"uote', "世界", "type", "items"]
FORMATS = ["date", "uuid", "ipv4", "ipv6", "email"]
PATTERNS = ["^[a-f]{2,5}$", r"^\d{3}-\w$", "ab", "^(x|yz)+$", "^(?!a)(?=.*c)[a-c]{2}$"]
VALUES = [None, True, 0, -1.5, "", "é\n", "</s>", [1, [2]], {"k": {}}]

UNENFORCEABLE = [
    ("uniqueItems", {"type": "array", "uniqueItems": True}),
    ("contains", {"type": "array", "contains": {"const": 1}}),
    ("not", {"not": {"type": "null"}}),
    ("if", {"if": {"type": "string"}}),
    ("propertyNames", {"propertyNames": {"maxLength": 2}, "required": ["a"]}),
    ("dependentRequired", {"type": "object", "dependentRequired": {"a": ["b"]}}),
    ("minProperties", {"type": "object", "minProperties": 2}),
    ("oneOf", {"oneOf": [{"type": "number"}, {"type": "integer"}]}),
    ("pattern", {"type": "string", "pattern": "(?<!a)b"}),
    ("format", {"type": "string", "format": "postcode"}),
    ("$ref", {"$ref": "#/$defs/absent"}),
]


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.unenforceable = set()  # the keywords of that kind in `schema`
        self.definitions = {}
        self.schema = self.record(3)
        if self.definitions:
            self.schema["$defs"] = self.definitions

    def any(self, depth):
        if self.random.random() < 0.03:
            keyword, schema = self.random.choice(UNENFORCEABLE)
            self.unenforceable.add(keyword)
            return schema
        if depth and self.random.random() < 0.5:
            kinds = self.record, self.array, self.mapping, self.union, self.reference, self.both
            return self.random.choice(kinds)(depth - 1)
        return self.random.choice([self.string, self.number, self.fixed])()

    def some(self, **keywords):
        return {name: value for name, value in keywords.items() if self.random.random() < 0.6}

    def string(self):
        least, pick = self.random.randrange(4), self.random.choice
        lengths = self.some(minLength=least, maxLength=least + self.random.randrange(6))
        return {"type": "string"} | pick(
            [lengths, {"format": pick(FORMATS)}, {"pattern": pick(PATTERNS)}]
        )

    def number(self):
        pick, least = self.random.choice, self.random.randrange(-50, 50)
        bounds = {
            pick(["minimum", "exclusiveMinimum"]): least,
            pick(["maximum", "exclusiveMaximum"]): least + self.random.randrange(9, 500),
        }
        kind = pick([{"type": "number"}, {"type": "integer"} | self.some(multipleOf=pick([2, 7]))])
        return kind | self.some(**bounds)

    def fixed(self):
        return self.random.choice(
            [
                {"const": self.random.choice(VALUES)},
                {"enum": self.random.sample(VALUES, 3)},
                {"type": ["boolean", "null"]},
                True,
            ]
        )

    def record(self, depth):
        names = self.random.sample(NAMES, self.random.randint(1, 3))
        return {
            "type": "object",
            "properties": {name: self.any(depth) for name in names},
            "required": names[: self.random.randint(0, 3)],
        } | self.some(additionalProperties=self.random.random() < 0.3)

    def mapping(self, depth):
        schema = {"type": "object", "additionalProperties": self.any(depth)}
        return schema | self.some(minProperties=1, maxProperties=2)

    def array(self, depth):
        schema = {"type": "array", "items": self.any(depth)}
        return schema | self.some(minItems=1, maxItems=3, prefixItems=[self.fixed()])

    def union(self, depth):
        if self.random.random() < 0.5:
            return {"anyOf": [self.any(depth), self.any(depth)]}
        return {"oneOf": [self.string(), self.record(depth)]}

    def both(self, depth):
        return {"allOf": [{"required": ["a"]}, self.record(depth) | {"additionalProperties": True}]}

    def reference(self, depth):
        name = f"d{self.random.getrandbits(32)}"
        itself = {"$ref": f"#/$defs/{name}"}
        self.definitions[name] = {"anyOf": [self.any(depth), {"type": "array", "items": itself}]}
        return itself


class Walker:
    """Follows a schema's grammar as the engine does, but without a model, which is far quicker."""

    def __init__(self, model):
        self.tokenizer = Tokenizer(Files.find(model))
        self.compiler = Compiler(self.tokenizer, VOCAB)
        spellings = [self.tokenizer.spell(token) for token in range(VOCAB)]
        closes = np.array([spelt in (b'"', b"]", b"}") for spelt in spellings])
        self.bias = 3.0 * closes - 3.0 * np.array([spelt.isspace() for spelt in spellings])

    def judge(self, schema):
        """A function that says whether a model could write a text, token for token."""
        spec = output_spec(SamplingParams(json_schema=schema))

        def allows(text):
            constraint = self.compiler.compile(spec)()
            for token in self.tokenizer.encode_exactly(text):
                if not constraint.allows(token):
                    return False
                constraint.accept(token)
            return constraint.may_end()

        return allows

    def answers(self, schema, count):
        """Those of `count` random walks that come to an end."""
        spec, rng = output_spec(SamplingParams(json_schema=schema)), np.random.default_rng(0)
        for _ in range(count):
            constraint, tokens = self.compiler.compile(spec)(), []
            while len(tokens) < 250:
                constraint.mask(logits := (self.bias + rng.gumbel(size=VOCAB)).astype(np.float32))
                tokens.append(int(logits.argmax()))
                if constraint.accept(tokens[-1]):
                    plain = (token for token in tokens if not self.tokenizer.is_special(token))
                    yield self.tokenizer.decode(plain)
                    break
