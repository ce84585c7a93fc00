"""The words of a text, as the terms that BM25 matches, and a guess at its language."""

import re
import unicodedata

# Kana, Han, Hangul, Thai, Lao, Myanmar and Khmer. Spaces do not divide their words, or not from
# their endings, so each pair of neighbouring characters is a term.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
# \w leaves out the vowel signs of Indic scripts.
_WORD = re.compile(rf"[{_UNSPACED}]+|(?:[^\W_{_UNSPACED}]+|[\u0900-\u0963\u0970-\u0dff]+)++")
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_ENDING = re.compile(r"(?<=...)(?:ie[sd]|ings?|e[sd]|ly|(?<!s)s|e|y)$")
_STEM = 6  # letters. Cutting words short is a stemmer for any language that inflects their ends

ENGLISH = frozenset(
    """a about after all also am an and any are as at be been before being but by can could did do
    does for from had has have he her here him his how i if in into is it its many me much my no not
    of on or our s she should so some t than that the their them then there these they this those to
    us was we were what when where which who whom whose why will with would you your""".split()  # noqa: SIM905
)
# The commonest words of German, French, Spanish, Italian, Portuguese, Dutch, Swedish, Polish,
# Turkish and Indonesian that are not English words too.
_FOREIGN = frozenset(
    """der das und ist ein eine nicht mit von wie wann wer wo welche wird wurde im den dem zu le la
    les des du et est une dans qui que quel quelle quand pour sur el los las una es en por con del
    se qué cuál cuándo dónde il di che della è sono os uma não em da het een van wat hoe och är att
    på jest się na nie ve bir bu için yang dan dari de""".split()  # noqa: SIM905
)
# Words of a question that say nothing about its subject.
_ASKING = frozenset(
    """above according answer article based below context describe document explain find following
    give help know passage please question say says tell text thank thanks true false""".split()  # noqa: SIM905
)


def words(text: str) -> list[str]:
    return _WORD.findall(text)


def terms(word: str) -> list[str]:
    """What a word is matched by: its stem, or those of its parts."""
    if _IS_UNSPACED.match(word):
        return [word[i : i + 2] for i in range(max(1, len(word) - 1))]
    return [_stem(part) for part in _HUMP.split(word)]


def keywords(text: str) -> list[str]:
    """The words that say what a question is about."""
    return [
        word
        for word in words(text)
        if not any(word.lower() in common for common in (ENGLISH, _FOREIGN, _ASKING))
    ]


def is_foreign(text: str) -> bool:
    """Whether a text is in a language other than English. Code and figures are in none."""
    found = [word.lower() for word in words(text)]
    letters = "".join(word for word in found if word.isalpha())
    if sum(letter > "\u024f" for letter in letters) > 0.3 * len(letters):
        return True
    foreign = sum(word in _FOREIGN for word in found)
    return foreign > max(sum(word in ENGLISH for word in found), 0.05 * len(found))


def _stem(word: str) -> str:
    word = word.casefold()
    if not word.isascii():
        parts = unicodedata.normalize("NFKD", word)
        word = "".join(part for part in parts if not unicodedata.combining(part))
    return _ENDING.sub("", word)[:_STEM] if word.isalpha() else word
