"""The text that a measurement reads."""

from pathlib import Path

from headstart.errors import SettingsError
from headstart.processing.renderer import Renderer
from headstart.text.files import read_text

_MAX_CHARACTERS_A_TOKEN = 32  # on average, in any real text


class Text:
    def __init__(self, path: Path) -> None:
        self._path, self._text = path, read_text(path, "--text")

    def tokens(self, prompts: Renderer, *, least: int, most: int | None = None) -> list[int]:
        if most is not None and most < least:
            raise SettingsError(f"--tokens is {most}, and this needs {least}. Raise it.")
        text = self._text if most is None else self._text[: most * _MAX_CHARACTERS_A_TOKEN]
        tokens = prompts.encode(text)[:most]
        if len(tokens) < least:
            raise SettingsError(
                f"{self._path} has {len(tokens)} tokens, and this needs {least}. Give more text."
            )
        prompts.check_range(tokens, "text")
        return tokens
