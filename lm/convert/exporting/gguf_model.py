"""An fp32 GGUF file for llama.cpp, with its tokenizer, and a Modelfile that only a suitable Ollama accepts."""

import functools
import json
import shlex
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lm.console import warn
from lm.convert import architectures
from lm.convert.exporting import hf_model
from lm.convert.exporting.chat_template import jinja_template, ollama_template
from lm.convert.exporting.targets import Export
from lm.data.tokenizers.base import SPACE_MARK, Tokenizer
from lm.data.tokenizers.own import ModelProto, Piece
from lm.data.tokenizers.published import BYTE_PIECE, PublishedTokenizer
from lm.errors import UserError, import_extra
from lm.inference.chat_roles import ChatRoles
from lm.inference.generation import Sampling
from lm.model.transformer import Transformer

NORMALISES = "This tokenizer normalises text and llama.cpp will not, so some prompts get other tokens there."
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|NUMBER| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has its ways to split text into words built in, by name. True: a word that is a token is never merged.
SPLITTERS = {
    (("GPT-2's words",), False): "gpt-2",
    (("single digits", "GPT-2's words"), False): "smollm",
    ((_WORDS.replace("NUMBER", r"\p{N}"),), False): "qwen2",
    ((_WORDS.replace("NUMBER", r"\p{N}{1,3}"),), True): "llama-bpe",
}


def _add_vocabulary(writer: Any, tokenizer: Tokenizer, roles: ChatRoles | None) -> list[str]:
    """Return the tokens' names."""
    proto = _as_sentencepiece(tokenizer)
    # llama.cpp looks for symbols in the raw text, before it marks the spaces.
    names = [p.piece.replace(SPACE_MARK, " ") if p.type == Piece.USER_DEFINED else p.piece for p in proto.pieces]
    if tokenizer.is_byte_level:
        definition = _definition(tokenizer)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter(definition))
        writer.add_token_merges([" ".join(pair) for pair in definition["model"]["merges"]])
        if definition["normalizer"]:
            warn(NORMALISES)
    else:
        _add_sentencepiece(writer, proto)
    writer.add_token_list(names)
    writer.add_token_types([piece.type for piece in proto.pieces])
    writer.add_bos_token_id(tokenizer.bos_id)
    writer.add_eos_token_id(tokenizer.eod_id)
    writer.add_pad_token_id(tokenizer.eod_id)
    writer.add_add_bos_token(bool(tokenizer.prompt_start))
    writer.add_add_eos_token(False)
    if tokenizer.end_of_turn_id is not None:
        writer.add_eot_token_id(tokenizer.end_of_turn_id)
    if roles:
        writer.add_chat_template(jinja_template(tokenizer, roles, names))
    return names


def _add_sentencepiece(writer: Any, proto: Any) -> None:
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type == trainer.UNIGRAM:
        writer.add_tokenizer_model("t5")
        if normalizer.precompiled_charsmap:
            writer.add_precompiled_charsmap(normalizer.precompiled_charsmap)
        if trainer.byte_fallback:
            warn("llama.cpp's unigram tokenizer has no byte fallback: it reads a character with no token as <unk>.")
    elif not trainer.byte_fallback:
        raise UserError("llama.cpp needs byte fallback, which this model's tokenizer lacks. Export it with --to hf.")
    else:
        writer.add_tokenizer_model("llama")
        if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces:
            warn(NORMALISES)
    writer.add_token_scores([piece.score for piece in proto.pieces])
    writer.add_add_space_prefix(normalizer.add_dummy_prefix)
    writer.add_remove_extra_whitespaces(normalizer.remove_extra_whitespaces)
    writer.add_unk_token_id(trainer.unk_id)


