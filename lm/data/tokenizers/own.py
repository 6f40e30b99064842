"""Text to token ids and back: lm's own kind of tokenizer, and opening one of any kind."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from lm.data.tokenizers.base import END_OF_TURN, SPACE_MARK, Tokenizer, role_of, role_piece
from lm.data.tokenizers.published import ByteBpeTokenizer, PublishedTokenizer
from lm.errors import UserError, require_choice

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
            raise ValueError("it has no end-of-sentence piece to separate documents with")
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
        if not (new := [role_piece(role) for role in dict.fromkeys(roles) if not self.knows(role)]):
            return self
        proto = ModelProto.FromString(self.serialized)
        if self.end_of_turn_id is None:
            new.insert(0, END_OF_TURN)
        for piece in new:
            if self._piece_id(piece) is not None:
                raise UserError(f"The tokenizer already reads {piece} as text. Set tokenizer.add_roles=false.")
            proto.pieces.add(piece=piece, type=Piece.CONTROL)
        return SentencePieceTokenizer(proto.SerializeToString())

    def with_symbols(self, symbols: Iterable[str]) -> Tokenizer:
        pieces = (symbol.replace(" ", SPACE_MARK) for symbol in symbols)
        if not (new := [piece for piece in pieces if self._piece_id(piece) is None]):
            return self
        proto = ModelProto.FromString(self.serialized)
        for piece in new:
            proto.pieces.add(piece=piece, type=Piece.USER_DEFINED)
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


def read_tokenizer(file: Path, kind: str = "sentencepiece") -> Tokenizer:
    try:
        return KINDS[kind](file.read_bytes())
    except UserError:
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{file} is not a usable {kind} tokenizer ({str(error).strip()}). Check the path.") from error
