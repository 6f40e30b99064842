"""The rows of a log, one at a time: a table's, or those in the lists of a JSON object of any size."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

from lm.data.config import FIELD_KEYS, DataConfig
from lm.data.reading.fields import plain_name
from lm.data.reading.files import Streams
from lm.data.reading.formats import LATEST_EDITION, Format, OpenFile
from lm.data.reading.logs.rows import KNOWN, bare_name, could_head_a_log, value_at
from lm.data.reading.parsing import BadRecord, JsonStream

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
