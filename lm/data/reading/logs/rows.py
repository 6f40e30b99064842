"""Logs with a speaker and a text in each row: a table's rows, or those in the lists of a JSON object of any size."""

import functools
import itertools
import shlex
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any, TextIO

from lm.data.config import FIELD_KEYS
from lm.data.reading.chats import CHAT_FIELDS, is_exchange, is_zero
from lm.data.reading.formats import Format, OpenFile
from lm.data.reading.logs.messages import Entry, LeftOut, Log, LogFile, Message, Person
from lm.data.reading.logs.times import read_time
from lm.data.reading.parsing import BadRecord, Fields, JsonStream, Records, as_text, plain_name
from lm.data.speakers import plain_speaker
from lm.errors import UserError

Row = dict[str, Any]

# These names of fields are compared without case, spaces, dashes and underscores. Of several, the first is used.
SPEAKERS = "speaker", "speakername", "sender", "sendername", "from", "fromname", "role", "nick", "character"
WRITERS = (
    *("nickname", "displayname", "authorname", "author", "username", "user", "name", "who", "person", "participant"),
    *("話者", "発言者", "名前", "speakerid", "senderid", "authorid", "userid", "fromid"),
)  # of a chat's messages, but also of articles and reviews
TEXTS = (
    *("text", "content", "message", "msg", "body", "utterance", "messagetext", "contents", "line", "dialogue"),
    *("本文", "発言", "メッセージ"),
)
TIMES = (
    *("timestamp", "datetime", "createdat", "sentat", "date", "time", "ts", "timestampms", "created", "createdutc"),
    *("sent", "when", "日時"),
)
PLACES = "server", "guild", "channel", "room", "chat", "group", "thread", "conversation", "conv", "session", "dialog"
CHANNELS = *(place + ending for place in PLACES for ending in ("", "id", "name")), "dialogueid", "episode", "scene"
PERSON_NAMES = "nickname", "display_name", "displayName", "global_name", "name", "username", "role", "id"
IDS = "authorid", "userid", "senderid", "speakerid"
BOT_MARKS = "isbot", "bot"
ATTACHMENTS = "attachments", "attachment"
WEIGHTS = ("lossweight",)
KNOWN = frozenset((*SPEAKERS, *WRITERS, *TEXTS, *TIMES, *CHANNELS, *BOT_MARKS, *ATTACHMENTS, *WEIGHTS))
NO_FIELD = "\0"  # No table has a column of this name.
LONGEST_USUAL_MESSAGE = 1000  # characters, as the median


def bare_name(name: object) -> str:
    return plain_name(name).replace("_", "").replace(" ", "").replace("-", "")


