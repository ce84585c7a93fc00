"""A GBNF grammar matches what it matches in llama.cpp, or is refused."""

import json
import random
import re

import pytest
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from serving import complete, refusal

from headstart import RequestError
from headstart.constraints.gbnf import terminals
from headstart.constraints.gbnf.rules import is_gbnf, to_lark

BYTES = LLTokenizer("byte")


def matcher_for(grammar):
    matcher = LLMatcher(BYTES, to_lark(grammar), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def follows(matcher, text):
    """Moves on by the masks, as an answer does."""
    return all(
        matcher.compute_bitmask()[byte // 8] >> byte % 8 & 1 and matcher.consume_token(byte)
        for byte in text.encode()
    )


# The reference works on sets of texts, and has neither a parser nor a lexer. An expression is its
# GBNF, and a function from the rules' languages to its own, up to the length LONGEST.
ALPHABET, LONGEST = "abéè", 5  # the last two have the same first byte
CLASSES = {"[ab]": "ab", "[^a]": "béè", ".": ALPHABET, r"[b-\u00e8]": "bè", r"[^\x62-è]": "aé"}
COUNTS = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{2,}": (2, 9), "{0,2}": (0, 2)}
NAMES = ["root", "start", "Ab", "ab"]


def joined(languages):
    texts = {""}
    for language in languages:
        fitting = [[tail for tail in language if len(tail) <= n] for n in range(LONGEST + 1)]
        texts = {head + tail for head in texts for tail in fitting[LONGEST - len(head)]}
    return texts


def expression(rng, names, depth):
    kinds = ["literal", "class", "rule"] if depth == 0 else ["sequence", "choice", "repeat"]
    kind = rng.choice(kinds)
    if kind == "rule" and names:
        name = rng.choice(names)
        return name, lambda rules: rules[name]
    if kind == "class":
        source = rng.choice(list(CLASSES))
        return source, lambda _: set(CLASSES[source])
    if depth == 0:
        text = "".join(rng.choices(ALPHABET, k=rng.choice([0, 1, 1, 1, 2, 2])))
        return json.dumps(text, ensure_ascii=rng.random() < 0.5), lambda _: {text}
    parts = [expression(rng, names, rng.randrange(depth)) for _ in range(rng.randint(2, 3))]
    sources, meanings = zip(*parts, strict=True)
    if kind == "sequence":
        return f"({' '.join(sources)})", lambda rules: joined(each(rules) for each in meanings)
    if kind == "choice":
        return f"({' | '.join(sources)})", lambda rules: {t for m in meanings for t in m(rules)}
    mark = rng.choice(list(COUNTS))
    least, most = COUNTS[mark]

    def repeated(rules):
        once = meanings[0](rules)
        return joined([once] * least + [once | {""}] * min(most - least, LONGEST))

    return sources[0] + mark, repeated


def random_grammar(seed):
    """Its source, and its language. The last two rules have no recursion."""
    rng = random.Random(seed)
    uses = [NAMES, NAMES, NAMES[3:], []]
    rules = {name: expression(rng, used, 3) for name, used in zip(NAMES, uses, strict=True)}
    if seed % 3:  # with recursion at the root, which a single regex cannot express
        source, meaning = rules["root"]
        rules["root"] = f'{source} | "(" root ")"', meaning
    languages, before = {name: set() for name in NAMES}, None
    while languages != before:
        before, languages = languages, {name: rule[1](languages) for name, rule in rules.items()}
    return "\n".join(f"{name} ::= {rule[0]}" for name, rule in rules.items()), languages["root"]


def accepted_texts(matcher, text=""):
    if matcher.is_accepting():
        yield text
    for character in ALPHABET if len(text) < LONGEST else "":
        if follows(after := matcher.deep_copy(), character):
            yield from accepted_texts(after, text + character)


@pytest.mark.parametrize("gives_up", [False, True])
def test_random_grammars_keep_their_language(monkeypatch, gives_up):
    if gives_up:
        monkeypatch.setattr(terminals, "_MAX_WORK", 0)
    for seed in range(30 if gives_up else 200):
        grammar, language = random_grammar(seed)
        assert set(accepted_texts(matcher_for(grammar))) == language, grammar


@pytest.mark.parametrize("recursion", ["", '"(" root ")" | '])
@pytest.mark.parametrize(
    ("rules", "valid", "invalid"),
    [
        ('line "."\nline ::= [^\\n]+', ["Paris.", "a.b."], ["Paris", ".", "a\n."]),
        ('word "ing"\nword ::= [a-z]+', ["running", "inging"], ["ing", "run"]),
        ('"a" "bd" | "abc"', ["abd", "abc"], ["ab"]),
        ('"é"+ x\nx ::= "è" x "!" | "è"', ["éè", "ééèè!"], ["é", "éè!"]),
        (r'"caf\u00e9" [\xe9] "\U0001F642"', ["caféé🙂"], ["cafeé🙂"]),
        (r'"\t\r\n\\\"\[\]\-\x00\x7f/#"', ['\t\r\n\\"[]-\0\x7f/#'], ["\t"]),
        (r"[-+&&~~/[:^\]a\-c#-]+", ["-+&~/[:^]ac#"], ["b", ","]),
        (r"[^\uD800-\uDFFFb-a] [\uD000-\UFFFFFFFF]", ["a🙂", "\n\ue000"], ["aa"]),
        (". .", ["\n世"], ["a", "abc"]),
        ('"ab"{2} "c"{0} "d"{ 1 , 2 } "e"+?', ["ababd", "ababddeee"], ["abbd", "ababcd"]),
        ('1st_A\r\n1st_A ::= "old"\r1st_A ::= # why\n "a" |\n "b"\n | "c" # end', "abc", ["old"]),
        ('(\n"a" # one\n"b" |\n)', ["ab", ""], ["a"]),
        ('list\nlist ::= "a" | list "," "a"', ["a,a,a"], ["a,"]),
        ('text "."\ntext ::= ([a-z] text)?', ["a" * 3000 + "."], ["a"]),
    ],
)
def test_each_part_of_the_notation(recursion, rules, valid, invalid):
    start = matcher_for(f"root ::= {recursion}{rules}")
    for text in [*valid, *invalid]:
        matcher = start.deep_copy()
        assert bool(follows(matcher, text) and matcher.is_accepting()) == (text in valid), text


def test_a_string_within_recursion_is_left_to_the_lexer():
    """The parser's work is counted in items, and one a character would exceed this limit."""
    lark = to_lark(r"""
        root ::= string | "[" space (root ("," space root)*)? "]" space
        string ::= "\"" ([^"\\] | "\\" .)* "\"" space
        space ::= " "*
    """)
    matcher = LLMatcher(BYTES, lark, log_level=0, limits=LLParserLimits(step_max_items=3))
    assert matcher.consume_tokens(list(b'["a'))
    assert follows(matcher, "ny text"), matcher.get_error()


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('answer ::= "a"', "the rule root is not defined"),
        ('root ::= "a"\r\nb ::= "b" Root', "line 2, column 11: the rule Root is not defined"),
        ('root ::= "a"\n  "b"', "line 2, column 3: expected the name of a rule"),
        ('# old Mac\rroot ::= "a"\r)', "line 3, column 1"),
        ('root ::= "a"\n  b', "spans lines needs parentheses"),
        ('root ::= "a" b ::= "b"', "column 16: expected an item or the end of the line"),
        ('root ::= "a\nb ::= c', 'line 1, column 10: this " is never closed'),
        ("root ::= [a-", "this [ is never closed"),
        (r"root ::= [\d]", "column 11: unknown escape"),
        (r'root ::= "\u00"', "unknown escape"),
        ('root ::= "\\ud83d"', "matches no Unicode character"),
        ("root ::= [z-a]", "matches no Unicode character"),
        ("root ::= [^]", "the brackets are empty"),
        ('root ::= "a"{,3}', "expected {m}, {m,} or {m,n}"),
        ('root ::= "a"{3,2}', "Swap them"),
        ("root ::= <think> .*", "column 10: tokens are not supported"),
        ("root ::= !<[5]>*", "tokens are not supported"),
        pytest.param("root ::= " + "(" * 5000, "nested too deeply", id="deep"),
    ],
)
def test_a_refusal_names_the_place_and_the_cause(grammar, message):
    assert is_gbnf(grammar)
    with pytest.raises(RequestError, match=re.escape(message)):
        to_lark(grammar)


def test_through_the_server(server):
    grammar = 'root ::= start "é." | "(" root ")"\nstart ::= [.a\\u00e9]{1,4}'
    for seed in range(8):
        options = {"seed": seed, "max_tokens": 99, "extra_body": {"guided_grammar": grammar}}
        (choice,) = complete(server, **options).choices
        found = re.fullmatch(r"(\(*)[.aé]{1,4}é\.(\)*)", choice.text)
        assert (choice.finish_reason, len(found[1])) == ("stop", len(found[2]))
    error = refusal(server, "/v1/completions", prompt="a", guided_grammar="root ::= a", stream=True)
    assert "line 1, column 10" in error["message"]