def _as_sentencepiece(tokenizer: Tokenizer) -> Any:
    """Describe any tokenizer as SentencePiece does, which joins the best-scoring piece first."""
    if not isinstance(tokenizer, PublishedTokenizer):
        return ModelProto.FromString(tokenizer.serialized)
    model = _definition(tokenizer)["model"]
    if model["type"] != "BPE":
        raise UserError("llama.cpp would split text in other ways than this tokenizer does. Export it with --to hf.")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    has_prefix = tokenizer.token_bytes(tokenizer.encode("a")[0]).startswith(b" ")
    proto = ModelProto(
        trainer_spec={"model_type": "BPE", "byte_fallback": model["byte_fallback"]},
        normalizer_spec={"add_dummy_prefix": has_prefix, "remove_extra_whitespaces": False},
    )
    for id in range(tokenizer.vocab_size):
        name = tokenizer.token_name(id)
        kind = Piece.NORMAL if name else Piece.UNUSED
        if model["byte_fallback"] and BYTE_PIECE.fullmatch(name):
            kind = Piece.BYTE
        elif name == model["unk_token"]:
            kind = Piece.UNKNOWN
            proto.trainer_spec.unk_id = id
        elif added := tokenizer.added.get(id):
            kind = Piece.CONTROL if added.special else Piece.USER_DEFINED
        proto.pieces.add(piece=name or f"[PAD{id}]", score=-ranks.get(name, len(model["merges"])), type=kind)
    return proto


@functools.lru_cache(1)  # A published tokenizer's JSON can have tens of megabytes.
def _definition(tokenizer: Any) -> dict[str, Any]:
    return json.loads(tokenizer.backend.to_str())


def _splitter(definition: dict[str, Any]) -> str:
    whole = definition["pre_tokenizer"] or {}
    steps = []
    for step in whole.get("pretokenizers", [whole]):
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                if step["use_regex"]:
                    steps.append("GPT-2's words")
            case {"type": "Digits", "individual_digits": True}:
                steps.append("single digits")
            case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}:
                steps.append(pattern)
            case _:
                steps.append("another")
    if name := SPLITTERS.get((tuple(steps), definition["model"]["ignore_merges"])):
        return name
    raise UserError(
        "This tokenizer's pre_tokenizer is not that of GPT-2, SmolLM, Qwen or Llama 3, so llama.cpp would split text "
        "differently. Export it with --to hf."
    )


GGUF_FILE = "model.gguf"
# Ollama stores REQUIRES and never checks it, but it does refuse a parameter that it does not know. This one came with
# 0.30.0, and does nothing without a draft model.
ONLY_FROM_0_30 = [
    "REQUIRES 0.30.0",
    "# Earlier versions garble this model. They do not know the next parameter, and so stop here. Upgrade Ollama.",
    "PARAMETER draft_num_predict 0",
]


def write(export: Export) -> list[str]:
    model = export.model
    tokenizer = export.tokenizer
    # The document mask changes nothing within one document, and generation stops at its end.
    model.config = replace(model.config, doc_mask=False)
    config = model.config
    needs_converter = isinstance(tokenizer, PublishedTokenizer) and config.arch in ("gpt2", "transformers")
    obstacle = architectures.unsupported_setting(config)
    if config.arch == "gpt2" and not needs_converter:
        obstacle = "model.arch=gpt2"
    if config.arch == "gemma" and config.n_layers == 1:
        obstacle = "model.n_layers=1 in the gemma family"
    if obstacle:
        hint = "Train it with model/arch=gemma, or export" if "model.ple=" in obstacle else "Export"
        raise UserError(f"llama.cpp has no architecture that computes this model's {obstacle}. {hint} it with --to hf.")
    if banned := tokenizer.banned_in_exports:
        _ban(banned, model)
    file = shlex.quote(str(export.out / GGUF_FILE))
    usage = f"llama-completion --model {file} " + ("--jinja" if export.roles else '--prompt "The"')
    if needs_converter:
        names = _write_for_converter(export, tokenizer)
        notes = [
            f"Wrote {export.out}, without {GGUF_FILE}. Make that with the converter in llama.cpp's source, and try it:",
            f"  python convert_hf_to_gguf.py {shlex.quote(str(export.out))} --outtype f32 --outfile {file}",
            f"  {usage}",
        ]
    else:
        names = write_gguf(export.draft, model, tokenizer, export.roles)
        notes = [f"Wrote {export.out}. Try: {usage}"]
    return notes + _write_modelfile(export, names)


