"""Streams the passages of a list of files, and says where anything goes wrong."""

import copy
import re
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

from lm.console import progress
from lm.data.cache import digest
from lm.data.config import DataConfig
from lm.data.reading.first_edition import FIRST_FORMATS, first_passages
from lm.data.reading.formats import (
    ARCHIVE,
    FORMATS,
    LATEST_EDITION,
    WEECHAT,
    File,
    OpenFile,
    Streams,
    format_suffixes,
    unzipped,
)
from lm.data.reading.logs.finding import Logs
from lm.data.reading.omissions import Omissions
from lm.data.reading.parsing import BadRecord, at_line, read_blocks
from lm.data.reading.passages import Part, Passage, joined, plain_document, plain_documents, renamed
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
    """Reads a path's text, as often as it is asked. In each entry of a list, the conversations of logs come last.

    An earlier edition gives stored runs the tokens that they started with. The third is that of lm 0.3. The second
    knows no logs and no zips, and the first also no compression but gzip.
    """

    edition = LATEST_EDITION

    def __init__(
        self,
        source: TextSource,
        config: DataConfig,
        known_people: dict[str, str] | None = None,
        edition: int = LATEST_EDITION,
    ) -> None:
        """`known_people` are the names that an earlier text gave. Those of this one are added to it."""
        self.source = source
        self.edition = edition
        self.config = config
        self.by_entry = source.by_entry if edition > 3 else [source.files]
        self.known_people = {} if known_people is None else known_people
        self.new_names: dict[str, str] = {}  # of speakers
        self.omissions = Omissions()  # of the last reading
        self.warnings: list[str] = []  # of the first, once `survey` has made that

    @cached_property
    def logs(self) -> Logs:
        files: list[File] = []
        skipped: list[Path] = []
        for entry, paths in enumerate(self.by_entry):
            for readable, unknown in map(unzipped, filter(self._is_in_edition, paths)):
                files += [file._replace(entry=entry) for file in readable]
                skipped += unknown
        if not files:
            raise nothing_to_read(self.source.name, self.source.skipped + skipped)
        source = self.source
        key = digest(repr(source), source.content_key(), self.config.reading, self.edition, self.known_people)
        if key not in _last_logs:
            if self.edition < 4:  # These skipped WeeChat's logs in a folder.
                files = [file for file in files if file.suffix != WEECHAT or file.path in source.named] or files
            logs = Logs(files, self.config, source, self.edition, self.known_people)
            if skipped:
                logs.omissions.warn(f"Skipped files of no known format: {len(skipped):,} ({{}})", some(skipped, 3))
            _last_logs[key] = logs
            for old in list(_last_logs)[:-2]:
                del _last_logs[old]
        self.known_people.update(_last_logs[key].conversations.people.known)
        return _last_logs[key]

    @property
    def files(self) -> list[File]:
        """The files that are no logs."""
        return self.logs.others

    def _is_in_edition(self, path: Path) -> bool:
        if self.edition == 1 and format_suffixes(path)[1] not in ("", ".gz"):
            return False
        return self.edition > 2 or path.suffix.lower() != ARCHIVE

    @property
    def parts(self) -> list[Part]:
        """The text of each entry of the path."""
        return [partial(self._entry_passages, entry) for entry in range(len(self.by_entry))]

    def passages(self, title: str) -> Iterator[Passage]:
        """Read everything from the start, under a progress bar."""
        self.omissions = copy.deepcopy(self.logs.omissions)
        has_text = False
        for passage in joined(self.parts)(title):
            yield passage
            has_text = True
        if not has_text:
            hint = " ".join(self.omissions.warnings(0)) or "Check the path and data.text_field."
            raise UserError(f"{self.source.name} is empty: it holds no text. {hint}")

    def _entry_passages(self, entry: int, title: str) -> Iterator[Passage]:
        def final_name(role: str) -> str:
            role = (self.edition > 3 and plain_speaker(role)) or role
            return self.new_names.get(role, role)

        return renamed(self._read_entry(entry, title), final_name)

    def _read_entry(self, entry: int, title: str) -> Iterator[Passage]:
        conversations = self.logs.conversations
        records = RecordReader(self.config, self.omissions, self.edition)
        files = [file for file in self.files if file.entry == entry]
        done = unreported = 0
        with progress(title, sum(file.size for file in files) + conversations.size) as update:
            for file in files:
                with file.open(self.config.encoding) as streams:
                    for passage in self._read_file(file, streams, records):
                        yield passage
                        if passage.role is None and (marker := _MARKER.search(passage.text)):
                            said = f"{marker[0]} is trained on as ordinary text, in {{}}. {MARKERS[marker[0]]}"
                            self.omissions.warn(said, file.path)
                        unreported += len(passage.text)
                        if unreported > CHARACTERS_BETWEEN_UPDATES:
                            update(done + streams.stored.tell())
                            unreported = 0
                done += file.size
            yield from conversations.passages(entry, lambda size: update(done + size))

    def _read_file(self, file: File, streams: Streams, records: RecordReader) -> Iterator[Passage]:
        read = (FIRST_FORMATS if self.edition == 1 else FORMATS).get(file.suffix)
        if not read:
            yield from (plain_documents if self.edition > 3 else plain_document)(read_blocks(streams.text))
            return
        opened = OpenFile(streams.binary, streams.text, self.config, self.edition, records.wanted, records.finds_text)
        unit = file.unit
        for number, record in read(opened):
            self.omissions.place = file.path, unit, number
            try:
                if self.edition == 1:
                    yield from first_passages(record, self.config.text_field)
                else:
                    yield from records.passages(record)
            except (BadRecord, RecursionError) as error:
                raise at_line(error, number) from error
