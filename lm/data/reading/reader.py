"""Streams the passages of a list of files, and says where anything goes wrong."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from lm.console import progress
from lm.data.config import DataConfig
from lm.data.reading.fields import plain_name
from lm.data.reading.formats import (
    DECOMPRESSORS,
    READ_ERRORS,
    TOO_DEEP,
    BadRecord,
    Records,
    format_suffixes,
    read_blocks,
    read_json,
    read_jsonl,
    read_parquet,
)
from lm.data.reading.omissions import Omissions
from lm.data.reading.passages import Passage, plain_document
from lm.data.reading.records import RecordReader
from lm.data.reading.sources import TextSource
from lm.data.reading.tables import find_separator, read_rows, read_table
from lm.errors import UserError

CHARACTERS_BETWEEN_UPDATES = 100_000


class Reader:
    # A change that gives a file other tokens needs a new edition, since stored runs go on with the earlier ones.
    edition = 3

    def __init__(self, source: TextSource, config: DataConfig) -> None:
        self.source, self.config = source, config
        self.new_names: dict[str, str] = {}  # of speakers
        self.omissions = Omissions()  # of the last reading

    def passages(self, title: str) -> Iterator[Passage]:
        """Read everything from the start, under a progress bar."""
        self.omissions = Omissions()
        self._records = RecordReader(self.config, self.omissions, self.edition)
        bytes_done = characters = reported = 0
        with progress(title, sum(path.stat().st_size for path in self.source.files)) as update:
            for path in self.source.files:
                with path.open("rb") as file:
                    for passage in self._read_file(path, file):
                        name = self.new_names.get(passage.role or "")
                        yield passage._replace(role=name) if name else passage
                        characters += len(passage.text)
                        if characters > reported + CHARACTERS_BETWEEN_UPDATES:
                            update(bytes_done + file.tell())
                            reported = characters
                bytes_done += path.stat().st_size
        if not characters:
            cure = " ".join(self.omissions.warnings(0)) or "Check the path and data.text_field."
            raise UserError(f"{self.source.name} is empty: it holds no text. {cure}")

    def _read_file(self, path: Path, file: io.BufferedReader) -> Iterator[Passage]:
        suffix, compression = format_suffixes(path)
        binary: Any = DECOMPRESSORS[compression](file) if compression else file
        encoding = "utf-8-sig" if codecs.lookup(self.config.encoding).name == "utf-8" else self.config.encoding
        text = io.TextIOWrapper(binary, encoding)
        try:
            if suffix in (".jsonl", ".ndjson"):
                yield from self._read_records(read_jsonl(text), path)
            elif suffix == ".json":
                yield from self._read_records(self._json(text), path)
            elif suffix in (".csv", ".tsv"):
                yield from self._read_records(self._table(text, suffix), path)
            elif suffix == ".parquet":
                rows = read_parquet(binary, lambda name: plain_name(name) in self._records.wanted)
                yield from self._read_records(rows, path, unit="row")
            else:
                yield from plain_document(read_blocks(text))
        except BadRecord as error:
            raise UserError(f"{path}{f', line {error.line}' if error.line else ''}: {error}.") from error
        except UnicodeError as error:
            raise UserError(
                f"{path} is not {self.config.encoding} text ({getattr(error, 'reason', error)}). If it is text, name "
                "its encoding, such as data.encoding=utf-16, data.encoding=cp1252 or data.encoding=cp932."
            ) from error
        except READ_ERRORS as error:
            raise UserError(f"{path} cannot be read ({error}). Check that it is whole and rightly named.") from error

    def _read_records(self, records: Records, path: Path, unit: str = "line") -> Iterator[Passage]:
        for number, record in records:
            self.omissions.place = path, unit, number
            try:
                yield from self._record_passages(record)
            except BadRecord as error:
                raise UserError(f"{path}, {unit} {number}: {error}.") from error
            except RecursionError as error:
                raise UserError(f"{path}, {unit} {number}: {TOO_DEEP}.") from error

    def _json(self, file: IO[str]) -> Records:
        return read_json(file, read_rows)

    def _table(self, file: IO[str], suffix: str) -> Records:
        def header(line: str) -> tuple[bool, str]:
            return find_separator(line, "\t" if suffix == ".tsv" else ",", self._records.finds_text)

        doubts_one_column = suffix == ".tsv" and self.edition > 2
        return read_table(file, header, self._records.wanted, self.config.quotes, doubts_one_column=doubts_one_column)

    def _record_passages(self, record: Any) -> Iterator[Passage]:
        return self._records.passages(record)


class SecondReader(Reader):
    """For stored runs: it knows fewer marks of a bad turn, and takes the quotes in any one-column table as such."""

    edition = 2
