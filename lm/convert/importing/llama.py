"""Reading Llama and Qwen3 models, as transformers stores them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lm.convert.architectures import LLAMA_NAMES
from lm.convert.importing.hub import read_model, reading
from lm.convert.importing.originals import Imported
from lm.errors import UserError
from lm.model.config import ModelConfig

CLASSES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
OUR_NAMES = {theirs: ours for ours, theirs in LLAMA_NAMES.items()} | {"lm_head": "head"}


def read_llama_config(folder: Path, stored: Mapping[str, Any]) -> ModelConfig:
    """`stored` is config.json. What lm would compute differently is refused, before any weight is needed."""
    family, path = stored["model_type"], folder / "config.json"

    def need(holds: object, setting: str, reason: str) -> None:
        if not holds:
            raise UserError(f"{path} has {setting}, and lm {reason}. Choose a model without it.")

    need(not stored.get("quantization_config"), "quantization_config", "reads only unquantized weights")
    need("AutoModelForCausalLM" not in (stored.get("auto_map") or ()), "auto_map", "never runs a model's own code")
    for name in stored.get("architectures") or ():
        need(name.lower() == CLASSES[family].lower(), f"architectures={name}", f"reads only {CLASSES[family]}")
    need(not stored.get("rope_interleaved"), "rope_interleaved=true", "follows transformers, which ignores it")
    with reading(folder, "a config.json") as transformers:
        theirs = getattr(transformers, CLASSES[family]).config_class.from_pretrained(folder)
    rope, bias = theirs.rope_parameters, theirs.attention_bias
    need(rope["rope_type"] == "default", f"rope_scaling of type {rope['rope_type']}", "has no scaled rotary positions")
    turned = rope.get("partial_rotary_factor", 1)
    need(turned == 1, f"partial_rotary_factor={turned}", "turns the whole of each head")
    need(theirs.hidden_act in ("silu", "swish"), f"hidden_act={theirs.hidden_act}", "reads only silu")
    layers = set(getattr(theirs, "layer_types", None) or ())
    need(layers <= {"full_attention"}, f"sliding_window={stored.get('sliding_window')}", "has only full attention")
    mlp_bias = getattr(theirs, "mlp_bias", False)
    need(bias == mlp_bias, f"attention_bias={bias} with mlp_bias={mlp_bias}", "has biases in both or in neither")
    try:
        return ModelConfig(
            n_layers=theirs.num_hidden_layers,
            d_model=theirs.hidden_size,
            n_heads=theirs.num_attention_heads,
            n_kv_heads=theirs.num_key_value_heads,
            head_dim=theirs.head_dim,
            d_ff=theirs.intermediate_size,
            context=theirs.max_position_embeddings,
            bias=bias,
            qk_norm=family == "qwen3",
            rope_base=float(rope["rope_theta"]),
            norm_eps=theirs.rms_norm_eps,
            tied_head=theirs.tie_word_embeddings,
            dropout=0.0,
            attn_dropout=float(theirs.attention_dropout),
        )
    except UserError as error:
        raise UserError(f"{path} describes a model that lm cannot build. {error}") from error


def read_llama(folder: Path, family: str, config: ModelConfig) -> Imported:
    model = read_model(folder, CLASSES[family], "a model", lambda name: not name.endswith("inv_freq"))
    weights = {
        ".".join(OUR_NAMES.get(word, word) for word in name.removeprefix("model.").split(".")): (
            _in_adjacent_pairs(weight, config) if name.split(".")[-2].startswith(("q_", "k_")) else weight
        )
        for name, weight in model.state_dict().items()
    }
    for name in [name for name in weights if ".q_proj." in name]:
        parts = [weights.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        weights[name.replace("q_proj", "qkv")] = torch.cat(parts)
    if config.tied_head and not torch.equal(weights.pop("head.weight"), weights["embedding.weight"]):
        raise UserError(
            f"{folder / 'config.json'} has tie_word_embeddings=true, but the head has its own weights. Set it to false."
        )
    return weights, config, model.config.vocab_size


def _in_adjacent_pairs(weight: Tensor, config: ModelConfig) -> Tensor:
    """transformers' rotation pairs the two halves of a head, and ours pairs neighbours."""
    return weight.unflatten(0, (-1, 2, config.head_size // 2)).transpose(1, 2).flatten(0, 2)
