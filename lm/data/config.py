"""The `data` and `tokenizer` settings."""

import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from lm.data.reading.parsing import Template
from lm.errors import UserError, require, require_positive
from lm.keys import Kind, OneOf, require_choices

FRESH_PARTS = 40
FIELD_KEYS = "text_field", "speaker_field", "time_field", "channel_field"
LOG_KEYS = "gap_minutes", "placeholders", "bots"
READING_KEYS = *FIELD_KEYS, "template", "pattern", *LOG_KEYS, "mentions", "quotes", "encoding"
PATTERN_GROUPS = "speaker", "text", "time", "date", "channel"
_HOST = re.compile(r"(?i)^https?://(?:[^/?#]*@)?([^/?#]+).*")
Location = Annotated[Any, Kind.PATH | Kind.INDIRECT | Kind.SECRET]  # a file, folder, glob or URL, or a list of them


@dataclass
class DataConfig:
    """The `data` keys say where the text is, how to read it, and what to hold out."""

    # Your text: a file, folder, pattern or URL, or a list of them. By default, lm uses its built-in speeches.
    path: Location = None
    # The share of the batches that each entry of `data.path` gets. By default, the shares follow the entries' sizes.
    weights: list[float] | None = None
    # The checksum of a URL's file. A new value downloads the file again.
    sha256: Annotated[str | None, Kind.TEXT | Kind.INDIRECT] = None
    # The field that holds the text.
    text_field: Annotated[str | None, Kind.TEXT] = None
    # The files' encoding, such as `utf-16` or `cp932`.
    encoding: str = "utf-8"
    # Your own validation text. By default, lm holds out a part of `data.path`.
    val_path: Location = None
    # The share to hold out. By default it is 5%, but at most about 300 kB, and more of a text under 100 kB.
    val_fraction: float | None = None
    # `documents` holds out only whole documents, and `tail` the text's end. `auto` also takes the ends of long
    # documents.
    split: Annotated[str, OneOf("auto", "documents", "tail")] = "auto"
    # Train on only this many tokens, from random documents.
    max_tokens: int | None = None
    # Keep only this many training tokens, in short stretches from all over the text. It applies after
    # `data.max_tokens`.
    thin_to: int | None = None
    # Builds the text from several fields, as in `{title}: {body}`.
    template: Annotated[str | None, Kind.TEXT] = None
    # Whether `"` encloses a table's cells. By default it does, but lm refuses a file where that is doubtful.
    quotes: bool | None = None
    # The field that holds a message's speaker.
    speaker_field: Annotated[str | None, Kind.TEXT] = None
    # The field that holds a message's time.
    time_field: Annotated[str | None, Kind.TEXT] = None
    # The field that holds a message's channel.
    channel_field: Annotated[str | None, Kind.TEXT] = None
    # A regular expression that reads one line of a chat log.
    pattern: Annotated[str | None, Kind.TEXT] = None
    # A longer pause in a chat log starts a new conversation.
    gap_minutes: float = 120.0
    # Replace the links, e-mail addresses, phone numbers and attachments in a chat log.
    placeholders: bool = True
    # Treat a speaker's name in a message as a reference to that speaker.
    mentions: bool = True
    # Keep the messages of bots and webhooks.
    bots: bool = False
    # Whether a document's `content` or its `position` decides if it is held out. Only the speeches default to
    # `position`.
    hold_out_by: Annotated[str | None, OneOf("content", "position"), Kind.OF_THE_START] = None
    # Set by lm when it confirms a result: which of 40 parts of the training text to hold out and score on.
    fresh_part: Annotated[int | None, Kind.OF_THE_START] = None

    def __post_init__(self) -> None:
        for name in ("path", "val_path"):
            value = getattr(self, name)
            require(value is None or _are_paths(value), f"data.{name}", value, "a path or URL, or a list of them")
        if (weights := self.weights) is not None:
            count = len(source_names(self.path))
            require(len(weights) == count, "data.weights", weights, f"a number for each entry of data.path, so {count}")
            are_shares = min(weights) >= 0 and 0 < sum(weights) < math.inf
            require(are_shares, "data.weights", weights, "numbers of 0 or more, and not all 0")
        is_checksum = self.sha256 is None or re.fullmatch("[0-9a-fA-F]{64}", self.sha256)
        require(is_checksum, "data.sha256", self.sha256, "64 hexadecimal digits")
        for name in FIELD_KEYS:
            require(getattr(self, name) != "", f"data.{name}", "", "the name of a field")
        if self.template is not None:
            Template(self.template)
            for name in *FIELD_KEYS, "pattern":
                value = getattr(self, name)
                require(value is None, f"data.{name}", value, "unset when data.template is set")
        if self.pattern is not None:
            _check_pattern(self.pattern)
        require(self.gap_minutes > 0, "data.gap_minutes", self.gap_minutes, "above 0")
        require(_is_encoding(self.encoding), "data.encoding", self.encoding, "an encoding such as utf-16 or cp932")
        is_fraction = self.val_fraction is None or 0 < self.val_fraction < 1
        require(is_fraction, "data.val_fraction", self.val_fraction, "above 0 and below 1")
        is_part = self.fresh_part is None or 0 <= self.fresh_part < FRESH_PARTS
        require(is_part, "data.fresh_part", self.fresh_part, f"from 0 to {FRESH_PARTS - 1}")
        require_choices("data", self)
        require_positive("data", self, "max_tokens", "thin_to")

    @property
    def reading(self) -> list[Any]:
        """The settings that decide what text the files give."""
        return [getattr(self, name) for name in READING_KEYS]

    @property
    def shares(self) -> list[float] | None:
        """The weights, scaled to sum to 1."""
        return self.weights and [weight / sum(self.weights) for weight in self.weights]

    @property
    def asked_fields(self) -> list[str]:
        """The fields that the text is to come from."""
        return Template(self.template).fields if self.template else list(filter(None, [self.text_field]))

    @property
    def names_a_log(self) -> bool:
        return bool(self.speaker_field or self.time_field or self.channel_field)

    @property
    def holds_out_by(self) -> str:
        return self.hold_out_by or ("position" if self.path is None else "content")


