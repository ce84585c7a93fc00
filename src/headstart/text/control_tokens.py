"""Tokenizes a chat so that control tokens come only from the template, never from a request.

The tokenizer cannot be told to skip some occurrences of a token, and cutting the text around them
would change the spaces and merges at each cut. So a second tokenizer knows the control tokens only
by secret aliases, and the template's occurrences are replaced by those.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from tokenizers import AddedToken, Tokenizer

from headstart.text import windows
from headstart.text.escaping import ChatText
from headstart.text.vocabularies import changed, with_added_tokens


class ControlTokens:
    """The tokens that give a chat its structure, such as those that open and close a turn."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tokens: Mapping[int, AddedToken],
        in_pieces: Callable[[int], list[int]],
    ) -> None:
        self._tokenizer, self._tokens, self._in_pieces = tokenizer, tokens, in_pieces
        # To a normalizer, the mark before a word is the same as a space, which it may add itself.
        self.texts = {
            i: (token.normalized and token.content.lstrip("\u2581 ")) or token.content
            for i, token in tokens.items()
        }
        self._normalized = {i for i, t in tokens.items() if t.normalized and tokenizer.normalizer}
        secret = secrets.randbelow(10**20)
        self._aliases = {i: f"<{secret}-{i}>" for i in tokens}

    def may_be_disguised(self, text: str, tokens: list[int]) -> bool:
        """Whether the normalizer made a control token of other text, such as full-width letters."""
        if not self._normalized:
            return False
        counts = Counter(filter(self._normalized.__contains__, tokens))
        return any(count > text.count(self.texts[i]) for i, count in counts.items())

    def encode(self, text: ChatText, *, add_special_tokens: bool) -> list[int]:
        tokenizer, real_ids = self._aliased
        tokens, after = windows.special_tokens(tokenizer) if add_special_tokens else ([], [])
        for token in windows.encode(tokenizer, self._with_aliases(text), add_special_tokens=False):
            if token in real_ids:
                tokens.append(real_ids[token])
            else:  # a control token may be an ordinary piece of the vocabulary too
                tokens += self._in_pieces(token) if self._is_also_a_piece(token) else [token]
        tokens += after
        return tokens

    def _with_aliases(self, text: ChatText) -> str:
        parts, done = [], 0
        for token, start, end in self._occurrences(text.masked()):
            start = text.find(self.texts[token], max(start, done), end)  # past any stripped space
            end = start + len(self.texts[token])
            if start >= 0:
                parts += [text[done:start], self._aliases[token]]
                done = end
        return "".join([*parts, text[done:]])

    def _occurrences(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Each control token that the tokenizer finds, with its start and end."""
        for offset, encoding, used in windows.spans(self._tokenizer, text):
            for token, (start, end) in zip(encoding.ids[used], encoding.offsets[used], strict=True):
                if token in self.texts:
                    yield token, offset + start, offset + end

    def _is_also_a_piece(self, token: int) -> bool:
        return token in self._tokens and self.texts[token] != self._unknown

    @cached_property
    def _unknown(self) -> str | None:
        """The token for characters that the vocabulary cannot spell."""
        return getattr(self._tokenizer.model, "unk_token", "<unk>")

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """The second tokenizer, and the real ids of its added tokens."""
        added = self._tokenizer.get_added_tokens_decoder()
        for i, alias in self._aliases.items():
            content = added[i].content.replace(self.texts[i], alias)
            added[i] = changed(added[i], content=content, single_word=False)  # already checked
        tokenizer = with_added_tokens(self._tokenizer, added.values())
        return tokenizer, {tokenizer.token_to_id(token.content): i for i, token in added.items()}
