"""Fetching a model from the Hugging Face hub, and letting transformers read it. No code that came with it is run."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lm.errors import UserError, import_extra

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.-]*)?", re.ASCII)
FILE_ENDINGS = ".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".json", ".model", ".gguf", ".tar", ".zip"
SMALL_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer*.json", "*.model", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
)


def is_hub_name(source: str) -> bool:
    """Tell whether it is OWNER/NAME, where nothing here is called OWNER and NAME is not like a file's."""
    return bool(HUB_NAME.fullmatch(source)) and not source.endswith(FILE_ENDINGS) and not Path(source).parent.exists()


def download_settings(name: str) -> Path:
    """Download all but the weights, which may be huge and are of no use if the model is refused.

    The folder is named after the revision.
    """
    repository, _, revision = name.partition("@")
    with _asking_for(name) as hub:
        return Path(hub.snapshot_download(repository, revision=revision or None, allow_patterns=list(SMALL_FILES)))


def download_weights(name: str, folder: Path) -> None:
    """Download them into `folder`, beside its settings."""
    with _asking_for(name) as hub:
        for pattern in "model*.safetensors*", "pytorch_model*":
            hub.snapshot_download(name.partition("@")[0], revision=folder.name, allow_patterns=pattern)
            if any(folder.glob("*.safetensors")):
                return


@contextmanager
def _asking_for(name: str) -> Iterator[Any]:
    hub = import_extra("huggingface_hub", "hf")
    try:
        yield hub
    except Exception as error:  # the client's errors share no base
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is not a file or folder here, and the hub did not give it. "
            f"Check the spelling and the connection. ({reason})"
        ) from error


@contextmanager
def reading(folder: Path, what: str) -> Iterator[Any]:
    """Yield transformers, kept quiet, and turn its many kinds of failure into one message."""
    transformers = import_extra("transformers", "hf")
    log = transformers.logging
    verbosity = log.get_verbosity()
    bars = log.is_progress_bar_enabled()
    log.set_verbosity(logging.CRITICAL)
    log.disable_progress_bar()
    try:
        yield transformers
    except UserError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{folder} does not hold {what} that can be read. Get it again. ({reason})") from error
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()
