"""Reading GPT-2, and models trained from it, as transformers stores them."""

from pathlib import Path
from typing import Any

import torch

from lm.convert.importing.hub import read_model, reading
from lm.convert.importing.originals import Imported, rename_weights
from lm.data.tokenizers.own import ByteBpeTokenizer, Tokenizer
from lm.errors import UserError
from lm.model.config import ModelConfig

ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
SUPPORTED: dict[str, Any] = {
    "activation_function": ACTIVATIONS,
    "layer_norm_epsilon": [1e-5],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
}


def read_gpt2(folder: Path) -> Imported:
    model = read_model(folder, "GPT2LMHeadModel", "a GPT-2 model", is_weight=lambda name: ".mlp." in name)
    theirs = model.config
    for name, values in SUPPORTED.items():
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
        activation=ACTIVATIONS[theirs.activation_function],
        dropout=theirs.resid_pdrop,
        attn_dropout=theirs.attn_pdrop,
    )
    weights = {
        name: weight.T if name.startswith("blocks.") and weight.dim() == 2 else weight  # stored as (in, out)
        for name, weight in rename_weights(model.state_dict()).items()
    }
    return weights, config, theirs.vocab_size


def read_gpt2_tokenizer(folder: Path) -> Tokenizer:
    cure = "Copy the model's tokenizer files there, or give its SentencePiece model with --tokenizer FILE."
    if not any((folder / name).is_file() for name in ("tokenizer.json", "merges.txt")):
        raise UserError(f"{folder} has no tokenizer.json, nor vocab.json and merges.txt. {cure}")
    with reading(folder, "a tokenizer") as transformers:
        backend = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    if type(backend.decoder).__name__ != "ByteLevel" or backend.token_to_id("<|endoftext|>") is None:
        raise UserError(f"The tokenizer in {folder} is not of GPT-2's kind, bytes with <|endoftext|>. {cure}")
    return ByteBpeTokenizer(backend.to_str().encode())
