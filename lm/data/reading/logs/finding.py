"""Finds the logs among a source's files, and reads each one with the reader for its kind."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from lm.console import progress
from lm.data.config import FIELD_KEYS, LOG_KEYS, DataConfig
from lm.data.reading.chats import is_message
from lm.data.reading.formats import FORMATS, WEECHAT, Format
from lm.data.reading.logs import lines, third_edition
from lm.data.reading.logs.conversations import Conversations
from lm.data.reading.logs.exports import find_export
from lm.data.reading.logs.messages import Entries, LeftOut, Log, LogFile
from lm.data.reading.logs.rows import find_layout, listed_rows, table_rows
from lm.data.reading.logs.times import Clock
from lm.data.reading.parsing import BadRecord, JsonStream, read_lines
from lm.data.reading.sources import ARCHIVE, File, TextSource, format_suffixes, nothing_to_read, some, unzipped
from lm.errors import UserError

FIRST_ROWS = 200
FIRST_CHARACTERS = 20_000
MESSAGES_BETWEEN_UPDATES = 10_000
NO_MESSAGES = "Left out records that are not messages"


class Logs(Conversations):
    """The conversations in a source's logs. The files that are not logs are left in `others`."""

    def __init__(self, source: TextSource, config: DataConfig, edition: int, known_people: dict[str, str]) -> None:
        super().__init__(config, edition, known_people)
        self.by_entry = source.by_entry if edition > 3 else [source.files]
        files = self._list_files(source)
        self._by_path = {
            path: file for file in files for path in (file.path, file.path.parent.parent / "*" / file.path.name)
        }
        self._json_at = lru_cache(8)(self._read_json)
        found = [self._recognize(file) if edition > 2 and not config.template else None for file in files]
        folders = {folder for log in found if log for folder in log.folders}
        self.others = []
        logs = []
        for file, log in zip(files, found, strict=True):
            is_within = folders and not folders.isdisjoint(file.path.parents) and file.path not in source.named
            if is_within and not (log and log.is_export):
                file.line = 0
                self.omissions.file = file
                self.omissions.count("Left out the files of an export that hold no messages")
            elif log:
                logs.append((file, log))
            else:
                self.others.append(file)

        kinds = list(dict.fromkeys(log.kind for _, log in logs))
        for key in "pattern", *FIELD_KEYS[1:], *LOG_KEYS:  # The first field, the text's, serves other records too.
            is_used = "data.pattern" in kinds if key == "pattern" else kinds
            if not is_used and getattr(config, key) != getattr(DataConfig, key):
                self.omissions.warn(
                    f"data.{key} has no effect, since {{}} has no chat log that it applies to", source.name
                )
        if logs:
            self._read(logs)
            self.finish(some(kinds, 3))

    def _list_files(self, source: TextSource) -> list[File]:
        """List the files that this edition of the reader knows, with those in zips."""
        files = []
        skipped = list(source.skipped)
        for entry, paths in enumerate(self.by_entry):
            for path in paths:
                is_too_new = self.edition == 1 and format_suffixes(path)[1] not in ("", ".gz")
                if not is_too_new and (self.edition > 2 or path.suffix.lower() != ARCHIVE):
                    readable, unknown = unzipped(path, entry)
                    files += readable
                    skipped += unknown
        if not files:
            raise nothing_to_read(source.name, skipped)
        if skipped:
            self.omissions.warn(f"Skipped files of no known format: {len(skipped):,} ({{}})", some(skipped))
        if self.edition < 4:  # These editions skipped WeeChat's logs in a folder.
            return [file for file in files if file.suffix != WEECHAT or file.path in source.named] or files
        return files

    def _recognize(self, file: File) -> Log | None:
        """A file that cannot be read is left to the ordinary reader, which says what is wrong with it."""
        if format := FORMATS.get(file.suffix):
            return self._recognize_rows(file, format)
        if pattern := self.config.pattern:
            return Log("data.pattern", partial(lines.by_pattern, re.compile(pattern), file.path))
        top = []
        with suppress(UserError), file.open(self.config.encoding) as (text, _):
            top = [line + "\n" for line in text.read(FIRST_CHARACTERS).split("\n") if line.strip()]
        for name, fits, read in lines.TEXT_EXPORTS if self.edition > 3 else third_edition.TEXT_EXPORTS:
            if top and fits(top):
                is_named_by_whatsapp = file.path.name == "_chat.txt" or "whatsapp" in file.path.name.lower()
                folders = [file.path.parent] if file.is_zipped and is_named_by_whatsapp else []
                return Log(name, read, folders, is_in_order=True)
        if lines.looks_like_a_log(top):
            self.omissions.warn(
                "Most lines of {} start with a time, but lm finds no speakers in them, so they are read as plain text. "
                "If they are a chat, set data.pattern to a regular expression for one line, with the groups speaker, "
                "text and time",
                file.path,
            )
        return None

    def _recognize_rows(self, file: File, format: Format) -> Log | None:
        config = self.config
        log = LogFile(file.path, config, self.edition, self._json_at, self.names, self.omissions)
        as_table = partial(table_rows, read=format)
        top: list[Any] = []
        for read_rows in (listed_rows, as_table) if file.suffix == ".json" else (as_table,):
            with suppress(UserError), file.open(config.encoding) as (text, _):
                top += (row for _, row in islice(read_rows(text, log), FIRST_ROWS) if isinstance(row, dict))
            if top:
                break
        else:
            return None

        def entries(read_row: Callable[..., Any], text: TextIO) -> Entries:
            for row in file.follow(read_rows(text, log)):
                try:
                    for entry in read_row(row, log) if isinstance(row, dict) else [LeftOut(NO_MESSAGES, row)]:
                        hash(isinstance(entry, LeftOut) or entry)  # This refuses a list or an object as a name or id.
                        yield file.line, entry
                except (AttributeError, KeyError, TypeError) as error:
                    raise BadRecord(
                        f"this is not shaped like the export's other messages ({error!r}). Remove it"
                    ) from error

        found = None
        if not (config.names_a_log or config.text_field):
            found = next(filter(None, (find_export(row, log) for row in (top if self.edition > 3 else top[:1]))), None)
        is_a_chat = read_rows is listed_rows and not config.names_a_log and (config.text_field or is_message(top[0]))
        if not (found or is_a_chat):
            found = find_layout(top, log)
        return found and found._replace(read=partial(entries, found.read))

    def _read_json(self, path: Path) -> Any:
        on_disk = sorted(path.parent.parent.glob(f"*/{path.name}")) if path.parent.name == "*" else [path]
        if not (file := self._by_path.get(path) or next(map(File.on_disk, filter(Path.is_file, on_disk)), None)):
            return None
        with file.open(self.config.encoding) as (text, _):
            return JsonStream(text).value()[1]

    def _read(self, logs: Sequence[tuple[File, Log]]) -> None:
        done = 0
        with progress("Reading the messages", sum(file.size for file, _ in logs)) as update:
            for file, log in logs:
                self.omissions.file = file
                clock = Clock()
                with file.open(self.config.encoding) as (text, stored):
                    entries = log.read(text if FORMATS.get(file.suffix) else read_lines(text))
                    for count, entry in enumerate(file.follow(entries)):
                        self.add(entry, file.path, clock)
                        if count % MESSAGES_BETWEEN_UPDATES == 0:
                            update(done + stored.tell())
                self.end_file(file, clock, log.is_in_order)
                done += file.size
