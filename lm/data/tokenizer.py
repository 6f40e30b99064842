"""Text to token ids and back. Raw text never yields a control token, so it cannot forge a speaker or an ending."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from sentencepiece import SentencePieceProcessor

from lm.errors import UserError, import_extra, require_choice
from lm.files import atomic

END_OF_TURN = "<|end_of_turn|>"
SPACE_MARK = "\u2581"  # how SentencePiece spells a space
_ROLE_OPEN, _ROLE_CLOSE = "<|role:", "|>"


def role_piece(role: str) -> str:
    """The name of a speaker's control token. Spaces and the like are percent-escaped."""
    escaped = "".join(c if c.isalnum() or c in "_-" else "".join(f"%{b:02X}" for b in c.encode()) for c in role)
    return _ROLE_OPEN + escaped + _ROLE_CLOSE


class Tokenizer(ABC):
    kind: str
    file_name: str
    vocab_size: int
    eod_id: int
    end_of_turn_id: int | None = None

    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized
        self.fingerprint = hashlib.sha256(serialized).hexdigest()
        self._role_ids: dict[str, int] = {}

    @abstractmethod
    def encode_many(self, texts: list[str]) -> list[list[int]]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def token_bytes(self, id: int) -> bytes:
        """The UTF-8 that a token stands for: perhaps part of a character, and nothing for a control token."""

    @abstractmethod
    def _piece_id(self, piece: str) -> int | None: ...

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"The text is not valid Unicode ({error}). Give it as UTF-8.") from error
        return self.encode_many([text])[0]

    def token_id(self, name: str) -> int:
        """The token with this name, or the one that this text encodes to."""
        if (id := self._piece_id(name)) is not None:
            return id
        if len(ids := self.encode(name)) != 1:
            raise UserError(
                f"{name!r} is {len(ids)} tokens, not one. To keep it whole, train with it in tokenizer.symbols."
            )
        return ids[0]

    @property
    def roles(self) -> list[str]:
        """The speakers that have a token, in order of first appearance in the training text."""
        return list(self._role_ids)

    def role_id(self, role: str) -> int:
        if role not in self._role_ids:
            choices = f"Its roles are {', '.join(self.roles)}" if self.roles else "It was not trained on chats"
            raise UserError(f"The tokenizer has no role {role!r}. {choices}.")
        return self._role_ids[role]

    def turn_start(self, role: str) -> list[int]:
        """A speaker without a token is spelt out, as in a transcript."""
        return [self._role_ids[role]] if role in self._role_ids else self.encode(f"{role}:\n")

    def turn_end(self) -> list[int]:
        return self.encode("\n\n") if self.end_of_turn_id is None else [self.end_of_turn_id]

    def encode_chat(self, messages: Sequence[tuple[str, str]], next_role: str | None = None) -> list[int]:
        """Encode (role, text) turns, then open a turn for `next_role`. Like `encode`, this adds no `eod_id`."""
        ids = [id for role, text in messages for id in self.turn_start(role) + self.encode(text) + self.turn_end()]
        return ids if next_role is None else ids + self.turn_start(next_role)

    def save(self, folder: Path) -> None:
        with atomic(folder / self.file_name) as draft:
            draft.write_bytes(self.serialized)


class SentencePieceTokenizer(Tokenizer):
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
            elif piece.startswith(_ROLE_OPEN):
                self._role_ids[unquote(piece.removeprefix(_ROLE_OPEN).removesuffix(_ROLE_CLOSE))] = id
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

    def _piece_id(self, piece: str) -> int | None:
        id = self.processor.piece_to_id(piece)
        return id if self.processor.id_to_piece(id) == piece else None


class ByteBpeTokenizer(Tokenizer):
    """GPT-2's tokenizer, as Hugging Face stores it."""

    kind = "byte_bpe"
    file_name = "tokenizer.json"

    # Pieces spell a visible Latin-1 byte as itself, and the other bytes as U+0100 onwards.
    _VISIBLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
    _TO_LATIN_1 = dict(enumerate(sorted(set(range(0x100)) - set(_VISIBLE)), start=0x100))  # noqa: RUF012

    def __init__(self, serialized: bytes) -> None:
        super().__init__(serialized)
        self.backend = import_extra("tokenizers", "hf").Tokenizer.from_buffer(serialized)
        self.backend.add_special_tokens(["<|endoftext|>"])
        self.backend.encode_special_tokens = True  # that is, encode their names as plain text
        self.backend.no_truncation()
        self.backend.no_padding()
        self.vocab_size = self.backend.get_vocab_size()
        self.eod_id = self.backend.token_to_id("<|endoftext|>")
        self._added = self.backend.get_added_tokens_decoder()

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        return [self.backend.encode(text, add_special_tokens=False).ids for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.token_bytes(int(id)) for id in ids).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        if added := self._added.get(id):
            return b"" if added.special else added.content.encode()
        return self.backend.id_to_token(id).translate(self._TO_LATIN_1).encode("latin-1")

    def _piece_id(self, piece: str) -> int | None:
        # Other pieces are named in the spelling above, where "é" is one byte and not the letter.
        return next((id for id, added in self._added.items() if added.content == piece), None)


KINDS: dict[str, type[Tokenizer]] = {"sentencepiece": SentencePieceTokenizer, "byte_bpe": ByteBpeTokenizer}


def load_tokenizer(folder: Path, kind: str) -> Tokenizer:
    require_choice("tokenizer kind", kind, KINDS)
    return read_tokenizer(folder / KINDS[kind].file_name, kind)


def read_tokenizer(file: Path, kind: str = "sentencepiece") -> Tokenizer:
    try:
        return KINDS[kind](file.read_bytes())
    except UserError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(f"{file} is not a usable {kind} tokenizer ({str(error).strip()}). Check the path.") from error
