"""Finds the logs among a source's files, and reads each one through its adapter."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lm.console import progress
from lm.data.config import LOG_KEYS, DataConfig
from lm.data.reading.chats import is_message
from lm.data.reading.formats import ARCHIVE, FORMATS, WEECHAT, File, Format, Streams, format_suffixes, unzipped
from lm.data.reading.logs import lines, third_edition
from lm.data.reading.logs.conversations import Conversations
from lm.data.reading.logs.exports import find_export
from lm.data.reading.logs.messages import BOTS, MEDIA, Entries, Entry, LeftOut, LogFile
from lm.data.reading.logs.rows import find_layout, listed_rows, table_rows
from lm.data.reading.omissions import Omissions
from lm.data.reading.parsing import BadRecord, JsonStream, read_lines
from lm.data.reading.sources import TextSource, nothing_to_read, some
from lm.data.speakers import SOMEONE
from lm.errors import UserError

FIRST_ROWS = 200
FIRST_CHARACTERS = 20_000
MESSAGES_BETWEEN_UPDATES = 10_000
NO_MESSAGES = "Left out records that are not messages"


class Log(NamedTuple):
    """A reader for one file that is a log."""

    kind: str
    entries: Callable[[Streams], Entries]
    is_export: bool = True
    folders: Sequence[Path] = ()  # whose other files are settings and attachments
    is_in_order: bool = False  # whatever its times say


class Logs:
    """The conversations in a source's logs, and the files that are left."""

    def __init__(self, source: TextSource, config: DataConfig, edition: int, known_people: dict[str, str]) -> None:
        self.config = config
        self.edition = edition
        self.omissions = Omissions()
        self.notes: list[str] = []  # on how the text was read, where that is nothing to warn of
        self.conversations = Conversations(config, edition, known_people)
        self.by_entry = source.by_entry if edition > 3 else [source.files]
        files = self._files(source)
        self._by_path = {
            path: file for file in files for path in (file.path, file.path.parent.parent / "*" / file.path.name)
        }
        self._json_at = functools.lru_cache(8)(self._read_json)
        reads_logs = edition > 2 and not config.template
        found = [(file, self._recognise(file) if reads_logs else None) for file in files]
        folders = {folder for _, log in found if log for folder in log.folders}
        self.others: list[File] = []
        logs = []
        for file, log in found:
            is_within = folders and not folders.isdisjoint(file.path.parents) and file.path not in source.named
            if is_within and not (log and log.is_export):
                file.line = 0
                self.omissions.file = file
                self.omissions.count("Left out the files of an export that hold no messages")
            elif log:
                logs.append((file, log))
            else:
                self.others.append(file)
        self._check_settings_are_used([log.kind for _, log in logs], source.name)
        if logs:
            self._read(logs)

    def _files(self, source: TextSource) -> list[File]:
        """List the files that this edition of the reader knows, with those in zips."""
        files: list[File] = []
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
        if self.edition < 4:  # These skipped WeeChat's logs in a folder.
            return [file for file in files if file.suffix != WEECHAT or file.path in source.named] or files
        return files

    def _recognise(self, file: File) -> Log | None:
        """A file that cannot be read is left to the ordinary reader, which says why."""
        if format := FORMATS.get(file.suffix):
            return self._recognise_rows(file, format)
        if pattern := self.config.pattern:
            compiled = re.compile(pattern)
            return Log("data.pattern", lambda streams: lines.by_pattern(read_lines(streams.text), compiled, file.path))
        top = []
        with suppress(UserError), file.open(self.config.encoding) as streams:
            top = [line + "\n" for line in streams.text.read(FIRST_CHARACTERS).split("\n") if line.strip()]
        if not top:
            return None
        exports = lines.TEXT_EXPORTS if self.edition > 3 else third_edition.TEXT_EXPORTS
        if export := next((export for export in exports if export.fits(top)), None):
            folders = [file.path.parent] if file.is_zipped and lines.is_named_by_whatsapp(file.path) else []
            return Log(
                export.name, lambda streams: export.read(read_lines(streams.text)), folders=folders, is_in_order=True
            )
        if lines.looks_like_a_log(top):
            self.omissions.warn(
                "lm finds no speakers in the timed lines of {}, so they are trained on as they are. If they are a "
                "chat, set data.pattern to a regular expression for one line, with the groups speaker, text and time",
                file.path,
            )
        return None

    def _recognise_rows(self, file: File, format: Format) -> Log | None:
        config = self.config
        log = LogFile(file.path, config, self.edition, self._json_at, self.conversations.names)
        as_table = functools.partial(table_rows, read=format)
        for read in (listed_rows, as_table) if file.suffix == ".json" else (as_table,):
            top = []
            with suppress(UserError), file.open(config.encoding) as streams:
                for _, row in itertools.islice(read(streams, log), FIRST_ROWS):
                    top += [row] if isinstance(row, dict) else []
            if top:
                break
        else:
            return None

        def entries(adapter: Callable[[Any, LogFile], Iterator[Entry]], streams: Streams) -> Entries:
            for row in file.follow(read(streams, log)):
                try:
                    for entry in adapter(row, log) if isinstance(row, dict) else [LeftOut(NO_MESSAGES, row)]:
                        hash(isinstance(entry, LeftOut) or entry)  # refuses a list or an object as a name or an id
                        yield file.line, entry
                except (AttributeError, KeyError, TypeError) as error:
                    raise BadRecord(
                        f"this is not shaped like the export's other messages ({error!r}). Remove it"
                    ) from error

        exports = map(find_export, top if self.edition > 3 else top[:1])
        if not (config.names_a_log or config.text_field) and (export := next(filter(None, exports), None)):
            return Log(export.name, functools.partial(entries, export.read), folders=export.folders(log))
        if read is listed_rows and not config.names_a_log and (config.text_field or is_message(top[0])):
            return None  # a chat
        try:
            layout = find_layout(top, config, self.omissions, file.path)
        except BadRecord as error:
            raise UserError(f"{file.path}: {error}.") from error
        return Log(f"a log ({layout.describe()})", functools.partial(entries, layout.read), False) if layout else None

    def _read_json(self, path: Path) -> Any:
        on_disk = sorted(path.parent.parent.glob(f"*/{path.name}")) if path.parent.name == "*" else [path]
        if not (file := self._by_path.get(path) or next(map(File.on_disk, filter(Path.is_file, on_disk)), None)):
            return None
        with file.open(self.config.encoding) as streams:
            return JsonStream(streams.text).value()[1]

    def _check_settings_are_used(self, kinds: Sequence[str], name: str) -> None:
        config = self.config
        if config.pattern and "data.pattern" not in kinds:
            self.omissions.warn("data.pattern does nothing for {}, which has no plain text", name)
        if config.names_a_log and not kinds:
            self.omissions.warn("data.speaker_field and the like do nothing for {}, which has no rows", name)
        for key in LOG_KEYS:
            if not kinds and getattr(config, key) != getattr(DataConfig, key):
                self.omissions.warn(f"data.{key} does nothing for {{}}, which has no log", name)

    def _read(self, logs: Sequence[tuple[File, Log]]) -> None:
        conversations = self.conversations
        done = 0
        with progress("Reading the messages", sum(file.size for file, _ in logs)) as update:
            for file, log in logs:
                self.omissions.file = file
                with file.open(self.config.encoding) as streams:
                    for count, entry in enumerate(file.follow(log.entries(streams))):
                        self._add(entry, file.path)
                        if count % MESSAGES_BETWEEN_UPDATES == 0:
                            update(done + streams.stored.tell())
                if conversations.end_file(log.is_in_order, file.entry):
                    raise UserError(
                        f"{file.path} has dates such as 01/02/2024, and its rows would be in another order if those "
                        "start with the day than with the month. Write them as in 2024-02-01, or sort the rows."
                    )
                done += file.size
            conversations.finish()
        self.notes += self._notes(list(dict.fromkeys(log.kind for _, log in logs)))

    def _add(self, entry: Entry, path: Path) -> None:
        if isinstance(entry, LeftOut):
            self.omissions.count(*entry)
        elif entry.is_bot and not self.config.bots:
            self.omissions.count(BOTS, entry.text)
        elif not (isinstance(entry.speaker, str) and isinstance(entry.text, str)):
            raise BadRecord("a message's speaker or text is not text. Export it again")
        elif entry.text.strip():
            self.conversations.add(entry, path)
        else:
            self.omissions.count(MEDIA)

    def _notes(self, kinds: Sequence[str]) -> Iterator[str]:
        found = self.conversations
        yield f"Messages: {found.messages:,}; conversations: {len(found.split_keys):,}; read as {some(kinds, 3)}"
        if found.repeats:
            yield f"Messages that are in more than one file, and count once: {found.repeats:,}"
        if found.rare_speakers:
            yield f"Rare speakers, who are all called {SOMEONE}: {found.rare_speakers:,}"
        if counts := [f"{placeholder} {count:,}" for placeholder, count in found.placeholders.items() if count]:
            yield f"Placeholders, which the model reads but never writes: {', '.join(sorted(counts))}"
