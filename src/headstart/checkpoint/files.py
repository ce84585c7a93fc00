"""The text files of a checkpoint folder."""

import json
from pathlib import Path
from typing import Any

from headstart.errors import ModelError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


def read_text(path: Path) -> str:
    """Read a file as an editor may have saved it: with a byte order mark, CRLF, or in UTF-16."""
    try:
        utf16 = path.read_bytes().startswith((b"\xff\xfe", b"\xfe\xff"))
        return path.read_text("utf-16" if utf16 else "utf-8-sig")
    except FileNotFoundError:
        raise ModelError(
            f"{path.parent} has no {path.name}. Give the folder of a whole Hugging Face checkpoint."
        ) from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Correct or replace it.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object. Correct or replace it.")
    return content


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the weights."""
    if (folder / WEIGHTS).exists() or not (folder / WEIGHTS_INDEX).exists():
        return [WEIGHTS]
    shards = read_json(folder / WEIGHTS_INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and name == Path(name).name for name in shards.values()
    ):
        raise ModelError(
            f"{folder / WEIGHTS_INDEX} needs a weight_map from tensors to files in the same "
            "folder. Correct or replace it."
        )
    return sorted(set(shards.values()))