@dataclass
class TokenizerConfig:
    """The tokenizer to train, or the one to use."""

    # The kind of SentencePiece tokenizer to train.
    type: Annotated[str, OneOf("bpe", "unigram", "char")] = "bpe"
    # The size of the vocabulary. It shrinks if the text cannot fill it.
    vocab_size: int = 4096
    # Strings to keep as single tokens, such as `[<url>,<name>]`.
    symbols: Annotated[list[str], Kind.TEXT_LIST] = field(default_factory=list)
    # An existing SentencePiece model to use.
    path: Annotated[str | None, Kind.PATH | Kind.INDIRECT] = None
    # Give an existing tokenizer a token for each speaker that it lacks.
    add_roles: Annotated[bool, Kind.OF_THE_START] = True

    def __post_init__(self) -> None:
        require_choices("tokenizer", self)
        require(0 < self.vocab_size <= 2**20, "tokenizer.vocab_size", self.vocab_size, "from 1 to 1048576")
        are_symbols = all(isinstance(symbol, str) and symbol for symbol in self.symbols)
        require(are_symbols, "tokenizer.symbols", self.symbols, "a list of non-empty strings")


def source_names(path: str | Sequence[str] | None) -> list[str]:
    """Name each entry of a path by as many of its last parts as it takes to tell them apart.

    A URL's path is hidden, so a URL is named by its host, and if need be by its place in the list.
    """
    given = [path or ""] if isinstance(path, str | None) else path
    entries = [Path(_HOST.sub(rf"url{place}/\1", entry)).parts for place, entry in enumerate(given, start=1)]
    count = 1
    while len({parts[-count:] for parts in entries}) < len(set(entries)):
        count += 1
    return ["/".join(parts[-count:]) for parts in entries]


def _check_pattern(pattern: str) -> None:
    try:
        groups = set(re.compile(pattern).groupindex)
    except (re.error, RecursionError, OverflowError) as error:
        raise UserError(f"data.pattern={pattern} is not a regular expression ({error}). Correct it.") from error
    expected = "a pattern with the groups (?P<speaker>...) and (?P<text>...), and no others but time, date and channel"
    require({"speaker", "text"} <= groups <= {*PATTERN_GROUPS}, "data.pattern", pattern, expected)


def _are_paths(value: object) -> bool:
    paths = [value] if isinstance(value, str) else value
    return isinstance(paths, Sequence) and len(paths) > 0 and all(isinstance(path, str) and path for path in paths)


def _is_encoding(name: str) -> bool:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        return False
    return True
