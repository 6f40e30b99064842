"""A tokenizer and its chat template, as llama.cpp reads them from a GGUF file."""

import json
from typing import Any

from lm.console import warn
from lm.convert.exporting.chat_template import jinja_template
from lm.data.tokenizers.base import SPACE_MARK, Tokenizer
from lm.data.tokenizers.own import ModelProto, Piece
from lm.data.tokenizers.published import BYTE_PIECE, LibraryTokenizer
from lm.errors import UserError
from lm.inference.chat_roles import ChatRoles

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


def add_vocabulary(writer: Any, tokenizer: Tokenizer, roles: ChatRoles | None) -> list[str]:
    """Return the tokens' names."""
    if isinstance(tokenizer, LibraryTokenizer):
        names = _add_published(writer, tokenizer)
    else:
        names = _add_sentencepiece(writer, tokenizer)
    writer.add_token_list(names)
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


def splits_as_qwen(tokenizer: Tokenizer) -> bool:
    if not (isinstance(tokenizer, LibraryTokenizer) and tokenizer.is_byte_level):
        return False
    return _splitter(json.loads(tokenizer.backend.to_str())) == "qwen2"


def _add_sentencepiece(writer: Any, tokenizer: Tokenizer) -> list[str]:
    proto = ModelProto.FromString(tokenizer.serialized)
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    # llama.cpp looks for symbols in the raw text, before it marks the spaces.
    names = [p.piece.replace(SPACE_MARK, " ") if p.type == Piece.USER_DEFINED else p.piece for p in proto.pieces]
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
    writer.add_token_types([piece.type for piece in proto.pieces])
    writer.add_add_space_prefix(normalizer.add_dummy_prefix)
    writer.add_remove_extra_whitespaces(normalizer.remove_extra_whitespaces)
    writer.add_unk_token_id(trainer.unk_id)
    return names


def _add_published(writer: Any, tokenizer: LibraryTokenizer) -> list[str]:
    definition = json.loads(tokenizer.backend.to_str())
    names = [tokenizer.token_name(id) for id in range(tokenizer.vocab_size)]
    merges = definition["model"]["merges"]
    if tokenizer.is_byte_level:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter(definition))
        writer.add_token_merges([" ".join(pair) for pair in merges])
        if definition["normalizer"]:
            warn(NORMALISES)
    else:  # it joins the best-scoring piece first
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(name, len(merges))) for name in names])
        writer.add_add_space_prefix(tokenizer.token_bytes(tokenizer.encode("a")[0]).startswith(b" "))

    def kind(id: int, name: str) -> int:
        if not tokenizer.is_byte_level and BYTE_PIECE.fullmatch(name):
            return Piece.BYTE
        if added := tokenizer.added.get(id):
            return Piece.CONTROL if added.special else Piece.USER_DEFINED
        return Piece.NORMAL if name else Piece.UNUSED

    writer.add_token_types([kind(id, name) for id, name in enumerate(names)])
    return [name or f"[PAD{id}]" for id, name in enumerate(names)]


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
