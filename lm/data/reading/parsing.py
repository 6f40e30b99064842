"""Parsing that all formats share: lines and JSON values, streamed within limits, and the fields of a record."""

import ast
import functools
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TextIO

from lm.errors import require

MAX_RECORD_CHARACTERS = 32_000_000
BLOCK_CHARACTERS = 1 << 20
TOO_LONG = f"the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it, or save it as a .txt file"
MOST_LEVELS = 300
TOO_DEEP = f"the record is nested too deeply (the limit is {MOST_LEVELS} levels). Flatten it"
MEND_JSON = "If the file is incomplete, download, copy or export it again. Otherwise, correct that line"

Records = Iterator[tuple[int, Any]]  # each after the number of the line or row where it begins


class Number(str):
    """A JSON number, kept as it was spelt, so that a message of 1.50 is the same text as in a CSV file."""

    __slots__ = ()


# NaN is pandas' empty cell.
_JSON = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None, strict=False)
_NOT_BLANK = re.compile(r"\S")


class BadRecord(Exception):
    """A record cannot be read. The message says why and gives a hint, and `File.open` adds the file's name."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


def read_blocks(file: TextIO) -> Iterator[str]:
    while block := file.read(BLOCK_CHARACTERS):
        yield _without_nul(block)


def read_lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise BadRecord(TOO_LONG, number)
        yield _without_nul(line)


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise UnicodeError("it holds NUL bytes")
    return text


def parse_json(text: str) -> Any:
    try:
        return _within_limit(_JSON.decode(text), text)
    except json.JSONDecodeError as error:
        hint = "If the file is one array or indented JSON, name it .json" if text in ("[", "{") else MEND_JSON
        raise BadRecord(f"not valid JSON ({error.msg}, column {error.colno}). {hint}") from error
    except RecursionError as error:
        raise BadRecord(TOO_DEEP) from error


def _within_limit(value: Any, text: str, line: int | None = None) -> Any:
    """Refuse deep nesting now, since the readers of a record call themselves for each level."""
    if text.count("[") + text.count("{") > MOST_LEVELS and is_deeper(value, MOST_LEVELS):
        raise BadRecord(TOO_DEEP, line)
    return value


def is_deeper(value: Any, levels: int) -> bool:
    """Tell whether its lists and objects are nested more than so many levels deep."""
    level = [value]
    for _ in range(levels + 1):
        nested = [part.values() if isinstance(part, dict) else part for part in level if isinstance(part, dict | list)]
        if not nested:
            return False
        level = [item for items in nested for item in items]
    return True


def read_json(file: TextIO, read_value: Callable[["JsonStream"], Records] | None = None) -> Records:
    """The items of an array, or values one after another: JSON Lines is often saved as .json.

    `read_value` reads the records of a value that is in no array.
    """
    stream = JsonStream(file)
    while stream.peek():
        if stream.peek() == "[":
            yield from (stream.value() for _ in stream.items())
        else:
            yield from read_value(stream) if read_value else [stream.value()]


class JsonStream:
    """Feeds the standard decoder one value at a time, so that a large array is never held whole."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.text = ""
        self.position = 0
        self.line = 1

    def peek(self) -> str:
        while not (found := _NOT_BLANK.search(self.text, self.position)):
            self._advance(len(self.text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def items(self, opening: str = "[", closing: str = "]") -> Iterator[None]:
        """Step through the next array. The caller reads each item."""
        self._expect(opening)
        while self.peek() != closing:
            yield None
            if self.peek() != closing:
                self._expect(",")
        self._expect(closing)

    def keys(self) -> Iterator[str]:
        """Give the keys of the next object. The caller reads the value of each."""
        for _ in self.items("{", "}"):
            key = str(self.value()[1])
            self._expect(":")
            yield key

    def _expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise BadRecord(f"not valid JSON (Expecting {mark!r}). {MEND_JSON}", self.line)
        self.position += 1

    def value(self) -> tuple[int, Any]:
        self.peek()
        line = self.line
        while True:
            try:
                value, end = _JSON.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                error_line = line + self.text.count("\n", self.position, error.pos)
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (cut_short and self._read_more()):
                    raise BadRecord(f"not valid JSON ({error.msg}). {MEND_JSON}", error_line) from error
            except RecursionError as error:
                raise BadRecord(TOO_DEEP, line) from error
            else:
                if end < len(self.text) or not self._read_more():
                    text = self.text[self.position : end]
                    self._advance(end)
                    return line, _within_limit(value, text, line)

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        rest = self.text[self.position :]
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise BadRecord(TOO_LONG, self.line)
        size = min(max(BLOCK_CHARACTERS, len(rest)), MAX_RECORD_CHARACTERS + 1 - len(rest))
        if block := self.file.read(size):
            self.text = rest + _without_nul(block)
            self.position = 0
        return bool(block)


MAX_PYTHON_CHARACTERS = 1_000_000  # Python's parser takes a hundred times the memory
_NOT_PYTHON = ValueError, TypeError, SyntaxError, MemoryError, RecursionError
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_OPENS_OBJECTS = re.compile(r"""\s*(\{\s*["'}]|\[\s*[\[\]{])""")
_ROLE = re.compile(r"<\|role:([^|]+)\|>")
_FIELD_OR_ESCAPE = re.compile(r"\{\{|\}\}|\\[nt\\]|\{([^{}]+)\}")  # in a template
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}


def clean(text: str) -> str:
    """Normalize the line ends, as reading a text file does, and refuse text that cannot be stored."""
    if len(text) > MAX_RECORD_CHARACTERS:
        raise BadRecord(TOO_LONG)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(f"{text[error.start]!a} is half of a character, such as a cut emoji. Remove it") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def unpacked(value: Any, required: bool = False) -> Any:
    """The objects that a cell holds as JSON, or as Python spells them, which is how pandas saves them."""
    if not (isinstance(value, str) and _OPENS_OBJECTS.match(value)):
        return value
    try:
        return parse_json(value)
    except BadRecord:
        with suppress(*_NOT_PYTHON), warnings.catch_warnings(action="ignore"):
            if len(value) <= MAX_PYTHON_CHARACTERS:
                return ast.literal_eval(value.strip())
        if required and re.match(r"\s*\[\s*\{", value):
            raise
        return value


def as_text(value: Any) -> str:
    """A list of texts is one on each line, and any other structure is JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(item, str | int | float) for item in value):
        return "\n".join(map(as_text, value))
    return as_json(value) if isinstance(value, dict | list | tuple | bool) else str(value)


def as_json(value: Any, nulls: bool = False) -> str:
    """Write JSON, usually without null fields, which Parquet adds to give all objects the same keys."""
    if isinstance(value, dict):
        pairs = []
        for key, item in value.items():  # a generator would use up Python's stack before MOST_LEVELS
            if nulls or item is not None:
                pairs.append(f"{as_json(str(key))}: {as_json(item, nulls)}")
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join([as_json(item, nulls) for item in value]) + "]"
    return value if isinstance(value, Number) else _ENCODER.encode(value)


def plain_name(name: object) -> str:
    """In the name of a field, letter case and padding do not count."""
    return str(name).strip().lower()


class Fields:
    """The fields of one object, which remember whether they were used. `prefix` is its dotted name in the record."""

    def __init__(self, record: Any, prefix: str = "") -> None:
        self.record: dict[str, Any] = record if isinstance(record, dict) else {}  # Any other value has no fields.
        self.prefix = prefix
        self._spellings = _spellings(tuple(self.record))
        self._used: set[str] = set()
        self._inner: dict[int, Fields] = {}

    def present(self, wanted: Iterable[str]) -> list[str]:
        """The record's own spellings of those of the plain names that it has."""
        return [name for plain in wanted if plain in self._spellings for name in self._spellings[plain]]

    def filled(self, wanted: Iterable[str]) -> list[str]:
        """A table has every column in every row, so an empty field is as good as none."""
        return [name for name in self.present(wanted) if self.record[name] not in (None, "", [], {})]

    def use(self, name: str) -> Any:
        self._used.add(name)
        return self.record[name]

    def take(self, wanted: Iterable[str]) -> Any:
        """Use the first of these fields that is filled and not used yet. The result is None if there is none."""
        return next((self.use(name) for name in self.filled(wanted) if name not in self._used), None)

    def inner(self, name: str, value: Any) -> "Fields":
        """Return the fields of an object in the field `name`."""
        return self._inner.setdefault(id(value), Fields(value, f"{self.prefix}{name}."))

    def follow(self, dotted: str) -> Iterator[Any]:
        """Give what a dotted name leads to; through a list, that is one value for each item."""
        first, _, rest = (dotted, "", "") if self.present([plain_name(dotted)]) else dotted.partition(".")
        if not (names := self.present([plain_name(first)])):
            raise NoSuchField(f"there is no field {first!r}")
        name = first if first in names else names[0]

        def descend(value: Any) -> Iterator[Any]:
            if not rest or value is None:
                yield value
            elif isinstance(value, list):
                for item in value:
                    yield from descend(item)
            else:
                yield from self.inner(name, value).follow(rest)

        return descend(self.use(name))

    def unused(self) -> Iterator[tuple[str, Any]]:
        """Give the fields that were not used, by dotted name."""
        yield from ((f"{self.prefix}{name}", value) for name, value in self.record.items() if name not in self._used)
        for inner in self._inner.values():
            yield from inner.unused()


class NoSuchField(BadRecord):
    """The caller that has the whole record adds the hint."""


@functools.lru_cache(256)
def _spellings(names: Sequence[str]) -> dict[str, list[str]]:
    """Group the names by their plain name, with the plain spelling first."""
    spellings: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: name != plain_name(name)):
        spellings.setdefault(plain_name(name), []).append(name)
    return spellings


