"""File formats: each reader streams the records of a file, with the place where each begins."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".log")
KNOWN_SUFFIXES = (*TEXT_SUFFIXES, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_RECORD_CHARACTERS = 32_000_000
BLOCK_CHARACTERS = 1 << 20
SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 20
TOO_LONG = f"the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it, or save it as a .txt file"
TOO_DEEP = "the record is nested too deeply (the limit is about 900 levels). Flatten it"

Records = Iterator[tuple[int, Any]]
# Numbers stay as they were spelt, so a message of 1.50 is the same text as in a CSV file. NaN is pandas' empty cell.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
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


def matching(names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    """The names that are among `wanted`, but for case and padding."""
    return [name for word in wanted for name in names if name.strip().lower() == word.strip().lower()]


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


def parse_json(text: str, line: int | None = None) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        cure = "If the file is one array or indented JSON, name it .json" if text in ("[", "{") else "Fix the line"
        raise BadRecord(f"not valid JSON ({error.msg}, column {error.colno}). {cure}", line) from error
    except RecursionError as error:
        raise BadRecord(TOO_DEEP, line) from error


def read_jsonl(file: IO[str]) -> Records:
    for number, line in enumerate(_read_lines(file), start=1):
        if line := line.lstrip("\ufeff").strip():  # files joined with cat keep their BOMs
            yield number, parse_json(line, number)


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


def read_table(file: IO[str], fields: Sequence[str]) -> Records:
    """The header is the first row that names one of `fields`: spreadsheets put titles and `sep=` above it."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = _read_lines(file)
    if not (top := list(islice(lines, HEADER_SEARCH_LINES))):
        return
    filled = [index for index, line in enumerate(top) if line.strip(SEPARATORS + " \n")]
    above = next((index for index in filled if matching(_header(top[index])[0], fields)), filled[0] if filled else 0)
    columns, separator = _header(top[above])
    if twice := [name for name in matching(columns, fields) if columns.count(name) > 1]:
        raise BadRecord(f"two columns are named {twice[0]!r}. Rename one", above + 1)
    yield from ((index + 1, None) for index in filled if index < above)  # to be counted as left out
    rows = csv.reader(chain(top[above:], lines), delimiter=separator, strict=True)
    number = above + 1
    try:
        columns = next(rows)
        number = above + rows.line_num + 1
        for row in rows:
            if any(row[len(columns) :]):
                raise csv.Error(f"{len(row)} cells under the {len(columns)} column names of line {above + 1}")
            if any(cell.strip() for cell in row):
                yield number, dict(zip(columns, row, strict=False))
            number = above + rows.line_num + 1
    except csv.Error as error:
        raise BadRecord(f'a broken row ({error}). Put the cell in "quotes" and double those in it', number) from error


def _header(line: str) -> tuple[list[str], str]:
    """The cells and separator of a line. Only the header is sniffed: prose is full of commas and semicolons."""
    try:
        separator = csv.Sniffer().sniff(line[:4096], SEPARATORS).delimiter
    except csv.Error:
        separator = "\0"  # one column
    return next(csv.reader([line], delimiter=separator)), separator


def read_parquet(file: IO[bytes], fields: Sequence[str]) -> Records:
    from pyarrow import ArrowException, parquet  # slow to import

    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        columns = matching(table.schema_arrow.names, list(dict.fromkeys(fields))) or None
        batches = table.iter_batches(batch_size=64, columns=columns, use_threads=False)
        yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1)
    except ArrowException as error:
        raise BadRecord(f"not a readable Parquet file ({error}). Export it again") from error
