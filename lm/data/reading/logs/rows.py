"""Logs with a speaker and a text in each row: a table's rows, or those in the lists of a JSON object of any size."""

import functools
import itertools
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

from lm.data.config import FIELD_KEYS, DataConfig
from lm.data.reading.chats import CHAT_FIELDS, is_exchange, is_zero
from lm.data.reading.fields import Fields, as_text, plain_name
from lm.data.reading.formats import LATEST_EDITION, Format, OpenFile, Streams
from lm.data.reading.logs.messages import Entry, LeftOut, LogFile, Message
from lm.data.reading.logs.times import read_time
from lm.data.reading.omissions import Omissions
from lm.data.reading.parsing import BadRecord, JsonStream
from lm.data.speakers import plain_speaker

# Without case, spaces, dashes and underscores. Of several, the first is used.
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
LONGEST_USUAL_MESSAGE = 1000  # characters, as the median


def bare_name(name: object) -> str:
    return plain_name(name).replace("_", "").replace(" ", "").replace("-", "")


def _among(names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    by_bare_name = {bare_name(name): name for name in reversed(list(names))}
    return [by_bare_name[name] for name in wanted if name in by_bare_name]


def could_head_a_log(names: Sequence[str], config: DataConfig) -> bool:
    texts = [bare_name(config.text_field.partition(".")[0])] if config.text_field else TEXTS
    return len(names) > 1 and bool(_among(names, texts))


@dataclass(frozen=True)
class Layout:
    """Which fields of a row hold what, by dotted name."""

    speaker: str
    text: str
    times: list[str]  # a date and a time of day can stand apart
    channels: list[str]
    person: list[str]  # each of these has one field, or none
    speaker_id: list[str]
    bot_mark: list[str]
    attachments: list[str]
    weight: list[str]
    unread_times: list[str]

    def describe(self) -> str:
        parts = {"speaker": [self.speaker], "text": [self.text], "time": self.times, "channel": self.channels}
        return ", ".join(f"{what}: {' and '.join(names):.100}" for what, names in parts.items() if names)


class RowReader:
    """Turns each row of a log into a message."""

    def __init__(self, layout: Layout, omissions: Omissions) -> None:
        self.layout = layout
        self.omissions = omissions
        names = layout.speaker, layout.text, *layout.times, *layout.channels, *layout.attachments
        self.used = {part for name in names for part in (name, name.partition(".")[0])}

    def __call__(self, row: dict[str, Any], log: LogFile) -> Iterator[Entry]:
        layout = self.layout
        for name in row.keys() - self.used:
            self.omissions.unused(name, row[name])
        who = value_at(row, layout.speaker)
        said = value_at(row, layout.text)
        if not isinstance(said, str):
            said = _text_in(said, layout.text)
        speaker = _name_of(who)
        marks = [row.get(name) for name in layout.bot_mark]
        own_id = as_text(row.get(layout.speaker_id[0])) if layout.speaker_id else ""
        if isinstance(who, dict):
            own_id = as_text(who.get("id"))
            marks += [who[name] for name in _among(who, BOT_MARKS)]
            log.names[str(who.get("id"))] = speaker
        for name in layout.person:
            log.names[str(row.get(name))] = speaker
        if layout.weight and is_zero(row.get(layout.weight[0])):
            yield LeftOut("Left out rows whose loss_weight is 0")
        elif not speaker.strip():
            yield LeftOut("Left out rows without a speaker", said)
        else:
            time = " ".join([as_text(value_at(row, name)) for name in layout.times])
            places = [_place(as_text(value_at(row, name))) for name in layout.channels]
            channel = log.path, log.header.get("number"), *places
            has_attachment = any(row.get(name) not in (None, "", "[]", []) for name in layout.attachments)
            is_bot = any(plain_name(mark) in ("true", "1") for mark in marks)
            yield Message(speaker, said, time, channel, has_attachment, person_in("table", own_id), is_bot)


def person_in(program: str, own_id: object) -> tuple[str, object] | None:
    """A spreadsheet rounds long ids, as in 1.2E+17, which would make many people one."""
    return (program, own_id) if own_id and "e+" not in plain_name(own_id) else None


def value_at(row: Any, dotted: str) -> Any:
    if not isinstance(row, dict):
        return None
    if dotted in row:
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


def _text_in(value: Any, field: str) -> str:
    parts = value if isinstance(value, list) else [value]
    texts = [part.get("text", part) if isinstance(part, dict) else part for part in parts]
    if any(isinstance(text, dict | list | bytes) for text in texts):
        raise BadRecord(f"{field} holds {value!r:.60}, which is not text. Name the text's field with data.text_field")
    return "".join(map(as_text, texts))


def find_layout(rows: Sequence[dict[str, Any]], config: DataConfig) -> Layout | None:
    """Find the layout from the first rows. It is None unless they are messages."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    choices = ", ".join(map(shlex.quote, map(str, names)))[:500]

    def filled(candidates: Iterable[str]) -> list[str]:
        return [name for name in candidates if any(value_at(row, name) not in (None, "") for row in rows)]

    def chosen(key: str, usual: Sequence[str]) -> list[str]:
        if not (given := getattr(config, key)):
            return filled(_among(names, usual))
        inner = given.partition(".")[2]  # the rows may be the items of a list that it names first
        if not (found := filled([given]) or filled([inner])) and config.names_a_log:
            raise BadRecord(f"no row has the field {given!r}. Set data.{key}= to one of: {choices}")
        return found

    speakers = chosen("speaker_field", SPEAKERS + WRITERS)
    texts = [name for name in chosen("text_field", TEXTS) if name not in speakers[:1]]
    if not (speakers and texts):
        if config.names_a_log:
            key = "text_field" if speakers else "speaker_field"
            raise BadRecord(f"cannot tell which field is meant. Set data.{key}= to one of: {choices}")
        return None
    if not config.names_a_log and not _are_messages(rows, speakers[0], texts[0]):
        return None
    times = chosen("time_field", TIMES)
    readable = times if config.time_field else [name for name in times if _holds_times(rows, name)]
    apart = _among(readable, ("date", "time"))
    are_apart = len(apart) == 2 and readable[0] in apart and _holds_times(rows, *apart)
    return Layout(
        speaker=speakers[0],
        text=texts[0],
        times=apart if are_apart else readable[:1],
        channels=[name for name in chosen("channel_field", CHANNELS) if name not in (speakers[0], texts[0])],
        person=_among(names, IDS)[:1],
        speaker_id=[] if config.speaker_field else _among(names, _id_names(speakers[0]))[:1],
        bot_mark=_among(names, BOT_MARKS)[:1],
        attachments=_among(names, ATTACHMENTS)[:1],
        weight=_among(names, WEIGHTS),
        unread_times=[] if readable else times,
    )


def _id_names(speaker: str) -> Sequence[str]:
    """Beside a role, user_id says whose chat it is, and not who speaks."""
    name = bare_name(speaker)
    return IDS if name in ("nick", "nickname", "displayname", "name") else [name.removesuffix("name") + "id"]


def _holds_times(rows: Sequence[dict[str, Any]], *names: str) -> bool:
    times = (" ".join(as_text(value_at(row, name)) for name in names).strip() for row in rows)
    return read_time(next(filter(None, times), "")) is not None


def _are_messages(rows: Sequence[dict[str, Any]], speaker: str, text: str) -> bool:
    for fields in map(Fields, rows):
        holds_a_chat = any(str(fields.record[name]).startswith("[") for name in fields.present(CHAT_FIELDS))
        if holds_a_chat or is_exchange(fields):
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


Header = dict[str, Any]  # the fields before the list that a row is in, and that list's `number`
Rows = Iterator[tuple[int, Any, Header]]  # each after the number of its line or row

LISTS_OF_CHATS = "chats", "left_chats", "list"  # Telegram's, for a whole account


class _Wanted:
    """The names of the columns that a log may need, in any spelling."""

    def __init__(self, config: DataConfig) -> None:
        given = (getattr(config, key) for key in FIELD_KEYS)
        self.names = KNOWN | {bare_name(part) for name in given if name for part in (name, name.partition(".")[0])}

    def __contains__(self, name: object) -> bool:
        return bare_name(name) in self.names


def table_rows(streams: Streams, read: Format, config: DataConfig) -> Rows:
    """Where data.speaker_field leads into a list, each record is a channel and that list has its rows."""
    finds_text = partial(could_head_a_log, config=config)
    records = read(OpenFile(streams.binary, streams.text, config, LATEST_EDITION, _Wanted(config), finds_text))
    outer = (config.speaker_field or "").partition(".")[0]
    header: Header = {}
    for count, (number, record) in enumerate(records):
        if outer and isinstance(rows := value_at(record, outer), list):
            own = {"number": count}
            yield from ((number, row, own) for row in rows)
        else:
            yield number, record, header


def listed_rows(streams: Streams) -> Rows:
    """Give the rows under `messages`. There are none unless the file's first object has such a list."""
    stream = JsonStream(streams.text)
    numbers = itertools.count(1)
    has_rows = False
    while stream.peek() == "{":
        for row in _rows_within(stream, numbers):
            has_rows = True
            yield row
        if not has_rows:
            return
    if has_rows and stream.peek():
        raise BadRecord("not valid JSON (there is more after the end). Fix the file", stream.line)


def _rows_within(stream: JsonStream, numbers: Iterator[int], depth: int = 4) -> Rows:
    if stream.peek() == "[" and depth:
        for _ in stream.items():
            yield from _rows_within(stream, numbers, depth - 1)
    elif stream.peek() == "{" and depth:
        header: Header = {}
        for key in stream.keys():  # noqa: SIM118
            if plain_name(key) == "messages" and stream.peek() == "[":
                header["number"] = next(numbers)
                yield from ((*stream.value(), header) for _ in stream.items())
            elif key in LISTS_OF_CHATS:
                yield from _rows_within(stream, numbers, depth - 1)
            else:
                header[key] = stream.value()[1]
    else:
        stream.value()
