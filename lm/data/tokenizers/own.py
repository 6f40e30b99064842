"""Trains lm's own tokenizer, a lossless and reproducible SentencePiece model, and opens a stored one of any kind."""

import functools
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer, sentencepiece_model_pb2

from lm.console import progress
from lm.data.config import TokenizerConfig
from lm.data.reading.passages import Passage, cut
from lm.data.tokenizers.base import END_OF_TURN, SPACE_MARK, Tokenizer, role_of, role_piece
from lm.data.tokenizers.published import ByteBpeTokenizer, PublishedTokenizer
from lm.errors import UserError, require, require_choice

ModelProto = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
Piece = ModelProto.SentencePiece  # names the kinds of piece, such as Piece.CONTROL; GGUF numbers them alike


class SentencePieceTokenizer(Tokenizer):
    """The kind that lm trains. Any other SentencePiece model works too."""

    kind = "sentencepiece"
    file_name = "tokenizer.model"

    def __init__(self, serialized: bytes) -> None:
        super().__init__(serialized)
        self.processor = SentencePieceProcessor()
        self.processor.load_from_serialized_proto(serialized)
        self.vocab_size = self.processor.vocab_size()
        self.eod_id = self.processor.eos_id()
        if self.eod_id < 0:
            raise ValueError("it has no end-of-sentence token to separate documents with")
        for id in filter(self.processor.is_control, range(self.vocab_size)):
            piece = self.processor.id_to_piece(id)
            if piece == END_OF_TURN:
                self.end_of_turn_id = id
            elif (role := role_of(piece)) is not None:
                self._role_ids[role] = id
        self._space_mark_ids = [self.processor.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        encoded = self.processor.encode(texts) if len(texts) > 1 else map(self.processor.encode, texts)
        return [self._keep_marks(text) if SPACE_MARK in text else ids for text, ids in zip(texts, encoded, strict=True)]

    def _keep_marks(self, text: str) -> list[int]:
        """SentencePiece would turn a literal U+2581 into a space, so it is written as its bytes."""
        first, *rest = map(self.processor.encode, text.split(SPACE_MARK))
        return first + [id for ids in rest for id in self._space_mark_ids + ids]

    def decode(self, ids: Sequence[int]) -> str:
        return self.processor.decode([int(id) for id in ids])

    def token_bytes(self, id: int) -> bytes:
        piece = self.processor.id_to_piece(id)
        if self.processor.is_byte(id):
            return bytes([int(piece[1:-1], 16)])
        if self.processor.is_control(id) or self.processor.is_unknown(id):
            return b""
        return piece.replace(SPACE_MARK, " ").encode()

    def token_name(self, id: int) -> str:
        return self.processor.id_to_piece(id)

    def with_roles(self, roles: Iterable[str]) -> Tokenizer:
        new = [role_piece(role) for role in dict.fromkeys(roles) if not self.knows(role)]
        if new and self.end_of_turn_id is None:
            new.insert(0, END_OF_TURN)
        for piece in new:
            if self._piece_id(piece) is not None:
                raise UserError(f"{piece} is a text token of this tokenizer. Set tokenizer.add_roles=false.")
        return self._with_pieces(new, Piece.CONTROL)

    def with_symbols(self, symbols: Iterable[str]) -> Tokenizer:
        return self._with_pieces([symbol.replace(" ", SPACE_MARK) for symbol in symbols], Piece.USER_DEFINED)

    def _with_pieces(self, pieces: list[str], kind: int) -> Tokenizer:
        if not (new := [Piece(piece=piece, type=kind) for piece in pieces if self._piece_id(piece) is None]):
            return self
        proto = ModelProto.FromString(self.serialized)
        proto.pieces.extend(new)
        return SentencePieceTokenizer(proto.SerializeToString())

    def _piece_id(self, piece: str) -> int | None:
        id = self.processor.piece_to_id(piece)
        return id if self.processor.id_to_piece(id) == piece else None


KINDS: dict[str, type[Tokenizer]] = {
    cls.kind: cls for cls in (SentencePieceTokenizer, ByteBpeTokenizer, PublishedTokenizer)
}


def load_tokenizer(folder: Path, kind: str) -> Tokenizer:
    require_choice("tokenizer kind", kind, KINDS)
    return read_tokenizer(folder / KINDS[kind].file_name, kind)


@functools.lru_cache(2)  # A published one takes most of a second, and a run asks for it a dozen times.
def _parsed(kind: str, serialized: bytes) -> Tokenizer:
    return KINDS[kind](serialized)


def read_tokenizer(file: Path, kind: str = "sentencepiece") -> Tokenizer:
    try:
        return _parsed(kind, file.read_bytes())
    except UserError:
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{file} is not a usable {kind} tokenizer ({str(error).strip()}). Check the path.") from error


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
    is_free = SPACE_MARK not in "".join(config.symbols) and set(symbols).isdisjoint(reserved)
    require(is_free, "tokenizer.symbols", config.symbols, "without U+2581, and without a built-in token such as </s>")

    def too_small(needed: int) -> UserError:
        return UserError(
            f"tokenizer.vocab_size={config.vocab_size} is too small for this text's alphabet, the 256 bytes, "
            f"{len(roles)} roles and {len(symbols)} symbols. Set tokenizer.vocab_size={needed} or more."
        )

    def train(**options: Any) -> SentencePieceTokenizer:
        model = io.BytesIO()
        SentencePieceTrainer.train(
            sentence_iterator=iter(sentences or [" "]),  # it refuses to train on nothing
            model_writer=model,
            model_type=config.type,
            # Given less than its fixed pieces, SentencePiece fails without saying how many it needs.
            vocab_size=max(config.vocab_size, len(reserved) + len(symbols)),
            hard_vocab_limit=False,
            use_all_vocab=config.type == "char",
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
        serialized = model.getvalue()
        return SentencePieceTokenizer(_with_coarse_scores(serialized) if config.type == "unigram" else serialized)

    try:
        with progress("Training the tokenizer", 1):
            tokenizer = train()
            # Where spaces are rare, as in Japanese, byte fallback would turn them into U+2581.
            if keeps_spaces and tokenizer.decode(tokenizer.encode(" ")) != " ":
                tokenizer = train(required_chars=SPACE_MARK)
    except (RuntimeError, ValueError) as error:
        if sizes := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise too_small(int(sizes[1]) + 1) from error  # with room for the space
        raise UserError(f"No tokenizer can be trained ({error}). Check data.path and tokenizer.symbols.") from error
    if tokenizer.vocab_size > config.vocab_size:
        raise too_small(tokenizer.vocab_size)
    return tokenizer


def _with_coarse_scores(model: bytes) -> bytes:
    """Round the scores. Sixteenths add up exactly in fp32 and fp64, so all libraries break ties alike."""
    proto = ModelProto.FromString(model)
    for piece in proto.pieces:
        piece.score = round(piece.score * 16) / 16
    return proto.SerializeToString()


def _sample(passages: Iterable[Passage], share: float) -> tuple[list[str], list[str]]:
    """Take sentences evenly from all over the text, and list every role."""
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
