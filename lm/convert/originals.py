"""The names and settings of the original micro and GPT implementations."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lm.model.config import ModelConfig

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


def rename_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under our names, without the tied head and the stored masks. A name that is not theirs stays as it is."""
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
