"""Fetching a model from the Hugging Face hub, and letting transformers read it. No code that came with it is run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lm.errors import UserError, import_extra

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.-]*)?", re.ASCII)
FILE_ENDINGS = ".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".json", ".model", ".gguf", ".tar", ".zip"
SMALL_FILES = [
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer*.json", "*.model", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
]


def is_hub_name(source: str) -> bool:
    """Tell whether it is OWNER/NAME, where nothing here is called OWNER and NAME is not like a file's."""
    return bool(HUB_NAME.fullmatch(source)) and not source.endswith(FILE_ENDINGS) and not Path(source).parent.exists()


def download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """Return a folder that has those files, and is named after the revision."""
    hub = import_extra("huggingface_hub", "hf")
    repository, _, named = name.partition("@")
    with explained(
        f"{repository} could not be downloaded from Hugging Face, and no folder here has that name. Check the spelling "
        "and the connection."
    ):
        return Path(hub.snapshot_download(repository, revision=revision or named or None, allow_patterns=patterns))


def download_weights(name: str, folder: Path) -> None:
    """Download the model's weights into `folder`, which has its settings already."""
    for pattern in "model*.safetensors*", "pytorch_model*":
        if any(download(name, [pattern], folder.name).glob(pattern)):
            return


@contextmanager
def explained(message: str) -> Iterator[None]:
    """Turn a library's many kinds of failure into one message."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{message} ({reason})") from error


@contextmanager
def reading(folder: Path, what: str) -> Iterator[Any]:
    """Yield transformers, kept quiet."""
    transformers = import_extra("transformers", "hf")
    log = transformers.logging
    verbosity = log.get_verbosity()
    log.set_verbosity(log.CRITICAL)
    try:
        with explained(f"{folder} does not hold {what} that can be read. Get it again."):
            yield transformers
    finally:
        log.set_verbosity(verbosity)
