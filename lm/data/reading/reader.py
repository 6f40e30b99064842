"""Streams the passages of a list of files, and names the place where anything goes wrong."""

import re
from collections.abc import Iterator
from functools import cached_property, partial
from typing import TextIO

from lm.console import progress
from lm.data.cache import digest
from lm.data.config import DataConfig
from lm.data.reading.first_edition import FIRST_FORMATS, first_passages
from lm.data.reading.formats import FORMATS, LATEST_EDITION, OpenFile
from lm.data.reading.logs.finding import Logs
from lm.data.reading.omissions import Omissions
from lm.data.reading.parsing import read_blocks
from lm.data.reading.passages import Part, Passage, joined, renamed
from lm.data.reading.records import RecordReader
from lm.data.reading.sources import File, TextSource, find_source
from lm.data.speakers import plain_speaker

PASSAGES_BETWEEN_UPDATES = 100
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
        self.known_people = {} if known_people is None else known_people
        self.new_names: dict[str, str] = {}  # of speakers
        self.omissions = Omissions()
        self.warnings: list[str] = []  # of the first reading, once `survey` has made that

    @classmethod
    def of(cls, config: DataConfig, known_people: dict[str, str] | None = None) -> "Reader":
        """Make the reader of data.path."""
        return cls(find_source("data.path", config.path, config.sha256), config, known_people)

    @cached_property
    def logs(self) -> Logs:
        source = self.source
        key = digest(repr(source), source.content_key(), self.config.reading, self.edition, self.known_people)
        if key not in _last_logs:
            _last_logs[key] = Logs(source, self.config, self.edition, self.known_people)
            for old in list(_last_logs)[:-2]:
                del _last_logs[old]
        self.known_people.update(_last_logs[key].people.known)
        return _last_logs[key]

    @property
    def parts(self) -> list[Part]:
        """The text of each entry of the path."""
        return [partial(self._read_entry, entry) for entry in range(len(self.logs.by_entry))]

    def passages(self, title: str) -> Iterator[Passage]:
        """Read everything from the start, under a progress bar."""
        return joined(self.parts)(title)

    def _final_name(self, role: str) -> str:
        role = (self.edition > 3 and plain_speaker(role)) or role
        return self.new_names.get(role, role)

    def _read_entry(self, entry: int, title: str) -> Iterator[Passage]:
        files = [file for file in self.logs.others if file.entry == entry]
        records = RecordReader(self.config, self.omissions, self.edition)
        done = 0
        with progress(title, sum(file.size for file in files)) as update:
            for file in files:
                self.omissions.file = file
                with file.open(self.config.encoding) as (text, stored):
                    for count, passage in enumerate(renamed(self._read_file(file, text, records), self._final_name)):
                        yield passage
                        if passage.role is None and (marker := _MARKER.search(passage.text)):
                            said = f"{marker[0]} is trained on as ordinary text, in {{}}. {MARKERS[marker[0]]}"
                            self.omissions.warn(said, file.path)
                        if count % PASSAGES_BETWEEN_UPDATES == 0:
                            update(done + stored.tell())
                done += file.size
        yield from renamed(self.logs.passages(entry, title), self._final_name)

    def _read_file(self, file: File, text: TextIO, records: RecordReader) -> Iterator[Passage]:
        if not (read := (FIRST_FORMATS if self.edition == 1 else FORMATS).get(file.suffix)):
            yield from records.plain_text(read_blocks(text))
            return
        opened = OpenFile(text, self.config, self.edition, records.is_wanted, records.finds_text)
        for record in file.follow(read(opened)):
            yield from first_passages(record, self.config.text_field) if self.edition == 1 else records.passages(record)
