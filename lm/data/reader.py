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
from lm.data.formats import RECORD_READERS, BadRecord, format_suffixes, read_blocks, read_parquet
from lm.data.passages import Passage, plain_document
from lm.data.records import record_passages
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
        done = unreported = 0
        with progress(title, sum(path.stat().st_size for path in self.source.files)) as update:
            for path in self.source.files:
                with path.open("rb") as file:
                    for passage in self._read_file(path, file):
                        yield passage
                        unreported += len(passage.text)
                        if unreported > CHARACTERS_BETWEEN_UPDATES:
                            update(done + file.tell())
                            unreported = 0
                done += path.stat().st_size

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
        unit, number = "row" if suffix == ".parquet" else "line", None
        try:
            if suffix == ".parquet" or suffix in RECORD_READERS:
                for number, record in read_parquet(binary) if suffix == ".parquet" else RECORD_READERS[suffix](text):
                    left_out: list[str] = []
                    yield from record_passages(record, self.config.text_field, left_out)
                    for what in left_out:
                        self._note(what, f"{path}, {unit} {number}")
            else:
                yield from plain_document(read_blocks(text))
        except BadRecord as error:
            place = f", {unit} {error.line or number}" if error.line or number else ""
            raise UserError(f"{path}{place}: {error}.") from error
        except UnicodeError as error:
            raise UserError(
                f"{path} is not {self.config.encoding} text ({getattr(error, 'reason', error)}). If it is text, name "
                "its encoding, such as data.encoding=utf-16, data.encoding=cp1252 or data.encoding=cp932."
            ) from error
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"{path} cannot be read ({error}). Check that it is whole and rightly named.") from error

    def _note(self, what: str, place: str) -> None:
        self._left_out[what] += 1
        self._first_place.setdefault(what, place)
