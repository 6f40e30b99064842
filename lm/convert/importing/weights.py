"""Reading settings and weights: of the original micro and GPT, and of transformers' Llama, Qwen3 and GPT-2."""

import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lm.convert.architectures import LLAMA_NAMES
from lm.convert.importing.hub import reading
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


LLAMA_CLASSES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
OUR_NAMES = {theirs: ours for ours, theirs in LLAMA_NAMES.items()} | {"lm_head": "head"}
GPT2_ACTIVATIONS = {"gelu": "gelu"} | dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh")
GPT2_SUPPORTED: dict[str, Any] = {
    "activation_function": GPT2_ACTIVATIONS,
    "layer_norm_epsilon": [1e-5],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
}


def read_llama_config(folder: Path, stored: Mapping[str, Any]) -> ModelConfig:
    """`stored` is config.json. What lm would compute differently is refused, before any weight is needed."""
    class_name = LLAMA_CLASSES[stored["model_type"]]
    path = folder / "config.json"

    def need(holds: object, setting: str, reason: str) -> None:
        if not holds:
            raise UserError(f"{path} has {setting}, and lm {reason}. Choose a model without it.")

    need(not stored.get("quantization_config"), "quantization_config", "reads only unquantized weights")
    need("AutoModelForCausalLM" not in (stored.get("auto_map") or ()), "auto_map", "never runs a model's own code")
    for name in stored.get("architectures") or ():
        need(name.lower() == class_name.lower(), f"architectures={name}", f"reads only {class_name}")
    need(not stored.get("rope_interleaved"), "rope_interleaved=true", "follows transformers, which ignores it")
    with reading(folder, "a config.json") as transformers:
        theirs = getattr(transformers, class_name).config_class.from_pretrained(folder)
    rope = theirs.rope_parameters
    need(rope["rope_type"] == "default", f"rope_scaling of type {rope['rope_type']}", "has no scaled rotary positions")
    turned = rope.get("partial_rotary_factor", 1)
    need(turned == 1, f"partial_rotary_factor={turned}", "turns the whole of each head")
    need(theirs.hidden_act in ("silu", "swish"), f"hidden_act={theirs.hidden_act}", "reads only silu")
    layers = set(getattr(theirs, "layer_types", None) or ())
    need(layers <= {"full_attention"}, f"sliding_window={stored.get('sliding_window')}", "has only full attention")
    bias = theirs.attention_bias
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
            qk_norm=stored["model_type"] == "qwen3",
            rope_base=float(rope["rope_theta"]),
            norm_eps=theirs.rms_norm_eps,
            tied_head=theirs.tie_word_embeddings,
            dropout=0.0,
            attn_dropout=float(theirs.attention_dropout),
        )
    except UserError as error:
        raise UserError(f"{path} describes a model that lm cannot build. {error}") from error


def read_llama(folder: Path, family: str, config: ModelConfig) -> Imported:
    model = _read_model(folder, LLAMA_CLASSES[family], "a model", lambda name: not name.endswith("inv_freq"))
    weights = {}
    for name, weight in model.state_dict().items():
        words = [OUR_NAMES.get(word, word) for word in name.removeprefix("model.").split(".")]
        if words[-2].startswith(("q_", "k_")):  # their rotation pairs the two halves of a head, and ours neighbours
            weight = weight.unflatten(0, (-1, 2, config.head_size // 2)).transpose(1, 2).flatten(0, 2)
        weights[".".join(words)] = weight
    for name in [name for name in weights if ".q_proj." in name]:
        parts = [weights.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        weights[name.replace("q_proj", "qkv")] = torch.cat(parts)
    if config.tied_head and not torch.equal(weights.pop("head.weight"), weights["embedding.weight"]):
        raise UserError(
            f"{folder / 'config.json'} has tie_word_embeddings=true, but the head has its own weights. Set it to false."
        )
    return weights, config, model.config.vocab_size


def read_gpt2(folder: Path) -> Imported:
    model = _read_model(folder, "GPT2LMHeadModel", "a GPT-2 model", is_weight=lambda name: ".mlp." in name)
    theirs = model.config
    for name, values in GPT2_SUPPORTED.items():
        if (value := getattr(theirs, name)) not in values:
            choices = " or ".join(map(str, values))
            raise UserError(f"{folder / 'config.json'} has {name}={value}. lm reads only GPT-2 models with {choices}.")
    if not torch.equal(model.lm_head.weight, model.transformer.wte.weight):
        raise UserError(f"The output head in {folder} is not its embedding. lm reads only models that tie the two.")
    config = ModelConfig(
        arch="gpt2",
        n_layers=theirs.n_layer,
        d_model=theirs.n_embd,
        n_heads=theirs.n_head,
        d_ff=theirs.n_inner,
        context=theirs.n_positions,
        activation=GPT2_ACTIVATIONS[theirs.activation_function],
        dropout=theirs.resid_pdrop,
        attn_dropout=theirs.attn_pdrop,
    )
    weights = {
        name: weight.T if name.startswith("blocks.") and weight.dim() == 2 else weight  # stored as (in, out)
        for name, weight in rename_weights(model.state_dict()).items()
    }
    return weights, config, theirs.vocab_size


def _read_model(folder: Path, class_name: str, what: str, is_weight: Callable[[str], bool]) -> Any:
    """Load it in fp32, with every weight accounted for. `is_weight` tells a tensor that must not be left over."""
    with reading(folder, what) as transformers:
        model, report = getattr(transformers, class_name).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
        )
    spare = filter(is_weight, report["unexpected_keys"])
    if unread := [*report["missing_keys"], *spare, *(name for name, *_ in report["mismatched_keys"])]:
        raise UserError(f"The weights in {folder} do not fit its config.json at {min(unread)}. Get the model again.")
    return model
