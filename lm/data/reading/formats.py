"""File formats: each reader streams the records of a file, with the place where each begins."""

import bz2
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from backports import zstd

TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".log")
KNOWN_SUFFIXES = (*TEXT_SUFFIXES, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_RECORD_CHARACTERS = 32_000_000
BLOCK_CHARACTERS = 1 << 20
TOO_LONG = f"the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it, or save it as a .txt file"
TOO_DEEP = "the record is nested too deeply (the limit is about 900 levels). Flatten it"
DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # Large dumps are often made with --long=31, which is refused by default.
    ".zst": lambda file: zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31}),
}
READ_ERRORS = OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError

Records = Iterator[tuple[int, Any]]


class Number(str):
    """It stays as it was spelt, so a message of 1.50 is the same text as in a CSV file."""

    __slots__ = ()


# NaN is pandas' empty cell.
_JSON = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None, strict=False)
_NOT_BLANK = re.compile(r"\S")


class BadRecord(Exception):
    """What is wrong and the cure; whoever catches it adds the file."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


def format_suffixes(path: Path) -> tuple[str, str]:
    """The suffix that names the format, and the one that names the compression, if any."""
    name = Path(path.name.lower())
    return (Path(name.stem).suffix, name.suffix) if name.suffix in DECOMPRESSORS else (name.suffix, "")


def read_blocks(file: IO[str]) -> Iterator[str]:
    while block := file.read(BLOCK_CHARACTERS):
        yield _without_nul(block)


def read_lines(file: IO[str]) -> Iterator[str]:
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
    for number, line in enumerate(read_lines(file), start=1):
        if line := line.lstrip("\ufeff").strip():  # files joined with cat keep their BOMs
            yield number, parse_json(line, number)


def read_json(file: IO[str], read_value: Callable[["JsonStream"], Records] | None = None) -> Records:
    """The items of an array, or values one after another: JSON Lines is often saved as .json.

    `read_value` reads the records of a value that is in no array.
    """
    stream = JsonStream(file)
    while stream.peek():
        if not stream.take("["):
            yield from read_value(stream) if read_value else [stream.value()]
            continue
        while not stream.take("]"):
            yield stream.value()
            if not stream.take(",") and stream.peek() != "]":
                raise BadRecord("not valid JSON (Expecting ',' or ']'). Fix the file", stream.line)


class JsonStream:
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


def read_parquet(file: IO[bytes], is_wanted: Callable[[str], bool]) -> Records:
    """The wanted columns, and those that hold text. Others, such as images, can be far larger."""
    from pyarrow import ArrowException, parquet  # slow to import

    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        kinds = {column.name: str(column.type) for column in table.schema_arrow}
        texts = {name for name, kind in kinds.items() if "string" in kind and "binary" not in kind}
        columns = [name for name in kinds if is_wanted(name) or name in texts] or None
        batches = table.iter_batches(batch_size=64, columns=columns, use_threads=False)
        yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1)
    except ArrowException as error:
        raise BadRecord(f"not a readable Parquet file ({error}). Export it again") from error
