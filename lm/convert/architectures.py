"""The architectures that transformers ships with, for the models that one of them expresses exactly."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from lm.model.config import FAMILY_ACTIVATIONS, ModelConfig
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
GEMMA_NAMES = LLAMA_NAMES | {
    "attention.out_norm": "post_attention_layernorm",
    "feed_forward_norm": "pre_feedforward_layernorm",
    "feed_forward.out_norm": "post_feedforward_layernorm",
    "ple.table": "embed_tokens_per_layer",
    "ple.projection": "per_layer_model_projection",
    "ple.norm": "per_layer_projection_norm",
    "ple.gate": "per_layer_input_gate",
    "ple.out": "per_layer_projection",
    "ple.out_norm": "post_per_layer_input_norm",
}
# No architecture in transformers has these. A test makes sure that a new field is listed here, or else exported.
OWN_FIELDS = "doc_mask", "memory", "members", "first_vocab_size"

Converted = tuple[dict[str, Any], dict[str, Tensor]]  # config.json and the weights, as transformers names them


def unsupported_setting(config: ModelConfig) -> str | None:
    """Return a setting that no architecture in transformers has, if there is one."""
    for name in OWN_FIELDS:
        if (value := getattr(config, name)) != getattr(ModelConfig, name):
            return f"model.{name}={str(value).lower()}"
    gpt2, gemma = config.arch == "gpt2", config.arch == "gemma"
    foreign = {
        "ple": config.ple and not gemma,
        "activation": config.ff_activation not in (GPT2_ACTIVATIONS if gpt2 else [FAMILY_ACTIVATIONS[config.arch]]),
        "bias": gemma and config.linear_bias,
        "qk_norm": gpt2 and config.qk_norm,
        "n_kv_heads": gpt2 and config.kv_heads != config.n_heads,
        "head_dim": gpt2 and config.head_size * config.n_heads != config.d_model,
    }
    for name, is_foreign in foreign.items():
        if is_foreign:
            return f"model.{name}={str(getattr(config, name)).lower()} in the {config.arch} family"
    if config.qk_norm and config.linear_bias:
        return "model.qk_norm=true together with model.bias=true"
    return None


def as_gpt2(model: Transformer) -> Converted:
    config = model.config
    settings = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": config.n_layers,
        "n_embd": config.d_model,
        "n_head": config.n_heads,
        "n_inner": config.ff_width,
        "n_positions": config.context,
        "n_ctx": config.context,  # for llama.cpp's converter
        "activation_function": GPT2_ACTIVATIONS[config.ff_activation],
        "layer_norm_epsilon": model.norm.eps,
        "embd_pdrop": config.dropout,
        "resid_pdrop": config.dropout,
        "attn_pdrop": config.attention_dropout,
        "tie_word_embeddings": config.tied_head,
    }
    weights = model.state_dict()
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):  # GPT-2 stores these transposed, and always with a bias
            weights[f"{name}.weight"] = weights[f"{name}.weight"].T
            weights.setdefault(f"{name}.bias", torch.zeros(module.out_features))
    return settings, {_translate(name, "transformer", GPT2_NAMES): weight for name, weight in weights.items()}


def as_llama(model: Transformer, *, rotate_halves: bool = True) -> Converted:
    config = model.config
    family = "Qwen3" if config.qk_norm else "Llama"
    settings = _rotary_family_settings(model) | {
        "model_type": family.lower(),
        "architectures": [f"{family}ForCausalLM"],
        "hidden_act": "silu",
        "rope_theta": float(config.rope_base),
        "mlp_bias": config.linear_bias,
    }
    return settings, _rotary_family_weights(model.state_dict(), config, LLAMA_NAMES, rotate_halves)


def as_gemma(model: Transformer) -> Converted:
    """Gemma 4, with every layer attending to the whole context."""
    config = model.config
    settings = _rotary_family_settings(model) | {
        "model_type": "gemma4_text",
        "architectures": ["Gemma4ForCausalLM"],
        "hidden_activation": "gelu_pytorch_tanh",
        "layer_types": ["full_attention"] * config.n_layers,
        "global_head_dim": config.head_size,
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": float(config.rope_base)}},
        "hidden_size_per_layer_input": config.d_ple if config.ple else 0,
        "vocab_size_per_layer_input": model.vocab_size,
    }
    weights = model.state_dict()
    for layer in range(config.n_layers):
        gain = f"blocks.{layer}.attention.q_norm.weight"
        weights[gain] = weights[gain] * config.head_size**-0.5  # Gemma does not scale its attention scores.
        weights[f"blocks.{layer}.layer_scalar"] = torch.ones(1)
    if config.ple:  # Gemma always has both sources, so one that is missing is zero.
        width = config.n_layers * config.d_ple
        weights.setdefault("ple.table.weight", torch.zeros(model.vocab_size, width))
        weights.setdefault("ple.projection.weight", torch.zeros(width, config.d_model))
        weights.setdefault("ple.norm.weight", torch.ones(config.d_ple))
    return settings, _rotary_family_weights(weights, config, GEMMA_NAMES, rotate_halves=True)


FAMILIES: dict[str, Any] = {"gpt2": as_gpt2, "llama": as_llama, "gemma": as_gemma}


def shape_settings(config: ModelConfig) -> dict[str, Any]:
    return {
        "num_hidden_layers": config.n_layers,
        "hidden_size": config.d_model,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "max_position_embeddings": config.context,
    }


def _rotary_family_settings(model: Transformer) -> dict[str, Any]:
    config = model.config
    return shape_settings(config) | {
        "intermediate_size": config.ff_width,
        "rms_norm_eps": model.norm.eps,
        "attention_bias": config.linear_bias,
        "attention_dropout": config.attention_dropout,
        "tie_word_embeddings": config.tied_head,
    }


def _rotary_family_weights(
    ours: dict[str, Tensor], config: ModelConfig, names: dict[str, str], rotate_halves: bool
) -> dict[str, Tensor]:
    """Our rotation turns a head's adjacent pairs. For one that pairs its two halves, q and k are reordered to suit."""
    weights: dict[str, Tensor] = {}
    for our_name, weight in ours.items():
        name = _translate(our_name, "model", names)
        if ".qkv." in name:
            parts = weight.split(config.qkv_widths)
            weights |= {name.replace("qkv", f"{x}_proj"): part for x, part in zip("qkv", parts, strict=True)}
        else:
            weights[name] = weight
    for name, weight in weights.items():
        if rotate_halves and name.split(".")[-2] in ("q_proj", "k_proj", "q_norm", "k_norm"):
            weights[name] = weight.unflatten(0, (-1, config.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
    return weights


def renamed(name: str, words: dict[str, str]) -> str:
    """Replace each of these words in a weight's name."""
    longest_first = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    return re.sub(rf"\b({longest_first})\b", lambda found: words[found[0]], name)


def _translate(name: str, body: str, words: dict[str, str]) -> str:
    return "lm_head.weight" if name == "head.weight" else f"{body}.{renamed(name, words)}"
