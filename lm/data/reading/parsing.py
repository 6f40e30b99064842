"""What the readers of all formats build on: lines and JSON values, streamed within limits."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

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
