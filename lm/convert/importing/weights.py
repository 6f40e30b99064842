"""Reading the settings and weights of the original micro and GPT."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lm.convert.architectures import GPT2_NAMES, renamed
from lm.errors import UserError
from lm.model.config import ModelConfig
from lm.model.init import weightless_model
from lm.model.transformer import Transformer

MICRO_NAMES = {
    "embed": "embedding",
    "ple_table": "ple.table",
    "ple_proj": "ple.projection",
    "ple_norm": "ple.norm",
    "ple_gate": "ple.gate",
    "ple_out": "ple.out",
    "n1": "attention_norm",
    "qn": "q_norm",
    "kn": "k_norm",
    "proj": "out",
    "n2": "feed_forward_norm",
    "ff": "feed_forward",
}
# GPT has the names of GPT-2, where two matrices are called c_proj.
OUR_NAMES = MICRO_NAMES | {theirs: ours for ours, theirs in GPT2_NAMES.items()} | {"attn.c_proj": "attention.out"}
LEFT_OUT = "head.weight", ".attn.bias", ".attn.masked_bias"
# torch.compile and DistributedDataParallel put their own names in front.
WRAPPERS = re.compile(r"\b(_orig_mod|module|transformer)\.")


def rename_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give the weights lm's names, and drop the tied head and the stored masks."""
    kept = {name: weight.float() for name, weight in weights.items() if not name.endswith(LEFT_OUT)}
    return {renamed(WRAPPERS.sub("", name), OUR_NAMES): weight for name, weight in kept.items()}


def read_config(config: Mapping[str, Any]) -> tuple[ModelConfig, int]:
    """Return the model's settings and the size of its vocabulary. A missing field is a KeyError."""
    if "n_embd" in config:
        shape = {
            "arch": "gpt2",
            "n_layers": config["n_layer"],
            "d_model": config["n_embd"],
            "n_heads": config["n_head"],
            "context": config["block_size"],
        }
        optional: tuple[str, ...] = "dropout", "bias"
    else:
        shape = {name: config[name] for name in ("n_layers", "d_model", "n_heads", "context")}
        optional = "dropout", "attn_dropout", "ple", "d_ple", "qk_norm"
    return ModelConfig(**shape, **{name: config[name] for name in optional if name in config}), config["vocab_size"]


def read_original(path: Path, config: Mapping[str, Any]) -> tuple[Transformer, dict[str, Tensor]]:
    """Return a model without weights, and the weights. `config` is for a safetensors file: a checkpoint has its own."""
    try:
        if path.suffix == ".safetensors":
            saved = {"model": safetensors.torch.load_file(path), "config": config}
        else:
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except (PermissionError, FileNotFoundError):
        raise
    except Exception as error:  # a damaged file fails in many ways
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(
                f"{path} holds Python objects, and loading them could run code. If you trust it, "
                "load it yourself and save it again with only the weights and the config as a plain dict."
            ) from error
        raise UserError(f"{path} is damaged, or is not a file of weights. Check the path.") from error
    try:
        theirs = saved.get("model") or saved["model_state_dict"]
        weights = rename_weights(theirs)
        model = weightless_model(*read_config(saved["config"]))
    except (AttributeError, KeyError) as error:
        raise UserError(
            f"{path} is not a checkpoint of the original micro or GPT code, which holds their 'config' and either "
            f"'model' or 'model_state_dict' ({error!r}). Check the path."
        ) from error
    except (RuntimeError, TypeError, UserError) as error:
        raise UserError(f"The config in {path} is damaged. Get it again. ({str(error).splitlines()[0]})") from error
    for name, head in theirs.items():
        if name.endswith("head.weight") and not head.float().equal(weights.get("embedding.weight", head)):
            raise UserError(f"The output head in {path} is not its embedding. lm reads only models that tie the two.")
    return model, weights
