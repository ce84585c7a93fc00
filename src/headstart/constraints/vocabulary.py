"""A tokenizer's tokens, sorted into the kinds that a constraint treats differently."""

import string

from llguidance import LLMatcher

from headstart.constraints.worker_pool import SpecialTokens
from headstart.errors import RequestError
from headstart.text.tokenizer import Tokenizer

# Characters that a model can repeat without end. To str.strip, None means all whitespace.
FILLERS = None, string.digits
_PUNCTUATION = b' \t\r\n,:"{}[]'  # of JSON


class Vocabulary:
    """Our tokenizer in the form that llguidance reads, so that it checks the bytes that we send."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.spell(token) for token in range(size)]
        self.end_tokens = sorted(token for token in tokenizer.end_tokens if 0 <= token < size)
        if not self.end_tokens:
            raise RequestError(
                "This model has no end token, which constraints need. Set eos_token_id in its "
                "generation_config.json."
            )
        self.eos_token_id = self.end_tokens[0]
        self.special_token_ids = [*filter(tokenizer.is_special, range(size)), *self.end_tokens]
        # Those that are not plain text to llguidance, which marks special ones with the byte 0xff.
        self.unusual = {i for i, spelt in enumerate(self.tokens) if not spelt or b"\xff" in spelt}
        self.unusual.update(self.special_token_ids)
        # Part of a character counts as filler, since it may become whitespace.
        texts = {i: spelt.decode(errors="ignore") for i, spelt in enumerate(self.tokens) if spelt}
        self.filler_masks = [
            sum(1 << i for i, text in texts.items() if not text.strip(filler)) for filler in FILLERS
        ]
        plain = {i: spelt for i, spelt in enumerate(self.tokens) if i not in self.unusual}
        self.line_breaks = sum(1 << i for i, spelt in plain.items() if spelt[0] in b"\r\n")
        self.punctuation = {i for i, spelt in plain.items() if not spelt.strip(_PUNCTUATION)}
        self._digit = [i for i, spelt in plain.items() if spelt == b"1"][:1]
        spellings = tuple((token, self.tokens[token]) for token in self.special_token_ids)
        self.special_tokens = SpecialTokens(size, spellings, tuple(self.end_tokens))

    def is_in_value(self, matcher: LLMatcher) -> bool:
        """Whether JSON is in a string or a number, which only the model can end."""
        return matcher.validate_tokens(self._digit) == 1

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_exactly(text.decode())
