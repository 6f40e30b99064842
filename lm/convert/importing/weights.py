"""Reading settings and weights: of the original micro and GPT."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lm.errors import UserError
from lm.model.config import ModelConfig
from lm.model.init import weightless_model

MODULE_NAMES = {
    # micro
    "embed": "embedding",
    "ple_table": "ple.table",
    "ple_proj": "ple.projection",
    "ple_norm": "ple.norm",
    "n1": "attention_norm",
    "attn.qkv": "attention.qkv",
    "attn.qn": "attention.q_norm",
    "attn.kn": "attention.k_norm",
    "attn.proj": "attention.out",
    "n2": "feed_forward_norm",
    "ff.gate": "feed_forward.gate",
    "ff.up": "feed_forward.up",
    "ff.down": "feed_forward.down",
    "ple_gate": "ple.gate",
    "ple_out": "ple.out",
    # GPT, whose names are GPT-2's
    "wte": "embedding",
    "wpe": "positions",
    "ln_1": "attention_norm",
    "attn.c_attn": "attention.qkv",
    "attn.c_proj": "attention.out",
    "ln_2": "feed_forward_norm",
    "mlp.c_fc": "feed_forward.up",
    "mlp.c_proj": "feed_forward.down",
    "ln_f": "norm",
}
HEADS = "head.weight", "lm_head.weight"
STORED_MASKS = ".attn.bias", ".attn.masked_bias"
# torch.compile and DistributedDataParallel put their own names in front.
WRAPPERS = re.compile(r"\b(_orig_mod|module|transformer)\.")
NAME = re.compile(r"(?:(?:blocks|h)\.(?P<layer>\d+)\.)?(?P<module>.*?)(?P<kind>\.weight|\.bias)?")
Imported = tuple[dict[str, Tensor], ModelConfig, int]  # under our names; the last is the vocabulary size


def rename_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give the weights lm's names, and drop the tied head and the stored masks. An unknown name stays as it is."""
    bare = {WRAPPERS.sub("", name): weight for name, weight in weights.items()}
    return {_our_name(name): weight for name, weight in bare.items() if not name.endswith((*HEADS, *STORED_MASKS))}


def _our_name(name: str) -> str:
    parts = NAME.fullmatch(name)
    if parts is None or parts["module"] not in MODULE_NAMES:
        return name
    block = f"blocks.{parts['layer']}." if parts["layer"] else ""
    return block + MODULE_NAMES[parts["module"]] + (parts["kind"] or "")


def read_config(config: Mapping[str, Any]) -> tuple[ModelConfig, int]:
    """The model's settings and the size of its vocabulary. A missing field is a KeyError."""
    if "n_embd" in config:
        fields = {"n_layers": "n_layer", "d_model": "n_embd", "n_heads": "n_head", "context": "block_size"}
        shape: dict[str, Any] = {"arch": "gpt2"} | {ours: config[theirs] for ours, theirs in fields.items()}
        optional: tuple[str, ...] = "dropout", "bias"
    else:
        shape = {name: config[name] for name in ("n_layers", "d_model", "n_heads", "context")}
        optional = "dropout", "attn_dropout", "ple", "d_ple", "qk_norm"
    return ModelConfig(**shape, **{name: config[name] for name in optional if name in config}), config["vocab_size"]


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
    weights = fields.get("model", fields.get("model_state_dict"))
    config = fields.get("config")
    if not (_are_weights(weights) and isinstance(config, Mapping)):
        raise UserError(
            f"{path} is not a checkpoint of the original micro or GPT code, "
            "which holds 'config' and either 'model' or 'model_state_dict'. Check the path."
        )
    return _translate(weights, config, path)


def read_safetensors(path: Path, config: Mapping[str, Any]) -> Imported:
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
