"""Recognizes the tasks that need all of a text, by their English wording."""

import re

_TEXT = (
    r"(?:text|document|article|passage|file|story|report|paper|essay|page|code|log|table|list"
    r"|transcript|email|letter|contract|chapter|above|conversation|data|manual|guide)s?"
)
_THE_TEXT = rf"(?:the|this|these|my) (?:\w+ )?{_TEXT}"
# Where a verb gives an order. "Translate it" does, and "Who translated it?" does not.
_ORDER = (
    r"(?:^\W{0,4}|[,:;] |\b(?:please|kindly|briefly|now|then|also|(?:can|could|would|will) you"
    r"|you (?:to|must|should|will)|(?:task|job) is to|help me"
    r"|(?:text|this|it|below|above) and) |^you )"
)
# What the task is called, the verbs that order it, and other wording that asks for it.
_TASKS = (
    (
        "a summary",
        r"summari[sz]e|sum (?:\w+ )?up|condense|outline|recap|shorten|tl;?dr",
        r"\b(?:a|short|brief) (?:summary|synopsis|overview|abstract|outline|recap)\b|\bgist\b"
        r"|\b(?:main|key) (?:points|ideas?|themes?|topics?|takeaways)\b|\b(?:a|good|best) title\b"
        rf"|\bwhat(?: is|'s| are) (?:this|it|{_THE_TEXT}) about\b|\b(?:tone|sentiment) of\b",
    ),
    ("a translation", r"translate", rf"\btranslation of (?:this|it|{_THE_TEXT})\b"),
    (
        "an edit",
        r"rewrite|rephrase|paraphrase|reword|edit|proofread|correct|fix|improve|polish|simplify"
        r"|refactor|reformat|convert|turn (?:this|it|the)|make (?:this|it|the)|replace|remove"
        r"|redact|anonymi[sz]e|sort|repeat|copy",
        r"\bany (?:\w+ )?(?:typos|mistakes|errors|bugs|contradictions|inconsistencies)\b",
    ),
    (
        "a review",
        r"review|critique|analy[sz]e|classify|categori[sz]e|grade|rate|evaluate|assess",
        rf"\b(?:explain|describe|check) (?:this|{_THE_TEXT})\W*$",
    ),
    ("a continuation", r"continue|finish|complete (?:this|the)", r"\bwhat happens next\b"),
    (
        "a count",
        r"count|tally|add up",
        r"\bhow (?:many|often)\b.*\b(?:mentioned|appears?|occurs?|listed|named"
        rf"|(?:are|is)(?: there)? in {_THE_TEXT}|does {_THE_TEXT})\b",
    ),
    (
        "everything of a kind",
        r"list|enumerate|(?:extract|find|name|give|show|identify|tell|collect|get|return)"
        r"(?: me)? (?:all|every\w*|each)",
        r"\b(?:what|which|who) are all\b|\ba list of\b|\b(?:not|never) (?:mentioned|listed)\b"
        rf"|\b(?:whole|entire) {_TEXT}\b",
    ),
    (
        "a part by its position",
        r"(?!)",
        r"\b(?:first|second|third|last|final|opening|closing) (?:word|sentence|line|paragraph|row"
        r"|entry|section)s?\b",
    ),
)
_PATTERNS = [
    (name, re.compile(rf"{_ORDER}(?:{verbs})\b", re.I), re.compile(wording, re.I))
    for name, verbs, wording in _TASKS
]
_AGGREGATE = re.compile(
    r"\b(?:how many|how often|number of|total|sum|average|mean|median|most|least|fewest|maximum"
    r"|minimum|(?:high|low|larg|small|bigg|long|short|old|new|fast|slow|cheap|lat|earli|heavi)est"
    r"|first|last|all|every|(?:more|less|fewer) than|which \w+s (?:are|have|were|had))\b",
    re.I,
)


def whole_text_task(sentence: str, *, ordered: bool = False) -> str | None:
    """What a sentence asks for, if that needs the whole text. If `ordered`, only a verb counts."""
    for name, order, wording in _PATTERNS:
        if order.search(sentence) or (not ordered and wording.search(sentence)):
            return name
    return None


def aggregates(question: str) -> bool:
    """Whether a question would count or compare records, if it were asked about a table."""
    return _AGGREGATE.search(question) is not None
