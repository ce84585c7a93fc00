"""How often a model is right with a constraint and without one. The examples are model-labelled."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import common

import headstart

PEOPLE = [
    ("Jason, 25, lives in Oslo.", "Jason", 25, "Oslo"),
    ("Maria is 41 and lives in Lima.", "Maria", 41, "Lima"),
    ("In Cairo lives Omar, who is 33.", "Omar", 33, "Cairo"),
    ("At 67, Helen still cycles around Dublin, her home.", "Helen", 67, "Dublin"),
    ("Kenji (19) studies in Osaka.", "Kenji", 19, "Osaka"),
    ("My aunt Priya turned 52 at home in Mumbai.", "Priya", 52, "Mumbai"),
    ("Lucas, a 30-year-old baker from Lyon.", "Lucas", 30, "Lyon"),
    ("Toronto resident Emma is 28 years old.", "Emma", 28, "Toronto"),
    ("Name: Ivan. City: Sofia. Age: 45.", "Ivan", 45, "Sofia"),
    ("I am Amara, I am 36 and I live in Lagos.", "Amara", 36, "Lagos"),
]
FIELDS = {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}}
OPTIONAL = {"type": "object", "properties": FIELDS}
SCHEMAS = {
    "`json_object`": {"type": "object"},
    "optional fields": OPTIONAL,
    "required fields": OPTIONAL | {"required": [*FIELDS]},
}

HEADLINES = {
    "football": [
        "The striker scored twice in the cup final.",
        "A late penalty saves the champions.",
        "The club signs a new goalkeeper.",
        "A red card decides the derby.",
        "The midfielder will miss the World Cup.",
        "The league leaders lose 3-0 at home.",
    ],
    "politics": [
        "Parliament votes on the new budget.",
        "The prime minister calls an early election.",
        "Senators block the immigration bill.",
        "The opposition chooses a new leader.",
        "Coalition talks break down again.",
        "The president vetoes the tax law.",
    ],
    "cooking": [
        "Simmer the sauce for twenty minutes.",
        "How to bake a crusty loaf.",
        "Five quick soups for winter.",
        "Marinate the chicken overnight.",
        "The secret of a creamy risotto.",
        "Whisk the eggs before adding flour.",
    ],
    "astronomy": [
        "A telescope finds a distant galaxy.",
        "A comet will be visible at dawn.",
        "Two black holes are seen merging.",
        "Saturn has more moons than we thought.",
        "A nearby star has a rocky planet.",
        "The solar eclipse lasts four minutes.",
    ],
}
SHOTS = "".join(f"Text: {texts[0]}\nTopic: {topic}\n\n" for topic, texts in HEADLINES.items())


def first_object(text: str) -> object:
    """A free answer is read generously: prose or a code fence around its JSON does no harm."""
    try:
        return json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    except ValueError:
        return None


def first_word(text: str) -> str:
    return "".join(re.findall(r"\w+", text.lower())[:1])


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct", rounds=1)
    arguments = parser.parse_args()
    rows = [["", "Examples", "Right when free", "Right when constrained", "Right only when free"]]

    def compare(
        task: str,
        prompts: Sequence[Any],
        labels: Sequence[object],
        read: Callable[[str], object],
        constraints: dict[str, dict[str, Any]],
        max_tokens: int,
    ) -> None:
        def marks(**constraint: Any) -> list[bool]:
            answers = llm.generate(prompts, temperature=0, max_tokens=max_tokens, **constraint)
            return [read(each.text) == label for each, label in zip(answers, labels, strict=True)]

        free = marks()
        for name, constraint in constraints.items():
            bound = marks(**constraint)
            lost = sum(was and not now for was, now in zip(free, bound, strict=True))
            rows.append([f"{task}, {name}", *map(str, (len(free), sum(free), sum(bound), lost))])

    with headstart.LLM(arguments.model, threads=arguments.threads) as llm:
        requests = [f"Extract name, age and city as JSON: {text}" for text, *_ in PEOPLE]
        compare(
            "Extraction",
            [[{"role": "user", "content": request}] for request in requests],
            [dict(zip(FIELDS, values, strict=True)) for _, *values in PEOPLE],
            first_object,
            {name: {"json_schema": schema} for name, schema in SCHEMAS.items()},
            max_tokens=64,
        )
        tests = [(text, topic) for topic, texts in HEADLINES.items() for text in texts[1:]]
        compare(
            "Classification",
            [f"{SHOTS}Text: {text}\nTopic:" for text, _ in tests],
            [topic for _, topic in tests],
            first_word,
            {"`choices`": {"choices": [*HEADLINES]}, "`regex`": {"regex": "|".join(HEADLINES)}},
            max_tokens=6,
        )
    common.publish("constraint-accuracy", arguments, *rows)


if __name__ == "__main__":
    main()
