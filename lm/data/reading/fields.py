"""The fields of a record, which mean the same in any file format, and `data.template`, which joins several."""

import ast
import functools
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from lm.data.reading.parsing import MAX_RECORD_CHARACTERS, TOO_LONG, BadRecord, Number, parse_json
from lm.errors import require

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
