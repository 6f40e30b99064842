"""Reading the files of the original micro and GPT implementations."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lm.convert.originals import HEADS, read_config, rename_weights
from lm.errors import UserError
from lm.model.config import ModelConfig
from lm.model.init import weightless_model

Imported = tuple[dict[str, Tensor], ModelConfig, int]  # under our names; the last is the vocabulary size


def read_checkpoint(path: Path) -> Imported:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (PermissionError, FileNotFoundError):
        raise
    except Exception as error:  # a damaged file fails in many ways
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(
                f"{path} holds Python objects, and loading them could run code. If you trust it, "
                "load it yourself and save it again with only the weights and the config as a plain dict."
            ) from error
        raise UserError(f"{path} is damaged, or was not written by torch.save. Check the path.") from error
    fields = checkpoint if isinstance(checkpoint, Mapping) else {}
    weights, config = fields.get("model", fields.get("model_state_dict")), fields.get("config")
    if not (_are_weights(weights) and isinstance(config, Mapping)):
        raise UserError(
            f"{path} is not a checkpoint of the original micro or GPT code, "
            "which holds 'config' and either 'model' or 'model_state_dict'. Check the path."
        )
    return _translate(weights, config, path)


def read_published(path: Path, config: Mapping[str, Any]) -> Imported:
    """`path` is the safetensors file, and `config` the config.json beside it."""
    try:
        weights = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Get it again.") from error
    return _translate(weights, config, path.with_name("config.json"))


def _are_weights(weights: Any) -> bool:
    return isinstance(weights, Mapping) and all(
        isinstance(name, str) and isinstance(weight, Tensor) for name, weight in weights.items()
    )


def _translate(weights: Any, config: Mapping[str, Any], path: Path) -> Imported:
    try:
        settings, vocab_size = read_config(config)
        weightless_model(settings, vocab_size)  # fails on a size that is no whole number
    except KeyError as error:
        raise UserError(f"The config in {path} has no {error}: it is not micro's or GPT's. Check the path.") from error
    except (RuntimeError, TypeError, UserError) as error:
        raise UserError(f"The config in {path} is damaged. Get it again. ({str(error).splitlines()[0]})") from error
    ours = rename_weights(weights)
    for head in (weight for name, weight in weights.items() if name.endswith(HEADS)):
        if not torch.equal(head, ours.get("embedding.weight", head)):
            raise UserError(f"The output head in {path} is not its embedding. lm reads only models that tie the two.")
    return ours, settings, vocab_size
