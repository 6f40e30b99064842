"""Our tokenizers in the format of the `tokenizers` library, giving the same ids."""

import json
import re
from pathlib import Path
from typing import Any

from lm.console import warn
from lm.convert.exporting.chat_template import jinja_template
from lm.data.tokenizers.base import SPACE_MARK, Tokenizer
from lm.data.tokenizers.own import ModelProto, Piece
from lm.data.tokenizers.published import LibraryTokenizer
from lm.errors import import_extra
from lm.inference.chat_roles import ChatRoles, plain_start

# A chat template can only ask for a control token by spelling it, and ordinary text must not. So a chat model's
# control tokens end in this: a noncharacter, which Unicode reserves for such internal use.
CONTROL_MARK = "\ufdd0"
PROBES = "Some English.", "日本語の文。", "def f(x):\n\treturn x", *(f"a{' ' * count}b" for count in range(80))


def write_tokenizer(folder: Path, tokenizer: Tokenizer, roles: ChatRoles | None, context: int) -> None:
    library = import_extra("tokenizers", "hf")
    if isinstance(tokenizer, LibraryTokenizer):
        mark = ""
        converted = library.Tokenizer.from_str(tokenizer.backend.to_str())
    else:
        mark = CONTROL_MARK if tokenizer.roles else ""
        converted = _from_sentencepiece(library, ModelProto.FromString(tokenizer.serialized), mark)
    if any(converted.encode(text, add_special_tokens=False).ids != tokenizer.encode(text) for text in PROBES):
        warn("transformers will split some text into other tokens than lm does. See Token ids in docs/export.md.")
    names = [converted.id_to_token(id) for id in range(tokenizer.vocab_size)]

    # With add_special_tokens, a text starts as our prompts do.
    start = plain_start(tokenizer, roles)
    converted.post_processor = library.processors.TemplateProcessing(
        single="start $A",
        pair="start $A $B",
        special_tokens=[{"id": "start", "ids": start, "tokens": [names[id] for id in start]}],
    )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": names[tokenizer.bos_id],
        **dict.fromkeys(("eos_token", "pad_token"), names[tokenizer.eod_id]),
        "split_special_tokens": not tokenizer.roles,
        "padding_side": "left",
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    (folder / "tokenizer.json").write_text(converted.to_str(), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    if roles:
        template = jinja_template(tokenizer, roles, names, mark, marks_answers=True)
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def _from_sentencepiece(library: Any, proto: Any, mark: str) -> Any:
    # Pieces get real spaces, which leaves a literal U+2581 to byte fallback, as in our own encoding.
    names = [
        piece.piece + mark if piece.type in (Piece.CONTROL, Piece.UNKNOWN) else piece.piece.replace(SPACE_MARK, " ")
        for piece in proto.pieces
    ]

    def named(*kinds: int) -> list[str]:
        return [name for name, piece in zip(names, proto.pieces, strict=True) if piece.type in kinds]

    controls = named(Piece.CONTROL, Piece.UNKNOWN)
    split = library.pre_tokenizers.Split
    splits = [split(mark, "removed")] if mark else []
    spec = proto.trainer_spec
    if spec.model_type == spec.UNIGRAM:
        # SentencePiece ignores a symbol's stored score, and favours it by its length in bytes.
        scores = [
            0.1 * (len(piece.piece.encode()) - 1) if piece.type == Piece.USER_DEFINED else piece.score
            for piece in proto.pieces
        ]
        model = library.models.Unigram(list(zip(names, scores, strict=True)), spec.unk_id, spec.byte_fallback)
    else:
        model = _bpe(library, proto, names)
        if symbols := named(Piece.USER_DEFINED):
            longest_first = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
            splits.append(split(library.Regex(longest_first), "isolated"))
    splits.append(split(library.Regex(_name_openings([*controls, *named(Piece.BYTE)])), "merged_with_previous"))

    converted = library.Tokenizer(model)
    converted.normalizer = _normalizer(library, proto.normalizer_spec)
    converted.pre_tokenizer = library.pre_tokenizers.Sequence(splits)
    unprefix = [library.decoders.Strip(" ", left=1)] if proto.normalizer_spec.add_dummy_prefix else []
    converted.decoder = library.decoders.Sequence([library.decoders.ByteFallback(), library.decoders.Fuse(), *unprefix])
    converted.add_special_tokens(controls)
    return converted


def _name_openings(names: list[str]) -> str:
    """Return a pattern for the "<0" of "<0x41>" and the like.

    Cut there, text that spells such a name cannot match its token; and no learnt piece joins a sign to a letter.
    """
    parts = filter(None, (re.fullmatch("([^A-Za-z]+)([A-Za-z].*)", name) for name in names))
    return "|".join(f"{re.escape(part[1])}(?={re.escape(part[2])})" for part in parts) or "(?!)"


def _bpe(library: Any, proto: Any, names: list[str]) -> Any:
    """SentencePiece stores no merges: it joins any two pieces that make a third. Characters alone have none."""
    scores = {name: piece.score for name, piece in zip(names, proto.pieces, strict=True) if piece.type == Piece.NORMAL}
    merges = [
        (name[:cut], name[cut:])
        for name in sorted(scores, key=lambda name: -scores[name])
        for cut in reversed(range(1, len(name)))
        if name[:cut] in scores and name[cut:] in scores
    ]
    return library.models.BPE(
        {name: id for id, name in enumerate(names)},
        merges,
        unk_token=names[proto.trainer_spec.unk_id],
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
        ignore_merges=any(piece.type == Piece.USER_DEFINED for piece in proto.pieces),  # no merges lead to a symbol
    )


def _normalizer(library: Any, spec: Any) -> Any:
    """Convert the normalizer. Ours change nothing, but a tokenizer from elsewhere may."""
    normalizers = library.normalizers
    steps = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(library.Regex(" {2,}"), " "), normalizers.Replace(library.Regex(r"\A | \z"), "")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
    return normalizers.Sequence(steps)
