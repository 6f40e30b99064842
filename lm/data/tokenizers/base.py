"""What every tokenizer does. Raw text never yields a control token, so it cannot forge a speaker or an ending."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from lm.data.placeholders import MENTIONS, READS_MENTIONS, SYMBOLS
from lm.data.speakers import name_among
from lm.errors import UserError
from lm.files import atomic

END_OF_TURN = "<|end_of_turn|>"
SPACE_MARK = "\u2581"  # how SentencePiece spells a space
_ROLE_OPEN = "<|role:"
_ROLE_CLOSE = "|>"


def role_piece(role: str) -> str:
    """The name of a speaker's control token. Spaces and the like are percent-escaped."""
    escaped = "".join(c if c.isalnum() or c in "_-" else "".join(f"%{b:02X}" for b in c.encode()) for c in role)
    return _ROLE_OPEN + escaped + _ROLE_CLOSE


def role_of(piece: str) -> str | None:
    return unquote(piece.removeprefix(_ROLE_OPEN).removesuffix(_ROLE_CLOSE)) if piece.startswith(_ROLE_OPEN) else None


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"The text is not valid Unicode ({error}). Give it as UTF-8.") from error


class Tokenizer(ABC):
    """Turns text and chats into token ids, and back."""

    is_byte_level = False
    kind: str
    file_name: str
    vocab_size: int
    eod_id: int
    end_of_turn_id: int | None = None
    spells_roles = False  # whether its chat format writes a speaker's name as text, so that a new one needs no token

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
    def token_name(self, id: int) -> str: ...

    @abstractmethod
    def with_roles(self, roles: Iterable[str]) -> "Tokenizer":
        """A tokenizer that also knows these speakers. Every token keeps its id, and new ones come last."""

    @abstractmethod
    def with_symbols(self, symbols: Iterable[str]) -> "Tokenizer":
        """Return a tokenizer in which each of these texts is one token. New tokens come last."""

    @abstractmethod
    def _piece_id(self, piece: str) -> int | None: ...

    def encode(self, text: str) -> list[int]:
        require_unicode(text)
        return self.encode_many([text])[0]

    def encode_stretches(self, texts: list[str]) -> list[list[int]]:
        """Encode stretches of a document, of which the first has been through `as_written`."""
        return self.encode_many(texts)

    def as_written(self, text: str, role: str | None) -> str:
        """A turn, or the start of a plain document, as the model reads it."""
        return text

    def spell(self, ids: Iterable[int]) -> bytes:
        return b"".join(map(self.token_bytes, ids))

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

    @cached_property
    def placeholder_ids(self) -> list[int]:
        names = {READS_MENTIONS, *SYMBOLS, *(symbol.replace(" ", SPACE_MARK) for symbol in SYMBOLS)}
        return sorted(id for id in map(self._piece_id, names) if id is not None)

    @property
    def reads_mentions(self) -> bool:
        return self._piece_id(READS_MENTIONS) is not None

    @cached_property
    def banned_in_exports(self) -> list[int]:
        """Other programs cannot put a name in place of a mention, so there a model must not begin one."""
        banned = set(self.placeholder_ids)
        if self.reads_mentions:
            # All mentions begin with the same two bytes, and a tokenizer without tokens for them spells those out.
            start = MENTIONS[0].encode()[:2]
            banned.update(id for id in range(self.vocab_size) if start in self.token_bytes(id))
            for text in MENTIONS[0], f" {MENTIONS[0]}":
                banned.add(next(id for id in self.encode(text) if self.token_bytes(id).strip()))
        return sorted(banned)

    def knows(self, role: str) -> bool:
        return name_among(role, self.roles) in self.roles

    def takes(self, role: str) -> bool:
        return self.knows(role) or self.spells_roles

    @property
    def prompt_start(self) -> list[int]:
        """A prompt starts as the training documents do: after an end-of-document token."""
        return [self.eod_id]

    @property
    def blank_prompt(self) -> list[int]:
        """A prompt that tells the model nothing, not even that a document starts."""
        return [id for id in self.prompt_start if id != self.eod_id]

    @property
    def bos_id(self) -> int:
        """The first token of a prompt, for programs that insist on one."""
        return [*self.prompt_start, self.eod_id][0]

    @property
    def stop_ids(self) -> list[int]:
        return [end for end in (self.eod_id, self.end_of_turn_id) if end is not None]

    def document_start(self, first_role: str | None) -> list[int]:
        """Return the tokens that open a document of the training text. The first is always `eod_id`."""
        return [self.eod_id]

    def role_id(self, role: str) -> int:
        """Find a speaker's token. A published chat format may use several, so there `turn_start` is needed."""
        if not self.knows(role):
            choices = f"Its roles are {', '.join(self.roles)}" if self.roles else "It was not trained on chats"
            raise UserError(f"The tokenizer has no role {role!r}. {choices}.")
        [id] = self.turn_start(name_among(role, self.roles))
        return id

    def turn_start(self, role: str) -> list[int]:
        """A speaker without a token is spelt out, as in a transcript."""
        return [self._role_ids[role]] if role in self._role_ids else self.encode(f"{role}:\n")

    def turn_end(self) -> list[int]:
        return self.encode("\n\n") if self.end_of_turn_id is None else [self.end_of_turn_id]

    def encode_chat(self, messages: Sequence[tuple[str, str]], next_role: str | None = None) -> list[int]:
        """Encode (role, text) turns, then open a turn for `next_role`. Like `encode`, this adds no `eod_id`."""
        ids = []
        for role, text in messages:
            require_unicode(text)
            [said] = self.encode_stretches([self.as_written(text, role)])
            ids += self.turn_start(name_among(role, self.roles)) + said + self.turn_end()
        return ids if next_role is None else ids + self.turn_start(name_among(next_role, self.roles))

    def chat_prompt(self, messages: Sequence[tuple[str, str]], next_role: str) -> list[int]:
        return [self.eod_id, *self.encode_chat(messages, next_role)]

    def save(self, folder: Path) -> None:
        with atomic(folder / self.file_name) as draft:
            draft.write_bytes(self.serialized)
