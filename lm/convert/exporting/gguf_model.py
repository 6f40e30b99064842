"""An fp32 GGUF file for llama.cpp, with a Modelfile that no version of Ollama which would garble it accepts."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lm.convert import architectures as stock
from lm.convert.exporting.chat_template import ollama_template
from lm.convert.exporting.gguf_tokenizer import add_vocabulary, splits_as_qwen
from lm.convert.exporting.targets import Export
from lm.data.tokenizers.base import Tokenizer
from lm.errors import UserError, import_extra
from lm.inference.chat_roles import ChatRoles
from lm.inference.sampling import Sampling
from lm.model.config import ModelConfig
from lm.model.transformer import Transformer

GGUF_FILE = "model.gguf"
SAMPLING = Sampling()  # lm's defaults become those of the export
# Ollama stores REQUIRES and never checks it, but it does refuse a parameter that it does not know. This one came with
# 0.30.0, and does nothing without a draft model.
ONLY_FROM_0_30 = [
    "REQUIRES 0.30.0",
    "# Earlier versions garble this model. They do not know the next parameter, and so stop here. Upgrade Ollama.",
    "PARAMETER draft_num_predict 0",
]


def write(export: Export) -> list[str]:
    names = write_gguf(export.draft, export.model, export.tokenizer, export.roles)
    mode = "--jinja" if export.roles else '--prompt "The"'
    usage = f"Wrote {export.out}. Try: llama-completion --model {shlex.quote(str(export.out / GGUF_FILE))} {mode}"
    return [usage, *_write_modelfile(export, names)]


def write_gguf(folder: Path, model: Transformer, tokenizer: Tokenizer, roles: ChatRoles | None = None) -> list[str]:
    """Return the tokens' names."""
    _require_expressible(model.config)
    gguf = import_extra("gguf", "gguf")
    config = model.config
    arch = "gemma4" if config.arch == "gemma" else stock.llama_family(config).lower()
    writer = gguf.GGUFWriter(folder / GGUF_FILE, arch)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    _add_shape(writer, model)
    writer.add_float32("general.sampling.temp", SAMPLING.temperature)
    writer.add_int32("general.sampling.top_k", SAMPLING.top_k)
    writer.add_float32("general.sampling.top_p", SAMPLING.top_p)
    writer.add_float32("general.sampling.min_p", SAMPLING.min_p)
    names = add_vocabulary(writer, tokenizer, roles)
    tensors = {}
    if config.arch == "gemma":
        _, weights = stock.as_gemma(model)
        tensors["rope_freqs.weight"] = torch.ones(config.head_size // 2)
    else:  # llama.cpp turns adjacent pairs for Llama, as we do, and halves for Qwen3
        _, weights = stock.as_llama(model, rotate_halves=config.qk_norm)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], config.n_layers)
    for name, weight in weights.items():
        if "layer_scalar" not in name:
            tensors[name_map.get_name(name, (".weight", ".bias"))] = weight
    if banned := tokenizer.placeholder_ids:
        tensors["output.weight"] = _head_without(banned, tensors.get("output.weight", tensors["token_embd.weight"]))
    for name, weight in tensors.items():
        writer.add_tensor(name, weight.float().contiguous().numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
    return names


def _require_expressible(config: ModelConfig) -> None:
    hint = "Export it with --to hf."
    if config.ple and config.arch != "gemma":
        raise UserError(
            f"llama.cpp runs model.ple=true only in the gemma family, and this has model.arch={config.arch}. "
            "Train it with model/arch=gemma, or export this one with --to hf."
        )
    if config.arch == "gpt2":
        raise UserError(f"GGUF export is for the llama and gemma families, and this has model.arch=gpt2. {hint}")
    if config.arch == "gemma" and config.n_layers == 1:
        raise UserError(f"llama.cpp needs two layers in the gemma family, and this has model.n_layers=1. {hint}")
    # The document mask changes nothing within one document, and generation stops at its end.
    if obstacle := stock.obstacle(replace(config, doc_mask=False)):
        raise UserError(f"llama.cpp has no architecture that computes this model's {obstacle}. {hint}")


def _add_shape(writer: Any, model: Transformer) -> None:
    config = model.config
    writer.add_vocab_size(model.vocab_size)
    writer.add_block_count(config.n_layers)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.d_model)
    writer.add_feed_forward_length(config.ff_width)
    writer.add_head_count(config.n_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_base)
    writer.add_layer_norm_rms_eps(model.norm.eps)
    if config.arch == "gemma":
        writer.add_embedding_length_per_layer_input(config.d_ple if config.ple else 0)
        # llama.cpp needs a layer with a sliding window. One as long as the context hides nothing.
        writer.add_sliding_window_pattern([layer == 0 for layer in range(config.n_layers)])
        writer.add_sliding_window(config.context)
        writer.add_key_length_swa(config.head_size)
        writer.add_value_length_swa(config.head_size)
        writer.add_rope_dimension_count_swa(config.head_size)
        writer.add_rope_freq_base_swa(config.rope_base)


def _head_without(banned: list[int], head: Tensor) -> Tensor:
    """A GGUF file cannot ban a token, so each of these gets the mean of the half of the rows that are most alike.

    Those are of rare or unused tokens. Whatever the text, about half of them score above their mean, which keeps it
    out of the 40 likeliest that the file's top_k allows.
    """
    distances = (head - head.median(0).values).norm(dim=1)
    head = head.clone()  # a tied head is also the embedding, which must still read them
    head[banned] = head[distances <= distances.median()].mean(0)
    return head


def _write_modelfile(export: Export, names: Sequence[str]) -> list[str]:
    """Return what an Ollama user must know."""
    config = export.model.config
    if config.arch == "gemma":  # it writes the published Gemma's chat format for all such, whatever their TEMPLATE
        return ["There is no Modelfile, since Ollama cannot run lm's gemma family."]
    parameters = {
        "num_ctx": config.context,
        "num_predict": SAMPLING.max_new_tokens,
        "temperature": SAMPLING.temperature,
        "top_k": SAMPLING.top_k,
        "top_p": SAMPLING.top_p,
        "repeat_penalty": SAMPLING.repetition_penalty,
    }
    template = ollama_template(export.tokenizer, export.roles, names) if export.roles else "{{ .Prompt }}"
    lines = [f"FROM ./{GGUF_FILE}", f'TEMPLATE """{template}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    notes = []
    # Earlier versions run Qwen3's architecture on an engine of their own, which assumes Qwen3's tokenizer.
    if config.qk_norm and not splits_as_qwen(export.tokenizer):
        lines += ONLY_FROM_0_30
        notes.append("The Modelfile needs Ollama 0.30 or later. Earlier versions refuse it with 'unknown parameter'.")
    (export.draft / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return notes
