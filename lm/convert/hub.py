"""Telling a name on the Hugging Face hub from a mistyped path, and fetching GPT-2 by that name."""

import json
import re
from pathlib import Path

from lm.errors import UserError, import_extra

NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
FILE_ENDINGS = ".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".json", ".model", ".gguf", ".tar", ".zip"
TOKENIZER_FILES = "tokenizer*.json", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"


def is_hub_name(source: str) -> bool:
    """OWNER/NAME, where nothing here is called OWNER and NAME is not like a file's."""
    return bool(NAME.fullmatch(source)) and not source.endswith(FILE_ENDINGS) and not Path(source).parent.exists()


def download_gpt2(name: str) -> Path:
    hub = import_extra("huggingface_hub", "hf")
    try:
        kind = json.loads(Path(hub.hf_hub_download(name, "config.json")).read_bytes()).get("model_type")
        if kind != "gpt2":  # before the weights, which may be huge
            raise UserError(f"{name} is not a GPT-2 (its model_type is {kind}). From the hub, lm imports only those.")
        folder = Path(
            hub.snapshot_download(name, allow_patterns=["config.json", "model*.safetensors*", *TOKENIZER_FILES])
        )
        if not any(folder.glob("*.safetensors")):
            hub.snapshot_download(name, allow_patterns="pytorch_model*")
    except UserError:
        raise
    except Exception as error:  # the client's errors share no base
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is not a file or folder here, and the hub did not give it. "
            f"Check the spelling and the connection. ({reason})"
        ) from error
    return folder
