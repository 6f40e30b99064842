"""The architectures that transformers ships with, for the models that one of them expresses exactly."""

from typing import Any

import torch
from torch import Tensor, nn

from lm.model.config import ModelConfig
from lm.model.transformer import Transformer

GPT2_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new"}
GPT2_NAMES = {
    "embedding": "wte",
    "positions": "wpe",
    "blocks": "h",
    "attention_norm": "ln_1",
    "attention": "attn",
    "qkv": "c_attn",
    "out": "c_proj",
    "feed_forward_norm": "ln_2",
    "feed_forward": "mlp",
    "up": "c_fc",
    "down": "c_proj",
    "norm": "ln_f",
}
LLAMA_NAMES = {
    "embedding": "embed_tokens",
    "blocks": "layers",
    "attention_norm": "input_layernorm",
    "attention": "self_attn",
    "out": "o_proj",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward": "mlp",
    "gate": "gate_proj",
    "up": "up_proj",
    "down": "down_proj",
}
# The fields that the code below knows. A model that changes any other gets its own code, so a new toggle is safe.
KNOWN_FIELDS = {
    *("arch", "n_layers", "d_model", "n_heads", "n_kv_heads", "head_dim", "d_ff", "context"),
    *("activation", "bias", "qk_norm", "rope_base", "norm_eps", "tied_head"),
}
HARMLESS_FIELDS = {"dropout", "attn_dropout", "d_ple", "ple_source"}


def obstacle(config: ModelConfig) -> str | None:
    """The setting that no stock architecture has, if there is one."""
    plain = ModelConfig()
    for name, value in vars(config).items():
        if name not in KNOWN_FIELDS | HARMLESS_FIELDS and value != getattr(plain, name):
            return f"model.{name}={str(value).lower()}"
    if (config.ff_activation == "swiglu") != (config.arch == "llama"):
        return f"model.activation={config.ff_activation} in the {config.arch} family"
    if config.qk_norm and config.arch == "gpt2":
        return "model.qk_norm=true in the gpt2 family"
    if config.arch == "gpt2" and config.qkv_widths != (config.d_model,) * 3:
        name = "n_kv_heads" if config.kv_heads < config.n_heads else "head_dim"
        return f"model.{name}={getattr(config, name)} in the gpt2 family"
    if config.qk_norm and config.linear_bias:
        return "model.qk_norm=true together with model.bias=true"
    return None


def gpt2_settings(model: Transformer) -> dict[str, Any]:
    config = model.config
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": config.n_layers,
        "n_embd": config.d_model,
        "n_head": config.n_heads,
        "n_inner": config.ff_width,
        "n_positions": config.context,
        "activation_function": GPT2_ACTIVATIONS[config.ff_activation],
        "layer_norm_epsilon": model.norm.eps,
        "embd_pdrop": config.dropout,
        "resid_pdrop": config.dropout,
        "attn_pdrop": config.attention_dropout,
        "tie_word_embeddings": config.tied_head,
    }


def gpt2_weights(model: Transformer) -> dict[str, Tensor]:
    weights = model.state_dict()
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):  # GPT-2 stores these transposed, and always with a bias
            weights[f"{name}.weight"] = weights[f"{name}.weight"].T
            weights.setdefault(f"{name}.bias", torch.zeros(module.out_features))
    return {_translate(name, "transformer", GPT2_NAMES): weight for name, weight in weights.items()}


def llama_settings(model: Transformer) -> dict[str, Any]:
    """Qwen3 is Llama with qk-norm."""
    config = model.config
    family = "Qwen3" if config.qk_norm else "Llama"
    return {
        "model_type": family.lower(),
        "architectures": [f"{family}ForCausalLM"],
        "num_hidden_layers": config.n_layers,
        "hidden_size": config.d_model,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "intermediate_size": config.ff_width,
        "max_position_embeddings": config.context,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm.eps,
        "rope_theta": float(config.rope_base),
        "attention_bias": config.linear_bias,
        "mlp_bias": config.linear_bias,
        "attention_dropout": config.attention_dropout,
        "tie_word_embeddings": config.tied_head,
    }


def llama_weights(model: Transformer, *, rotate_halves: bool = True) -> dict[str, Tensor]:
    """Our rotation turns a head's adjacent pairs. For one that pairs its two halves, q and k are reordered to suit."""
    weights: dict[str, Tensor] = {}
    for ours, weight in model.state_dict().items():
        name = _translate(ours, "model", LLAMA_NAMES)
        if ".qkv." in name:
            parts = weight.split(model.config.qkv_widths)
            weights |= {name.replace("qkv", f"{x}_proj"): part for x, part in zip("qkv", parts, strict=True)}
        else:
            weights[name] = weight
    for name, weight in weights.items():
        if rotate_halves and name.split(".")[-2] in ("q_proj", "k_proj", "q_norm", "k_norm"):
            weights[name] = weight.unflatten(0, (-1, model.config.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
    return weights


def _translate(name: str, body: str, words: dict[str, str]) -> str:
    if name == "head.weight":
        return "lm_head.weight"
    return ".".join((body, *(words.get(word, word) for word in name.split("."))))