def _write_for_converter(export: Export, tokenizer: Any) -> list[str]:
    """llama.cpp's converter knows a tokenizer by the ids that it gives, or else from a SentencePiece model."""
    proto = _as_sentencepiece(tokenizer)
    hf_model.write(export)
    tokenizer.backend.save(str(export.draft / "tokenizer.json"))
    if not tokenizer.is_byte_level:
        (export.draft / "tokenizer.model").write_bytes(proto.SerializeToString())
    return [piece.piece for piece in proto.pieces]


def write_gguf(folder: Path, model: Transformer, tokenizer: Tokenizer, roles: ChatRoles | None = None) -> list[str]:
    """Return the tokens' names."""
    gguf = import_extra("gguf", "gguf")
    config = model.config
    arch = "gemma4" if config.arch == "gemma" else "qwen3" if config.qk_norm else "llama"
    writer = gguf.GGUFWriter(folder / GGUF_FILE, arch)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    _add_shape(writer, model)
    writer.add_sampling_temp(Sampling.temperature)
    writer.add_sampling_top_k(Sampling.top_k)
    writer.add_sampling_top_p(Sampling.top_p)
    writer.add_sampling_min_p(Sampling.min_p)
    names = _add_vocabulary(writer, tokenizer, roles)
    # llama.cpp turns adjacent pairs for Llama, as we do, and halves for Qwen3.
    _, weights = (
        architectures.as_gemma(model)
        if arch == "gemma4"
        else architectures.as_llama(model, rotate_halves=config.qk_norm)
    )
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], config.n_layers)
    for name, weight in weights.items():
        if "layer_scalar" not in name:
            writer.add_tensor(name_map.get_name(name, (".weight", ".bias")), weight.float().contiguous().numpy())
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return names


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
        writer.add_tensor("rope_freqs.weight", torch.ones(config.head_size // 2).numpy())


def _ban(banned: list[int], model: Transformer) -> None:
    """Keep these tokens from being written, although a GGUF file has no way to ban a token.

    Each one's row of the head becomes the mean of the most typical half of the rows, which belong to rare tokens.
    About half of those always score above their mean, so a banned token is never among the file's top_k of 40.
    """
    head = model.head.weight.clone()  # a tied head is also the embedding, which must still read them
    distances = (head - head.median(0).values).norm(dim=1)
    head[banned] = head[distances <= distances.median()].mean(0)
    model.head.weight = torch.nn.Parameter(head)
    model.config.tied_head = False


def _write_modelfile(export: Export, names: Sequence[str]) -> list[str]:
    """Return what an Ollama user must know."""
    config = export.model.config
    if config.arch == "gemma":  # Ollama would use the published Gemma's chat format, whatever the TEMPLATE.
        return ["There is no Modelfile, since Ollama cannot run lm's gemma family."]
    parameters = {
        "num_ctx": config.context,
        "num_predict": Sampling.max_new_tokens,
        "temperature": Sampling.temperature,
        "top_k": Sampling.top_k,
        "top_p": Sampling.top_p,
        "repeat_penalty": Sampling.repetition_penalty,
    }
    template = ollama_template(export.tokenizer, export.roles, names) if export.roles else "{{ .Prompt }}"
    lines = [f"FROM ./{GGUF_FILE}", f'TEMPLATE """{template}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    notes = []
    # Earlier versions run Qwen3's architecture on an engine of their own, which assumes Qwen3's tokenizer.
    if config.qk_norm and not (export.tokenizer.is_byte_level and _splitter(_definition(export.tokenizer)) == "qwen2"):
        lines += ONLY_FROM_0_30
        notes.append("The Modelfile needs Ollama 0.30 or later. Earlier versions refuse it with 'unknown parameter'.")
    (export.draft / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return notes