def _among(names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    by_bare_name = {bare_name(name): name for name in reversed(list(names))}
    return [by_bare_name[name] for name in wanted if name in by_bare_name]


def person_in(program: str, own_id: object) -> Person:
    """A spreadsheet rounds long ids, as in 1.2E+17, which would make many people one."""
    return (program, own_id) if own_id and "e+" not in plain_name(own_id) else None


def value_at(row: Any, dotted: str) -> Any:
    if isinstance(row, dict) and dotted in row:
        return row[dotted]
    if names := Fields(row).present([plain_name(dotted)]):
        return row[names[0]]
    first, _, rest = dotted.partition(".")
    return value_at(value_at(row, first), rest) if rest else None


@functools.lru_cache(4096)
def _place(name: str) -> str:
    return plain_speaker(name).casefold().rstrip(".")


def _name_of(who: Any) -> str:
    if isinstance(who, dict):
        who = next((who[name] for name in PERSON_NAMES if who.get(name)), None)
    return as_text(who)


def _time_in(row: Row, names: Sequence[str]) -> str:
    return " ".join([as_text(value_at(row, name)) for name in names]).strip()


def text_in(value: Any, field: str) -> str:
    if isinstance(value, str):
        return value
    parts = value if isinstance(value, list) else [value]
    texts = [part.get("text", part) if isinstance(part, dict) else part for part in parts]
    if any(isinstance(text, dict | list | bytes) for text in texts):
        raise BadRecord(f"{field} holds {value!r:.60}, which is not text. Name the text's field with data.text_field")
    return "".join(map(as_text, texts))


def find_layout(rows: Sequence[Row], log: LogFile) -> Log | None:
    """Make a reader from a file's first rows. It is None unless they are messages."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    if not (fields := _find_fields(rows, names, log)):
        return None
    [speaker], [text], times, channels = fields.values()
    # Beside a role, user_id says whose chat it is, and not who speaks.
    bare = bare_name(speaker)
    ids = IDS if bare in ("nick", "nickname", "displayname", "name") else [bare.removesuffix("name") + "id"]
    speaker_id, person, bot_mark, attachments, weight = (
        next(iter(_among(names, usual)), NO_FIELD)
        for usual in (() if log.config.speaker_field else ids, IDS, BOT_MARKS, ATTACHMENTS, WEIGHTS)
    )
    used = _with_parents([speaker, text, *times, *channels, attachments])

    def read(row: Row, log: LogFile) -> Iterator[Entry]:
        for field in row.keys() - used:
            log.omissions.unused(field, row[field])
        who = value_at(row, speaker)
        said = text_in(value_at(row, text), text)
        name = _name_of(who)
        marks = [row.get(bot_mark)]
        own_id = row.get(speaker_id)
        if isinstance(who, dict):
            own_id = who.get("id")
            marks += map(who.get, _among(who, BOT_MARKS))
            log.names[str(own_id)] = name
        log.names[str(row.get(person))] = name
        if is_zero(row.get(weight)):
            yield LeftOut("Left out rows whose loss_weight is 0")
        elif not name.strip():
            yield LeftOut("Left out rows without a speaker", said)
        else:
            places = [_place(as_text(value_at(row, field))) for field in channels]
            channel = log.path, log.header.get("number"), *places
            has_attachment = row.get(attachments) not in (None, "", "[]", [])
            is_bot = any(plain_name(mark) in ("true", "1") for mark in marks)
            yield Message(
                name, said, _time_in(row, times), channel, has_attachment, person_in("table", as_text(own_id)), is_bot
            )

    described = ", ".join(f"{what}: {' and '.join(found):.100}" for what, found in fields.items() if found)
    return Log(f"a log ({described})", read, is_export=False)


def _with_parents(names: Iterable[str]) -> set[str]:
    """Add the first part of each dotted name."""
    return {part for name in names for part in (name, name.partition(".")[0])}


def _find_fields(rows: Sequence[Row], names: list[str], log: LogFile) -> dict[str, list[str]] | None:
    """Find the dotted names of a message's parts. A date and a time of day can be in two fields."""
    config = log.config
    choices = ", ".join(map(shlex.quote, map(str, names)))[:500]

    def filled(candidates: Iterable[str]) -> list[str]:
        return [name for name in candidates if any(value_at(row, name) not in (None, "") for row in rows)]

    def chosen(key: str, usual: Sequence[str]) -> list[str]:
        if not (given := getattr(config, key)):
            return filled(_among(names, usual))
        inner = given.partition(".")[2]  # the rows may be the items of a list that it names first
        if not (found := filled([given]) or filled([inner])) and config.names_a_log:
            raise UserError(f"{log.path}: no row has the field {given!r}. Set data.{key}= to one of: {choices}.")
        return found

    speakers = chosen("speaker_field", SPEAKERS + WRITERS)
    texts = [name for name in chosen("text_field", TEXTS) if name not in speakers[:1]]
    if not (speakers and texts):
        if config.names_a_log:
            key = "text_field" if speakers else "speaker_field"
            raise UserError(f"{log.path}: lm cannot tell which field to use. Set data.{key}= to one of: {choices}.")
        return None
    if not config.names_a_log and not _are_messages(rows, speakers[0], texts[0]):
        return None

    def holds_times(*names: str) -> bool:
        return read_time(next(filter(None, (_time_in(row, names) for row in rows)), "")) is not None

    candidates = chosen("time_field", TIMES)
    times = candidates if config.time_field else list(filter(holds_times, candidates))
    if candidates and not times:
        log.omissions.warn(
            f"lm cannot read the times in {candidates[0]}, so the rows of {{}} keep their order. "
            "Write the times as in 2024-03-01 10:00",
            log.path,
        )
    apart = _among(times, ("date", "time"))
    times = apart if len(apart) == 2 and times[0] in apart and holds_times(*apart) else times[:1]
    channels = [name for name in chosen("channel_field", CHANNELS) if name not in (speakers[0], texts[0])]
    return {"speaker": speakers[:1], "text": texts[:1], "time": times, "channel": channels}


def _are_messages(rows: Sequence[Row], speaker: str, text: str) -> bool:
    for fields in map(Fields, rows):
        holds_a_chat = any(str(fields.record[name]).startswith("[") for name in fields.present(CHAT_FIELDS))
        if holds_a_chat or is_exchange(fields.record):
            return False
    said = [(_name_of(value_at(row, speaker)), value_at(row, text)) for row in rows]
    said = [(name, words) for name, words in said if name and isinstance(words, str | int | float)]
    if not said or 2 * sum(speaker in row for row in rows) <= len(rows):
        return False
    if bare_name(speaker) in SPEAKERS:
        return True
    takes_turns = len({name for name, _ in said}) < len(said) or bool(_among(rows[0], TIMES + CHANNELS))
    is_brief = median(len(str(words)) for _, words in said) <= LONGEST_USUAL_MESSAGE
    return takes_turns and is_brief and not _among(rows[0], ("title", "headline", "rating"))


LISTS_OF_CHATS = "chats", "left_chats", "list"  # Telegram's, for a whole account


def table_rows(text: TextIO, log: LogFile, read: Format) -> Records:
    """Where data.speaker_field leads into a list, each record is a channel and that list has its rows."""
    config = log.config
    given = filter(None, (getattr(config, key) for key in FIELD_KEYS))
    wanted = KNOWN.union(map(bare_name, _with_parents(given)))
    texts = [bare_name(config.text_field.partition(".")[0])] if config.text_field else TEXTS

    def could_head_a_log(names: list[str]) -> bool:
        return len(names) > 1 and bool(_among(names, texts))

    opened = OpenFile(text, config, log.edition, lambda name: bare_name(name) in wanted, could_head_a_log)
    outer = (config.speaker_field or "").partition(".")[0]
    log.header = {}
    for count, (number, record) in enumerate(read(opened)):
        rows = value_at(record, outer) if outer else None
        if outer:
            log.header = {"number": count} if isinstance(rows, list) else {}
        for row in rows if isinstance(rows, list) else [record]:
            yield number, row


def listed_rows(text: TextIO, log: LogFile) -> Records:
    """Give the rows under `messages`. There are none unless the file's first object has such a list."""
    stream = JsonStream(text)
    numbers = itertools.count(1)

    def rows_within(depth: int) -> Records:
        if stream.peek() == "[" and depth:
            for _ in stream.items():
                yield from rows_within(depth - 1)
        elif stream.peek() == "{" and depth:
            header: Row = {}
            for key in stream.keys():  # noqa: SIM118
                if plain_name(key) == "messages" and stream.peek() == "[":
                    header["number"] = next(numbers)
                    log.header = header
                    yield from (stream.value() for _ in stream.items())
                elif key in LISTS_OF_CHATS:
                    yield from rows_within(depth - 1)
                else:
                    header[key] = stream.value()[1]
        else:
            stream.value()

    has_rows = False
    while stream.peek() == "{":
        for row in rows_within(depth=4):
            has_rows = True
            yield row
        if not has_rows:
            return
    if has_rows and stream.peek():
        raise BadRecord("not valid JSON (there is more after the end). Fix the file", stream.line)
