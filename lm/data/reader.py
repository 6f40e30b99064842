"""Streams the passages of a list of files, and says where anything goes wrong."""

import codecs
import gzip
import io
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lm.console import progress
from lm.data.config import DataConfig
from lm.data.formats import (
    TOO_DEEP,
    BadRecord,
    Records,
    format_suffixes,
    read_blocks,
    read_json,
    read_jsonl,
    read_parquet,
    read_table,
)
from lm.data.passages import Passage, plain_document
from lm.data.records import record_passages, top_fields
from lm.data.sources import Source
from lm.errors import UserError

CHARACTERS_BETWEEN_UPDATES = 100_000


class Reader:
    def __init__(self, source: Source, config: DataConfig) -> None:
        self.source, self.config = source, config
        self._left_out: Counter[str] = Counter()
        self._first_place: dict[str, str] = {}

    def passages(self, title: str) -> Iterator[Passage]:
        """Read everything from the start, under a progress bar."""
        self._left_out.clear()
        bytes_done = characters = reported = 0
        with progress(title, sum(path.stat().st_size for path in self.source.files)) as update:
            for path in self.source.files:
                with path.open("rb") as file:
                    for passage in self._read_file(path, file):
                        yield passage
                        characters += len(passage.text)
                        if characters > reported + CHARACTERS_BETWEEN_UPDATES:
                            update(bytes_done + file.tell())
                            reported = characters
                bytes_done += path.stat().st_size
        if not characters:
            raise UserError(f"{self.source.name} is empty: it holds no text. Check the path and data.text_field.")

    def warnings(self) -> list[str]:
        """What the last reading left out."""
        return [
            f"Left out {what}: {count:,}, the first in {self._first_place[what]}."
            for what, count in self._left_out.items()
        ]

    def _read_file(self, path: Path, file: io.BufferedReader) -> Iterator[Passage]:
        suffix, gzipped = format_suffixes(path)
        binary: Any = gzip.GzipFile(fileobj=file) if gzipped else file
        encoding = "utf-8-sig" if codecs.lookup(self.config.encoding).name == "utf-8" else self.config.encoding
        text = io.TextIOWrapper(binary, encoding)
        fields = top_fields(self.config.text_field)
        try:
            if suffix in (".jsonl", ".ndjson"):
                yield from self._read_records(read_jsonl(text), path)
            elif suffix == ".json":
                yield from self._read_records(read_json(text), path)
            elif suffix in (".csv", ".tsv"):
                yield from self._read_records(read_table(text, fields), path)
            elif suffix == ".parquet":
                yield from self._read_records(read_parquet(binary, fields), path, unit="row")
            else:
                yield from plain_document(read_blocks(text))
        except BadRecord as error:
            raise UserError(f"{path}{f', line {error.line}' if error.line else ''}: {error}.") from error
        except UnicodeError as error:
            raise UserError(
                f"{path} is not {self.config.encoding} text ({getattr(error, 'reason', error)}). If it is text, name "
                "its encoding, such as data.encoding=utf-16, data.encoding=cp1252 or data.encoding=cp932."
            ) from error
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"{path} cannot be read ({error}). Check that it is whole and rightly named.") from error

    def _read_records(self, records: Records, path: Path, unit: str = "line") -> Iterator[Passage]:
        for number, record in records:
            left_out: list[str] = []
            try:
                yield from record_passages(record, self.config.text_field, left_out)
            except BadRecord as error:
                raise UserError(f"{path}, {unit} {number}: {error}.") from error
            except RecursionError as error:
                raise UserError(f"{path}, {unit} {number}: {TOO_DEEP}.") from error
            for what in left_out:
                self._left_out[what] += 1
                self._first_place.setdefault(what, f"{path}, {unit} {number}")