class Template:
    """Joins fields into a text or a chat. A value that spells a field or a role stays text."""

    def __init__(self, text: str) -> None:
        def check(holds: object, expected: str) -> None:
            require(holds, "data.template", text, expected)

        before, *rest = _ROLE.split(text)
        self.roles = [role.strip() for role in rest[::2]]
        self._texts = rest[1::2] or [before]
        self.fields = [name for turn in self._texts for name in _FIELD_OR_ESCAPE.findall(turn) if name]
        has_braces = re.search("[{}]", _FIELD_OR_ESCAPE.sub("", "".join(self._texts)))
        check(not has_braces, "text with fields in braces; write a brace itself as {{ or }}")
        check(not (before and rest), "a chat that starts with a speaker, such as <|role:user|>")
        check(all(self.roles), "a chat whose speakers have names")
        check(self.fields, r"text with at least one field in braces, such as '{title}\n{body}'")

    def fill(self, values: dict[str, str]) -> list[str]:
        """Give the text of each turn, or else the one plain text. It is empty where all its fields are."""

        def filled(turn: str) -> str:
            names = [name for name in _FIELD_OR_ESCAPE.findall(turn) if name]
            if names and not any(map(values.get, names)):
                return ""
            return _FIELD_OR_ESCAPE.sub(lambda found: values[found[1]] if found[1] else _ESCAPES[found[0]], turn)

        return list(map(filled, self._texts))
