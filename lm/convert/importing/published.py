"""Reading a model that transformers saved: onto lm's own blocks where they compute the same, or else as it is."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lm.console import warn
from lm.convert.architectures import LLAMA_NAMES, renamed
from lm.convert.importing.hub import reading
from lm.convert.importing.weights import rename_weights
from lm.errors import UserError
from lm.ideas.faults import suits_the_cache
from lm.ideas.probe import Probe, relative_error
from lm.model.config import LARGEST, ModelConfig
from lm.model.init import model_with
from lm.model.published import PublishedModel, without_code
from lm.model.transformer import Transformer

OUR_NAMES = {theirs: ours for ours, theirs in LLAMA_NAMES.items()} | {"lm_head": "head"}
USUAL_CONTEXT = 2048  # for a model that names none
COMPARED_TOKENS = 32
ROUNDING = 1e-4  # the largest error that is allowed, as a share of the largest logit

Converted = tuple[dict[str, Tensor], ModelConfig]


def read_settings(folder: Path) -> tuple[Any, ModelConfig]:
    """Return transformers' config and the shape that it gives. What lm cannot run is refused before any download."""
    path = folder / "config.json"
    with reading(folder, "a config.json") as transformers:
        stored = json.loads(path.read_bytes(), object_hook=without_code)
        family = stored["model_type"]
        built_in = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        faults = {
            "quantization_config, and lm reads only unquantized weights": stored.get("quantization_config"),
            f"model_type={family}, which is not a causal language model that transformers has built in. lm never runs "
            "a model's own code": family not in built_in,
            "rope_interleaved=true, which transformers ignores": stored.get("rope_interleaved"),
        }
        for name in stored.get("architectures") or ():
            faults[f"architectures={name}, which writes no text"] = not re.search("CausalLM|LMHead|Generation", name)
        if fault := next(filter(faults.get, faults), None):
            raise UserError(f"{path} has {fault}. Choose another model.")
        if b'"AutoModelForCausalLM"' in path.read_bytes():
            warn(f"{path} names code of its own, which lm never runs. It uses transformers' {family} in its place.")
        theirs = transformers.AutoConfig.for_model(**stored)
        text = theirs.get_text_config()
        shape = ModelConfig(
            n_layers=text.num_hidden_layers,
            d_model=text.hidden_size,
            n_heads=1,
            context=min(getattr(text, "max_position_embeddings", None) or USUAL_CONTEXT, LARGEST["context"]),
            dropout=0.0,
        )
    return theirs, shape


@torch.no_grad()
def read_model(folder: Path, settings: Any, shape: ModelConfig) -> Transformer:
    """Read it in fp32, with every weight accounted for, and check that lm gives the logits that transformers does."""
    with reading(folder, "a model") as transformers:
        theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            config=settings,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        spare = [name for name in report["unexpected_keys"] if name.endswith("weight")]
        if unread := [*report["missing_keys"], *spare, *(name for name, *_ in report["mismatched_keys"])]:
            raise UserError(f"The weights in {folder} do not fit its config.json at {min(unread)}. Get it again.")
        vocab_size = settings.get_text_config().vocab_size
        length = min(COMPARED_TOKENS, shape.context)
        ids = torch.randint(vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
        # lm is given one token less, which shows up a model that looks ahead.
        expected = theirs(ids, use_cache=False).logits[:, :-1]
        for convert in CONVERTERS.get(settings.model_type, _as_it_is), _as_it_is:
            with suppress(AttributeError, KeyError, RuntimeError, TypeError, UserError):
                model = model_with(*convert(theirs, shape), vocab_size).eval()
                prediction = model.predict(ids[:, :-1])
                if relative_error(expected, prediction.logits()) <= ROUNDING:
                    return _measured(model, prediction.hidden, length) if isinstance(model, PublishedModel) else model
    raise UserError(
        f"lm cannot reproduce the logits that transformers computes for {folder}, or the model sees later tokens. "
        "Choose another model."
    )


def _measured(model: PublishedModel, hidden: Tensor, length: int) -> PublishedModel:
    """Find out whether its head is one matrix and whether it works with lm's cache, and store that in its config."""
    large = 100 * hidden  # A soft cap would hardly change small logits.
    model.facts["plain_head"] = large.size(2) == model.head.in_features and model.logits(large).equal(model.head(large))
    model.facts["cacheable"] = suits_the_cache(Probe(model.requires_grad_(False), length))
    model.config = replace(model.config, published=json.dumps(model.facts))
    return model


def _as_it_is(theirs: Any, shape: ModelConfig) -> Converted:
    published = json.dumps({"config": json.loads(theirs.config.to_json_string())})
    config = replace(shape, arch="transformers", published=published)
    text = theirs.config.get_text_config()
    with suppress(AttributeError, TypeError, UserError):  # these only describe it, and not every family has them
        config = replace(config, n_heads=text.num_attention_heads, d_ff=text.intermediate_size)
    return theirs.state_dict(prefix="network."), config


def _from_llama(model: Any, shape: ModelConfig) -> Converted:
    theirs = model.config
    # These act only far into a text, where the logits are not compared.
    if theirs.rope_parameters["rope_type"] != "default" or "sliding_attention" in getattr(theirs, "layer_types", ()):
        raise UserError("lm's blocks have neither scaled positions nor a sliding window.")
    config = replace(
        shape,
        n_heads=theirs.num_attention_heads,
        n_kv_heads=theirs.num_key_value_heads,
        head_dim=theirs.head_dim,
        d_ff=theirs.intermediate_size,
        bias=theirs.attention_bias,
        qk_norm=theirs.model_type == "qwen3",
        rope_base=float(theirs.rope_parameters["rope_theta"]),
        norm_eps=theirs.rms_norm_eps,
        tied_head=theirs.tie_word_embeddings,
        attn_dropout=float(theirs.attention_dropout),
    )
    weights = {}
    for name, weight in model.named_parameters():
        if ".q_" in name or ".k_" in name:  # their rotation pairs the two halves of a head, and ours neighbours
            weight = weight.unflatten(0, (-1, 2, config.head_size // 2)).transpose(1, 2).flatten(0, 2)
        weights[renamed(name.removeprefix("model."), OUR_NAMES)] = weight
    for name in [name for name in weights if ".q_proj." in name]:
        parts = [weights.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        weights[name.replace("q_proj", "qkv")] = torch.cat(parts)
    return weights, config


def _from_gpt2(model: Any, shape: ModelConfig) -> Converted:
    theirs = model.config
    config = replace(
        shape,
        arch="gpt2",
        n_heads=theirs.n_head,
        d_ff=theirs.n_inner,
        activation="gelu" if theirs.activation_function == "gelu" else "gelu_tanh",
        dropout=theirs.resid_pdrop,
        attn_dropout=theirs.attn_pdrop,
    )
    weights = {
        name: weight.T if name.startswith("blocks.") and weight.dim() == 2 else weight  # stored as (in, out)
        for name, weight in rename_weights(model.state_dict()).items()
    }
    return weights, config


CONVERTERS = {"llama": _from_llama, "qwen3": _from_llama, "gpt2": _from_gpt2}
