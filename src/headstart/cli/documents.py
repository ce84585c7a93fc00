"""`--document FILE` for `generate` and `chat`, and their note on what skimming left out."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from headstart.errors import Fault, RequestError, SettingsError

if TYPE_CHECKING:
    from headstart.engine.outputs import Completion

Files = Annotated[
    list[Path] | None,
    Option("--document", metavar="FILE", help="A text file to answer from. Repeatable."),
]


def read_documents(paths: list[Path] | None) -> list[str]:
    """With LF for every line ending, so that a file gives the same answer from any system."""
    from headstart.text.files import read_text

    texts = []
    for path in paths or ():
        text = read_text(path, "--document")
        if "\0" in text:
            raise SettingsError(f"{path} is not a text file. Save it as plain text, in UTF-8.")
        if not text.strip():
            raise SettingsError(f"{path} is empty. Check --document.")
        texts.append(text.replace("\r\n", "\n").replace("\r", "\n"))
    return texts


@contextmanager
def suggesting_skim(documents: list[str]) -> Iterator[None]:
    """Adds to the refusal of a long prompt, unless that already tells what skimming did."""
    try:
        yield
    except RequestError as error:
        if documents and error.fault is Fault.TOO_LONG and "skim" not in str(error):
            error.args = (f"{error} Or add --skim 200, to read only what the question needs.",)
        raise


def skim_note(output: "Completion") -> str | None:
    if not (skim := output.skim):
        return None
    if skim.read_whole:
        return f"Read whole. {skim.read_whole}"
    return f"Skimmed: {skim.skipped_tokens:,} tokens were skipped, {output.prompt_tokens:,} read."
