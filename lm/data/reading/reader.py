"""Streams the passages of a list of files, and says where anything goes wrong."""

import copy
import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from lm.console import progress
from lm.data.cache import digest
from lm.data.config import DataConfig
from lm.data.reading.files import File, Streams, unzipped
from lm.data.reading.formats import ARCHIVE, FORMATS, LATEST_EDITION, WEECHAT, OpenFile
from lm.data.reading.logs.finding import Logs
from lm.data.reading.omissions import Omissions
from lm.data.reading.parsing import TOO_DEEP, BadRecord, Records, read_blocks
from lm.data.reading.passages import Passage, plain_document, plain_documents
from lm.data.reading.records import RecordReader
from lm.data.reading.sources import TextSource, nothing_to_read, some
from lm.data.speakers import plain_speaker
from lm.errors import UserError

CHARACTERS_BETWEEN_UPDATES = 100_000
_AS_MESSAGES = 'Save each chat as {"messages": [{"role": ..., "content": ...}, ...]}'
MARKERS = {
    "<|endoftext|>": 'Save each document as a file, or as a line of JSON such as {"text": ...}',
    **dict.fromkeys(
        ["<|im_start|>", "<|start_header_id|>", "<|assistant|>", "<start_of_turn>", "[/INST]"], _AS_MESSAGES
    ),
}
_MARKER = re.compile("|".join(map(re.escape, MARKERS)))
_last_logs: dict[str, Logs] = {}  # those of data.path and data.val_path, so that a command parses each once


class Reader:
    """Reads one source, as often as it is asked. The conversations of its logs come last."""

    edition = LATEST_EDITION
    formats = FORMATS

    def __init__(self, source: TextSource, config: DataConfig, known_people: dict[str, str] | None = None) -> None:
        """`known_people` are the names that an earlier text gave. Those of this one are added to it."""
        self.source = source
        self.config = config
        self.known_people = {} if known_people is None else known_people
        self.new_names: dict[str, str] = {}  # of speakers
        self.omissions = Omissions()  # of the last reading

    @cached_property
    def logs(self) -> Logs:
        files: list[File] = []
        skipped: list[Path] = []
        for readable, unknown in map(unzipped, self.source.files):
            files += readable
            skipped += unknown
        if not files:
            raise nothing_to_read(self.source.name, self.source.skipped + skipped)
        source = self.source
        key = digest(repr(source), source.content_key(), self.config.reading, self.edition, self.known_people)
        if key not in _last_logs:
            logs = Logs(self._of_its_edition(files), self.config, source, self.edition, self.known_people)
            if skipped:
                logs.omissions.warn(f"Skipped files of no known format: {len(skipped):,} ({{}})", some(skipped, 3))
            _last_logs[key] = logs
            for old in list(_last_logs)[:-2]:
                del _last_logs[old]
        self.known_people.update(_last_logs[key].conversations.people.known)
        return _last_logs[key]

    @property
    def files(self) -> Sequence[File]:
        """Those that are no logs."""
        return self.logs.others

    def _of_its_edition(self, files: list[File]) -> list[File]:
        """The earlier editions skipped WeeChat's logs in a folder."""
        kept = [file for file in files if self.edition > 3 or file.suffix != WEECHAT or file.path in self.source.named]
        return kept or files

    def passages(self, title: str) -> Iterator[Passage]:
        """Read everything from the start, under a progress bar."""

        @cache
        def final_name(role: str) -> str:
            role = (self.edition > 3 and plain_speaker(role)) or role
            return self.new_names.get(role, role)

        self.omissions = copy.deepcopy(self.logs.omissions)
        self._records = RecordReader(self.config, self.omissions, self.edition)
        has_text = False
        for passage in self._all_passages(title):
            name = passage.role and final_name(passage.role)
            yield passage if name == passage.role else passage._replace(role=name)
            has_text = has_text or bool(passage.text)
        if not has_text:
            cure = " ".join(self.omissions.warnings(0)) or "Check the path and data.text_field."
            raise UserError(f"{self.source.name} is empty: it holds no text. {cure}")

    def _all_passages(self, title: str) -> Iterator[Passage]:
        conversations = self.logs.conversations
        done = unreported = 0
        with progress(title, sum(file.size for file in self.files) + conversations.size) as update:
            for file in self.files:
                with file.open(self.config.encoding) as streams:
                    for passage in self._read_file(file, streams):
                        yield passage
                        if passage.role is None and (marker := _MARKER.search(passage.text)):
                            said = f"{marker[0]} is trained on as ordinary text, in {{}}. {MARKERS[marker[0]]}"
                            self.omissions.warn(said, file.path)
                        unreported += len(passage.text)
                        if unreported > CHARACTERS_BETWEEN_UPDATES:
                            update(done + streams.stored.tell())
                            unreported = 0
                done += file.size
            yield from conversations.passages(lambda size: update(done + size))

    def _read_file(self, file: File, streams: Streams) -> Iterator[Passage]:
        if format := self.formats.get(file.suffix):
            records = self._records
            opened = OpenFile(
                streams.binary, streams.text, self.config, self.edition, records.wanted, records.finds_text
            )
            return self._read_records(format.read(opened), file.path, format.unit)
        return (plain_documents if self.edition > 3 else plain_document)(read_blocks(streams.text))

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


class ThirdReader(Reader):
    """For the stored runs of lm 0.3."""

    edition = 3


class SecondReader(Reader):
    """For stored runs. It knows no logs, no zips and fewer shapes, and never doubts a one-column table's quotes."""

    edition = 2

    @cached_property
    def logs(self) -> Logs:
        return Logs([], DataConfig(), self.source, self.edition, {})

    @property
    def files(self) -> Sequence[File]:
        return self._of_its_edition(
            [File.on_disk(path) for path in self.source.files if path.suffix.lower() != ARCHIVE]
        )
