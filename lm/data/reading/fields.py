"""The fields of a record, which mean the same in any file format, and `data.template`, which joins several."""

import ast
import functools
import json
import re
import shlex
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from lm.data.reading.parsing import MAX_RECORD_CHARACTERS, TOO_LONG, BadRecord, Number, parse_json
from lm.errors import UserError, require

MAX_PYTHON_CHARACTERS = 1_000_000  # Python's parser takes a hundred times the memory
_NOT_PYTHON = ValueError, TypeError, SyntaxError, MemoryError, RecursionError
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_OPENS_OBJECTS = re.compile(r"""\s*(\{\s*["'}]|\[\s*[\[\]{])""")
_TEMPLATE_PIECE = re.compile(r"\{\{|\}\}|\\[nt\\]|\{(?P<field>[^{}]+)\}|<\|role:(?P<role>[^|]+)\|>|.", re.DOTALL)
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}


def clean(text: str) -> str:
    """Line ends become what they are in a text file."""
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
    """Case and padding do not count."""
    return str(name).strip().lower()


class Fields:
    """The fields of one object, which remember whether they were used. `prefix` is its dotted name in the record."""

    def __init__(self, record: dict[str, Any], prefix: str = "") -> None:
        self.record = record
        self.prefix = prefix
        self._spellings = _spellings(tuple(record))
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
        """The first that is filled and not used yet, or None."""
        return next((self.use(name) for name in self.filled(wanted) if name not in self._used), None)

    def inner(self, name: str, value: dict[str, Any]) -> "Fields":
        """Return the fields of an object in the field `name`."""
        if id(value) not in self._inner:
            self._inner[id(value)] = Fields(value, f"{self.prefix}{name}.")
        return self._inner[id(value)]

    def follow(self, dotted: str) -> Iterator[Any]:
        """Give what a dotted name leads to; through a list, that is one value for each item."""
        first, _, rest = (dotted, "", "") if self.present([plain_name(dotted)]) else dotted.partition(".")
        if not (names := self.present([plain_name(first)])):
            raise NoSuchField(f"there is no field {first!r}")
        name = first if first in names else names[0]
        return self._descend(name, self.use(name), rest)

    def _descend(self, name: str, value: Any, rest: str) -> Iterator[Any]:
        if not rest or value is None:
            yield value
        elif isinstance(value, list):
            for item in value:
                yield from self._descend(name, item, rest)
        elif isinstance(value, dict):
            yield from self.inner(name, value).follow(rest)
        else:
            raise NoSuchField(f"there is no field {rest.partition('.')[0]!r}")

    def unused(self) -> Iterator[tuple[str, Any]]:
        """Give the fields that were not used, by dotted name."""
        yield from ((f"{self.prefix}{name}", value) for name, value in self.record.items() if name not in self._used)
        for inner in self._inner.values():
            yield from inner.unused()


class NoSuchField(BadRecord):
    """Whoever has the whole record adds the hint."""


@functools.lru_cache(256)
def _spellings(names: Sequence[str]) -> dict[str, list[str]]:
    """Group the names by their plain name, with the plain spelling first."""
    spellings: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: name != plain_name(name)):
        spellings.setdefault(plain_name(name), []).append(name)
    return spellings


class _FieldName(str):
    """The name of a field, among the literal pieces of a template."""


class Template:
    """Joins fields into a text or a chat. A value that spells a field or a role stays text."""

    def __init__(self, text: str) -> None:
        def check(holds: object, expected: str) -> None:
            require(holds, "data.template", text, expected)

        self._turns: list[tuple[str | None, list[str]]] = [(None, [])]
        for piece in _TEMPLATE_PIECE.finditer(text):
            check(piece[0] not in ("{", "}"), "text with fields in braces; write a brace itself as {{ or }}")
            if piece["role"]:
                self._turns.append((piece["role"].strip(), []))
            else:
                literal = _ESCAPES.get(piece[0], piece[0])
                self._turns[-1][1].append(_FieldName(piece["field"]) if piece["field"] else literal)
        if len(self._turns) > 1:
            check(not self._turns.pop(0)[1], "a chat that starts with a speaker, such as <|role:user|>")
            check(all(role for role, _ in self._turns), "a chat whose speakers have names")
        self.fields: list[str] = [
            piece for _, pieces in self._turns for piece in pieces if isinstance(piece, _FieldName)
        ]
        check(self.fields, r"text with at least one field in braces, such as '{title}\n{body}'")

    def require_fixed_speakers(self) -> None:
        for role, _ in self._turns:
            if role and (field := re.search(r"\{([^{}]+)\}", role)):
                raise UserError(
                    f"data.template cannot take a speaker from a field, as in <|role:{role}|>. For a log with one "
                    f"message to a row, leave it out and set data.speaker_field={shlex.quote(field[1])}."
                )

    def fill(self, value_of: Callable[[str], str]) -> list[tuple[str | None, str]]:
        """The role and text of each turn, without those whose fields are all empty. Plain text has no role."""
        values = {name: value_of(name) for name in self.fields}
        if not any(value.strip() for value in values.values()):
            return []
        turns = []
        for role, pieces in self._turns:
            own = [values[piece] for piece in pieces if isinstance(piece, _FieldName)]
            if any(own) or (pieces and not own):
                turns.append((role, "".join(values[p] if isinstance(p, _FieldName) else p for p in pieces)))
        return turns
