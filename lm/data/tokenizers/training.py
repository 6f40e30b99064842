"""Trains a lossless SentencePiece model; the same text always gives the same file."""

import io
import re
from collections.abc import Iterable
from typing import Any

from sentencepiece import SentencePieceTrainer

from lm.console import progress
from lm.data.config import TokenizerConfig
from lm.data.reading.passages import Passage, cut
from lm.data.tokenizers.base import END_OF_TURN, SPACE_MARK, role_piece
from lm.data.tokenizers.own import ModelProto, SentencePieceTokenizer
from lm.errors import UserError, require

SAMPLE_BYTES = 8_000_000
SENTENCE_CHARACTERS = 1000  # SentencePiece skips sentences over 4,192 bytes
BUILT_IN_PIECES = ("<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)))
# The rarest characters are left to byte fallback, which frees their places for common words.
CHARACTER_COVERAGE = 0.9995
# SentencePiece reads U+2581 as a space and skips sentences with U+2585.
UNLEARNABLE = re.compile("[\u2581\u2585\0]")


def train_tokenizer(
    passages: Iterable[Passage], total_bytes: int, config: TokenizerConfig, keeps_spaces: bool = True
) -> SentencePieceTokenizer:
    sentences, roles = _sample(passages, min(1, SAMPLE_BYTES / total_bytes))
    controls = [END_OF_TURN, *map(role_piece, roles)] if roles else []
    symbols = list(dict.fromkeys(symbol.replace(" ", SPACE_MARK) for symbol in config.symbols))
    reserved = [*BUILT_IN_PIECES, *controls]
    require(SPACE_MARK not in "".join(config.symbols), "tokenizer.symbols", config.symbols, "without U+2581")
    for symbol in symbols:
        require(symbol not in reserved, "tokenizer.symbols", config.symbols, f"without {symbol}, a built-in token")

    def too_small(needed: int) -> UserError:
        return UserError(
            f"tokenizer.vocab_size={config.vocab_size} is too small for this text's alphabet, the 256 bytes, "
            f"{len(roles)} roles and {len(symbols)} symbols. Set tokenizer.vocab_size={needed} or more."
        )

    # Given less than its fixed pieces, SentencePiece fails without saying how many it needs.
    size = max(config.vocab_size, len(reserved) + len(symbols))
    try:
        with progress("Training the tokenizer", 1):
            tokenizer = SentencePieceTokenizer(_train(sentences, config.type, size, controls, symbols))
            # Where spaces are rare, as in Japanese, byte fallback would turn them into U+2581.
            if keeps_spaces and tokenizer.decode(tokenizer.encode(" ")) != " ":
                model = _train(sentences, config.type, size, controls, symbols, required_chars=SPACE_MARK)
                tokenizer = SentencePieceTokenizer(model)
    except (RuntimeError, ValueError) as error:
        if sizes := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise too_small(int(sizes[1]) + 1) from error  # with room for the space
        raise UserError(f"No tokenizer can be trained ({error}). Check data.path and tokenizer.symbols.") from error
    if tokenizer.vocab_size > config.vocab_size:
        raise too_small(tokenizer.vocab_size)
    return tokenizer


def _train(
    sentences: list[str], model_type: str, size: int, controls: list[str], symbols: list[str], **options: Any
) -> bytes:
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(sentences or [" "]),  # it refuses to train on nothing
        model_writer=model,
        model_type=model_type,
        vocab_size=size,
        hard_vocab_limit=False,
        use_all_vocab=model_type == "char",
        character_coverage=CHARACTER_COVERAGE,
        control_symbols=controls,
        user_defined_symbols=symbols,
        allow_whitespace_only_pieces=True,
        num_threads=1,  # unigram scores depend on the thread count
        minloglevel=2,
        # The rest make it lossless.
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        unk_surface="",
        **options,
    )
    return _with_coarse_scores(model.getvalue()) if model_type == "unigram" else model.getvalue()


def _with_coarse_scores(model: bytes) -> bytes:
    """Sixteenths add up exactly in fp32 and fp64 alike, so other libraries break ties as SentencePiece does."""
    proto = ModelProto.FromString(model)
    for piece in proto.pieces:
        piece.score = round(piece.score * 16) / 16
    return proto.SerializeToString()


def _sample(passages: Iterable[Passage], share: float) -> tuple[list[str], list[str]]:
    """Sentences spread evenly over the text, and every role."""
    sentences: list[str] = []
    roles: dict[str, None] = {}
    credit = 0.0
    for passage in passages:
        if passage.role is not None:
            roles.setdefault(passage.role)
        for sentence in cut([passage.text], SENTENCE_CHARACTERS):
            if credit >= 0:
                sentences.extend(part for part in UNLEARNABLE.split(sentence) if part.strip("\n"))
                credit -= len(sentence)
            credit += share * len(sentence)
    return sentences, list(roles)
