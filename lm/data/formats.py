"""File formats: each reader streams the records of a file, with the place where each begins."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

MAX_RECORD_CHARACTERS = 32_000_000
BLOCK_CHARACTERS = 1 << 20
TOO_LONG = f"the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it, or save it as a .txt file"
TOO_DEEP = "the record is nested too deeply (the limit is about 900 levels). Flatten it"

Records = Iterator[tuple[int, Any]]
# Numbers stay as they were spelt, so a message of "007" or 1.50 is the same text as in a CSV file.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
_NOT_BLANK = re.compile(r"\S")


class BadRecord(Exception):
    """What is wrong and the cure; whoever catches it adds the file."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


def format_suffixes(path: Path) -> tuple[str, bool]:
    """The suffix that names the format, and whether the file is gzipped."""
    name = path.name.lower()
    return Path(name.removesuffix(".gz")).suffix, name.endswith(".gz")


def read_blocks(file: IO[str]) -> Iterator[str]:
    while block := file.read(BLOCK_CHARACTERS):
        yield _without_nul(block)


def _read_lines(file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise BadRecord(TOO_LONG, number)
        yield _without_nul(line)


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise UnicodeError("it holds NUL bytes")
    return text


def read_jsonl(file: IO[str]) -> Records:
    for number, line in enumerate(_read_lines(file), start=1):
        if line := line.lstrip("\ufeff").strip():  # files joined with cat keep their BOMs
            try:
                yield number, _JSON.decode(line)
            except json.JSONDecodeError as error:
                raise BadRecord(f"not valid JSON ({error.msg}, column {error.colno}). Fix the line", number) from error
            except RecursionError as error:
                raise BadRecord(TOO_DEEP, number) from error


def read_json(file: IO[str]) -> Records:
    """The items of an array, or values one after another: JSON Lines is often saved as .json."""
    stream = _JsonStream(file)
    while stream.peek():
        if not stream.take("["):
            yield stream.value()
            continue
        while not stream.take("]"):
            yield stream.value()
            if not stream.take(",") and stream.peek() != "]":
                raise BadRecord("not valid JSON (Expecting ',' or ']'). Fix the file", stream.line)


class _JsonStream:
    """Feeds the standard decoder one value at a time, so that a large array is never held whole."""

    def __init__(self, file: IO[str]) -> None:
        self.file, self.text, self.position, self.line = file, "", 0, 1

    def peek(self) -> str:
        while not (found := _NOT_BLANK.search(self.text, self.position)):
            self._advance(len(self.text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self.position += found
        return found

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
                    raise BadRecord(f"not valid JSON ({error.msg}). Fix the file", error_line) from error
            except RecursionError as error:
                raise BadRecord(TOO_DEEP, line) from error
            else:
                if end < len(self.text) or not self._read_more():
                    self._advance(end)
                    return line, value

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        rest = self.text[self.position :]
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise BadRecord(TOO_LONG, self.line)
        size = min(max(BLOCK_CHARACTERS, len(rest)), MAX_RECORD_CHARACTERS + 1 - len(rest))
        if block := self.file.read(size):
            self.text, self.position = rest + _without_nul(block), 0
        return bool(block)


def read_table(file: IO[str]) -> Records:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = _read_lines(file)
    number, header = next(((n, line) for n, line in enumerate(lines, start=1) if line.strip(",;\t\n ")), (0, ""))
    try:
        # The header alone: prose in the rows is full of commas and semicolons.
        separator = csv.Sniffer().sniff(header[:4096], delimiters=",;\t|").delimiter
    except csv.Error:
        separator = "\0"  # one column
    rows = csv.reader(chain([header], lines), delimiter=separator, strict=True)
    above = number - 1
    try:
        columns = next(rows)
        number = above + rows.line_num + 1
        for row in rows:
            if any(cell.strip() for cell in row):
                if any(row[len(columns) :]):
                    raise csv.Error(f"{len(row)} cells under {len(columns)} column names")
                yield number, dict(zip(columns, row, strict=False))
            number = above + rows.line_num + 1
    except csv.Error as error:
        raise BadRecord(f'a broken row ({error}). Put the cell in "quotes" and double those in it', number) from error


def read_parquet(file: io.BufferedIOBase) -> Records:
    from pyarrow import ArrowException, parquet  # slow to import

    try:
        batches = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(256, use_threads=False)
        yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1)
    except ArrowException as error:
        raise BadRecord(f"not a readable Parquet file ({error}). Export it again") from error


RECORD_READERS: dict[str, Callable[[IO[str]], Records]] = {
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
}
KNOWN_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".log", *RECORD_READERS, ".parquet")
