"""An fp32 GGUF file for llama.cpp."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lm.convert import architectures as stock
from lm.convert.exporting.gguf_tokenizer import add_vocabulary
from lm.convert.exporting.modelfile import write_modelfile
from lm.data.tokenizers.base import Tokenizer
from lm.errors import UserError, import_extra
from lm.inference.chat_roles import ChatRoles
from lm.inference.sampling import Sampling
from lm.model.config import ModelConfig
from lm.model.transformer import Transformer

GGUF_FILE = "model.gguf"


def write_gguf(folder: Path, model: Transformer, tokenizer: Tokenizer, roles: ChatRoles | None = None) -> None:
    _require_expressible(model.config)
    gguf = import_extra("gguf", "gguf")
    config = model.config
    arch = "gemma4" if config.arch == "gemma" else "qwen3" if config.qk_norm else "llama"
    writer = gguf.GGUFWriter(folder / GGUF_FILE, arch)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    _add_shape(writer, model)
    if config.arch == "gemma":
        _add_gemma_shape(writer, config)
    _add_sampling(writer, Sampling())
    names = add_vocabulary(writer, tokenizer, roles)
    for name, weight in _tensors(model, gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], config.n_layers)):
        writer.add_tensor(name, weight.float().contiguous().numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
    write_modelfile(folder / GGUF_FILE, config, tokenizer, roles, names)


def _require_expressible(config: ModelConfig) -> None:
    cure = "Export it with --to hf."
    if config.ple and config.arch != "gemma":
        raise UserError(
            f"llama.cpp runs model.ple=true only in the gemma family, and this has model.arch={config.arch}. "
            "Train it with model/arch=gemma, or export this one with --to hf."
        )
    if config.arch == "gpt2":
        raise UserError(f"GGUF export is for the llama and gemma families, and this has model.arch=gpt2. {cure}")
    if config.arch == "gemma" and config.n_layers == 1:
        raise UserError(f"llama.cpp needs two layers in the gemma family, and this has model.n_layers=1. {cure}")
    # The document mask changes nothing within one document, and generation stops at its end.
    if obstacle := stock.obstacle(replace(config, doc_mask=False)):
        raise UserError(f"llama.cpp has no architecture that computes this model's {obstacle}. {cure}")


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


def _add_gemma_shape(writer: Any, config: ModelConfig) -> None:
    writer.add_embedding_length_per_layer_input(config.d_ple if config.ple else 0)
    # llama.cpp needs a layer with a sliding window. One as long as the context hides nothing.
    writer.add_sliding_window_pattern([layer == 0 for layer in range(config.n_layers)])
    writer.add_sliding_window(config.context)
    writer.add_key_length_swa(config.head_size)
    writer.add_value_length_swa(config.head_size)
    writer.add_rope_dimension_count_swa(config.head_size)
    writer.add_rope_freq_base_swa(config.rope_base)


def _tensors(model: Transformer, names: Any) -> Iterator[tuple[str, Tensor]]:
    config = model.config
    if config.arch == "gemma":
        weights = {name: weight for name, weight in stock.gemma_weights(model).items() if "layer_scalar" not in name}
        yield "rope_freqs.weight", torch.ones(config.head_size // 2)
    else:  # llama.cpp turns adjacent pairs for Llama, as we do, and halves for Qwen3
        weights = stock.llama_weights(model, rotate_halves=config.qk_norm)
    for name, weight in weights.items():
        yield names.get_name(name, (".weight", ".bias")), weight


def _add_sampling(writer: Any, sampling: Sampling) -> None:
    writer.add_float32("general.sampling.temp", sampling.temperature)
    writer.add_int32("general.sampling.top_k", sampling.top_k)
    writer.add_float32("general.sampling.top_p", sampling.top_p)
    writer.add_float32("general.sampling.min_p", sampling.min_p)
