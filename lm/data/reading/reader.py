"""Streams the passages of a list of files, and says where anything goes wrong."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lm.console import progress
from lm.data.config import DataConfig
from lm.data.reading.formats import DECOMPRESSORS, FORMATS, READ_ERRORS, OpenFile, format_suffixes
from lm.data.reading.omissions import Omissions
from lm.data.reading.parsing import TOO_DEEP, BadRecord, Records, read_blocks
from lm.data.reading.passages import Passage, plain_document
from lm.data.reading.records import RecordReader
from lm.data.reading.sources import TextSource
from lm.errors import UserError

CHARACTERS_BETWEEN_UPDATES = 100_000


class Reader:
    """Reads one source, as often as it is asked."""

    # A change that gives a file other tokens needs a new edition, since stored runs go on with the earlier ones.
    edition = 3
    formats = FORMATS

    def __init__(self, source: TextSource, config: DataConfig) -> None:
        self.source = source
        self.config = config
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
            if format := self.formats.get(suffix):
                records = self._records
                opened = OpenFile(binary, text, self.config, self.edition, records.wanted, records.finds_text)
                yield from self._read_records(format.read(opened), path, format.unit)
            else:
                yield from plain_document(read_blocks(text))
        except BadRecord as error:
            place = f"{path}, line {error.line}" if error.line else path
            raise UserError(f"{place}: {error}.") from error
        except UnicodeError as error:
            raise UserError(
                f"{path} is not {self.config.encoding} text ({getattr(error, 'reason', error)}). If it is text, name "
                "its encoding, such as data.encoding=utf-16, data.encoding=cp1252 or data.encoding=cp932."
            ) from error
        except READ_ERRORS as error:
            raise UserError(f"{path} cannot be read ({error}). Check that it is whole and rightly named.") from error

    def _read_records(self, records: Records, path: Path, unit: str) -> Iterator[Passage]:
        for number, record in records:
            self.omissions.place = path, unit, number
            try:
                yield from self._record_passages(record)
            except BadRecord as error:
                raise UserError(f"{path}, {unit} {number}: {error}.") from error
            except RecursionError as error:
                raise UserError(f"{path}, {unit} {number}: {TOO_DEEP}.") from error

    def _record_passages(self, record: Any) -> Iterator[Passage]:
        return self._records.passages(record)


class SecondReader(Reader):
    """For stored runs: it knows fewer marks of a bad turn, and takes the quotes in any one-column table as such."""

    edition = 2
