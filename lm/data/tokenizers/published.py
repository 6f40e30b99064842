"""The tokenizers of imported models, run by Hugging Face's `tokenizers` library, and how they write out a chat."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from lm.data.speakers import name_among
from lm.data.tokenizers.base import END_OF_TURN, SPACE_MARK, Tokenizer, require_unicode, role_piece
from lm.errors import UserError, import_extra

LOWEST_SCORE = -1e4
BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
SPACED_WORD = re.compile(r"[^\W_\u3000-\u9fff]")  # Chinese and Japanese have no spaces
# Byte-level pieces spell a visible Latin-1 byte as itself, and the other bytes as U+0100 onwards.
_VISIBLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_TO_LATIN_1 = dict(enumerate(sorted(set(range(0x100)) - set(_VISIBLE)), start=0x100))


@dataclass(frozen=True)
class ChatFormat:
    """How a model writes out a chat. In these texts, control tokens appear by their names."""

    opening: str
    starts: dict[str, str]  # of each role's turn
    end_of_turn: str  # one control token
    gap: str = ""  # after it
    around_other_role: Sequence[str] = ("", ":\n")  # before and after the name of a role that is not in `starts`
    default_system: str | None = None  # the system turn of a chat that does not start with one
    trims: bool = False  # the white space around a message

    def start(self, role: str) -> str:
        return self.starts.get(name_among(role, self.starts)) or role.join(self.around_other_role)

    def trimmed(self, text: str) -> str:
        return text.strip() if self.trims else text

    def turn(self, role: str, text: str) -> str:
        return self.start(role) + self.trimmed(text) + self.end_of_turn + self.gap

    def preamble(self, first_role: str | None) -> str:
        if self.default_system is None or name_among(first_role or "", self.starts) == "system":
            return self.opening
        return self.opening + self.turn("system", self.default_system)

    def write(self, messages: Sequence[tuple[str, str]], next_role: str | None = None) -> str:
        turns = "".join(self.turn(role, text) for role, text in messages)
        preamble = self.preamble(messages[0][0] if messages else next_role)
        return preamble + turns + ("" if next_role is None else self.start(next_role))


def _backend(definition: str, reads_control_names: bool = False) -> Any:
    backend = import_extra("tokenizers", "hf").Tokenizer.from_buffer(definition.encode())
    backend.encode_special_tokens = not reads_control_names  # the library's word for taking them as plain text
    backend.no_truncation()
    backend.no_padding()
    return backend


def _ids(backend: Any, text: str) -> list[int]:
    return backend.encode(text, add_special_tokens=False).ids


class PublishedTokenizer(Tokenizer):
    """A tokenizer with its model's own way to start a prompt and write a chat. A turn may open with several tokens."""

    kind = "published"
    file_name = "published_tokenizer.json"

    @staticmethod
    def of(
        backend: Any, rows: int, eod_id: int, prompt_start: list[int], stop_ids: list[int], chat: ChatFormat | None
    ) -> "PublishedTokenizer":
        """`rows` are those of the model's embedding, which may have some to spare."""
        ids = {"rows": rows, "eod_id": eod_id, "prompt_start": prompt_start, "stop_ids": stop_ids}
        definition = json.loads(backend.to_str())
        if definition["model"]["type"] == "Unigram":  # It would cut text that spells a control token into that token.
            controls = {added["content"] for added in definition["added_tokens"] if added["special"]}
            for piece in definition["model"]["vocab"]:
                if piece[0] in controls:
                    piece[1] = LOWEST_SCORE
        record = ids | {"chat": chat and asdict(chat), "tokenizer": definition}
        return PublishedTokenizer(json.dumps(record, ensure_ascii=False).encode())

    def __init__(self, serialized: bytes) -> None:
        super().__init__(serialized)
        record = json.loads(serialized)
        self._definition = json.dumps(record["tokenizer"])
        self.backend = backend = _backend(self._definition)
        self.vocab_size = max(backend.get_vocab_size(), record["rows"])
        self.added = backend.get_added_tokens_decoder()
        self._control_names = tuple(added.content for added in self.added.values() if added.special)
        self.is_byte_level = "ByteLevel" in repr(backend.decoder)  # Otherwise tokens are spelt as in SentencePiece.
        self.is_word_piece = "WordPiece" in repr(backend.decoder)
        self.eod_id = record["eod_id"]
        self._prompt_start = record["prompt_start"]
        self._stop_ids = record["stop_ids"]
        self.chat = ChatFormat(**record["chat"]) if record["chat"] else None
        if self.chat:
            self.end_of_turn_id = backend.token_to_id(self.chat.end_of_turn)
            self.spells_roles = self.chat.end_of_turn != END_OF_TURN
        self.leading_space = " " if self.spell(self.encode("a")) == b" a" else ""  # It is put before every text.

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        return [_ids(self.backend, text) for text in texts]

    def encode_stretches(self, texts: list[str]) -> list[list[int]]:
        return [_ids(self._without_leading_space, text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self.spell(map(int, ids)).decode(errors="replace").removeprefix(self.leading_space)

    def token_bytes(self, id: int) -> bytes:
        if added := self.added.get(id):
            return b"" if added.special else added.content.encode()
        piece = self.token_name(id)
        if self.is_byte_level:
            return piece.translate(_TO_LATIN_1).encode("latin-1")
        if byte := BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if self.is_word_piece:  # It keeps no spaces, so one is assumed wherever a word starts.
            piece = " " + piece if SPACED_WORD.match(piece) else piece.removeprefix("##")
        return piece.replace(SPACE_MARK, " ").encode()

    def token_name(self, id: int) -> str:
        """The name is empty for the spare rows that some models have after their last token."""
        return self.backend.id_to_token(id) or ""

    def _piece_id(self, piece: str) -> int | None:
        # Only added tokens count. The others may have a byte-level name, in which "é" is one byte and not the letter.
        return next((id for id, added in self.added.items() if added.content == piece), None)

    def as_written(self, text: str, role: str | None) -> str:
        if role is None:
            return self.leading_space + text
        if not self.chat:
            return text
        spaced = self._spaces_after_controls and self.chat.start(role).endswith(self._control_names)
        return " " + self.chat.trimmed(text) if spaced else self.chat.trimmed(text)

    @property
    def roles(self) -> list[str]:
        return list(self.chat.starts) if self.chat else []

    @property
    def prompt_start(self) -> list[int]:
        return list(self._prompt_start)

    @property
    def stop_ids(self) -> list[int]:
        return list(dict.fromkeys([*super().stop_ids, *self._stop_ids]))

    def document_start(self, first_role: str | None) -> list[int]:
        ids = self.prompt_start
        if self.chat and first_role is not None:
            ids = _ids(self._with_controls, self.chat.preamble(first_role))
        return ids if ids[:1] == [self.eod_id] else [self.eod_id, *ids]

    def turn_start(self, role: str) -> list[int]:
        if not self.chat:
            return super().turn_start(role)
        if self._spells_control(role):
            raise UserError(f"The role {role!r} holds the name of a control token. Rename that speaker.")
        # As after another turn, since a text's first token may be spelt differently.
        return _ids(self._with_controls, self.chat.end_of_turn + self.chat.gap + self.chat.start(role))[
            len(self.turn_end()) :
        ]

    def turn_end(self) -> list[int]:
        if not self.chat:
            return self.encode_stretches(["\n\n"])[0]
        return _ids(self._with_controls, self.chat.end_of_turn + self.chat.gap)

    def encode_chat(self, messages: Sequence[tuple[str, str]], next_role: str | None = None) -> list[int]:
        """Encode all that the model's own template would give, with any default system turn."""
        if not self.chat:
            return super().encode_chat(messages, next_role)
        require_unicode(whole := self.chat.write(messages, next_role))
        if not any(self._spells_control(role + text) for role, text in [*messages, (next_role or "", "")]):
            return _ids(self._with_controls, whole)
        # Turn by turn, as in training, so that the control token's name stays text.
        preamble = self.chat.preamble(messages[0][0] if messages else next_role)
        return _ids(self._with_controls, preamble) + super().encode_chat(messages, next_role)

    def chat_prompt(self, messages: Sequence[tuple[str, str]], next_role: str) -> list[int]:
        return ([] if self.chat else self.prompt_start) + self.encode_chat(messages, next_role)

    def with_roles(self, roles: Iterable[str]) -> Tokenizer:
        if not (new := [role for role in dict.fromkeys(roles) if not self.knows(role)]):
            return self
        backend = _backend(self._definition)
        if self.chat and self.spells_roles:
            chat = replace(self.chat, starts=self.chat.starts | {role: self.chat.start(role) for role in new})
        else:
            chat = self.chat or ChatFormat("".join(map(self.token_name, self.prompt_start)), {}, END_OF_TURN)
            chat = replace(chat, starts=chat.starts | {role: role_piece(role) for role in new})
            backend.add_special_tokens([END_OF_TURN, *map(role_piece, new)])
        return self.of(backend, self.vocab_size, self.eod_id, self.prompt_start, self._stop_ids, chat)

    def with_symbols(self, symbols: Iterable[str]) -> Tokenizer:
        if not (new := [symbol for symbol in symbols if self._piece_id(symbol) is None]):
            return self
        backend = _backend(self._definition)
        added_token = import_extra("tokenizers", "hf").AddedToken
        backend.add_tokens([added_token(symbol, normalized=False) for symbol in new])
        return self.of(backend, self.vocab_size, self.eod_id, self.prompt_start, self._stop_ids, self.chat)

    def _spells_control(self, text: str) -> bool:
        return any(name in text for name in self._control_names)

    @cached_property
    def _with_controls(self) -> Any:
        """The backend that reads control tokens by name. It is for the chat format's texts, and never a user's."""
        return _backend(self._definition, reads_control_names=True)

    @cached_property
    def _spaces_after_controls(self) -> bool:
        after_control = _ids(self._with_controls, self.token_name(self.eod_id) + "a")[1:]
        return bool(self.leading_space) and after_control == self.encode("a")

    @cached_property
    def _without_leading_space(self) -> Any:
        if not self.leading_space:
            return self.backend
        off: dict[str, dict[str, Any]] = {
            "Prepend": {"prepend": ""},
            "Metaspace": {"prepend_scheme": "never"},
            "ByteLevel": {"add_prefix_space": False},
        }
        steps = json.loads(self._definition, object_hook=lambda step: step | off.get(str(step.get("type")), {}))
        return _backend(json.dumps(steps))


class ByteBpeTokenizer(PublishedTokenizer):
    """GPT-2's tokenizer, which earlier releases of lm stored as Hugging Face does."""

    kind = "byte_bpe"
    file_name = "tokenizer.json"

    def __init__(self, serialized: bytes) -> None:
        backend = _backend(serialized.decode())
        backend.add_special_tokens(["<|endoftext|>"])
        end = backend.token_to_id("<|endoftext|>")
        super().__init__(self.of(backend, backend.get_vocab_size(), end, [end], [end], None).serialized)
        Tokenizer.__init__(self, serialized)  # It keeps its own file, and that file's fingerprint.
        self.leading_space = ""
