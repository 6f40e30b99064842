"""How lm first read records. It loses text, and is kept only to give stored runs the tokens that they started with.

Never correct it.
"""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lm.data.config import DataConfig
from lm.data.reading.fields import clean
from lm.data.reading.formats import FORMATS, Format, OpenFile, format_suffixes
from lm.data.reading.omissions import Omissions
from lm.data.reading.parsing import BadRecord, Records, parse_json, read_json
from lm.data.reading.passages import Passage, plain_document
from lm.data.reading.reader import SecondReader
from lm.data.reading.sources import TextSource
from lm.data.reading.tables import SEPARATORS, cells, read_table

CHAT_FIELDS = ("messages", "conversations", "conversation")
DOCUMENT_FIELDS = ("text", *CHAT_FIELDS)
ROLE_FIELDS = ("role", "from", "speaker")
CONTENT_FIELDS = ("content", "value", "text")


def _json(file: OpenFile) -> Records:
    return read_json(file.text)


def _table(file: OpenFile) -> Records:
    header = partial(_header, field=file.config.text_field)
    return read_table(file.text, header, wanted=(), quotes=True, drops_padding=False)


class FirstReader(SecondReader):
    """The reader of lm's first stored runs."""

    edition = 1
    formats = FORMATS | {".json": Format(_json), ".csv": Format(_table), ".tsv": Format(_table)}

    def __init__(self, source: TextSource, config: DataConfig, known_people: dict[str, str] | None = None) -> None:
        files = [file for file in source.files if format_suffixes(file)[1] in ("", ".gz")]
        super().__init__(replace(source, files=files), config)

    def _record_passages(self, record: Any) -> Iterator[Passage]:
        return _record_passages(record, self.config.text_field, self.omissions)


def _header(line: str, field: str | None) -> tuple[bool, str]:
    fields = DOCUMENT_FIELDS if field is None else (field, field.partition(".")[0])
    try:
        separator = csv.Sniffer().sniff(line[:4096], SEPARATORS).delimiter
    except csv.Error:
        separator = "\0"
    return bool(_matching(cells(line, separator), fields)), separator


def _matching(names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    return [name for word in wanted for name in names if name.strip().lower() == word.strip().lower()]


def _record_passages(record: Any, text_field: str | None, omissions: Omissions) -> Iterator[Passage]:
    """The record's documents, usually one."""
    if isinstance(record, dict):
        name = text_field or _usual_field(record)
        values = _follow(record, [name] if _matching(record, [name]) else name.split("."))
    else:
        name = ""
        values = iter([record])
    for value in values:
        if isinstance(value, str) and name.strip().lower() in CHAT_FIELDS and value.startswith("[{"):
            value = parse_json(value)  # a chat in the cell of a table
        if isinstance(value, list):
            turns = [turn for message in value if (turn := _turn(message, omissions))]
            passages = [Passage(text, role, index == 0) for index, (role, text) in enumerate(turns)]
        elif value is None or isinstance(value, str):
            passages = list(plain_document([clean(value or "")]))
        else:
            raise BadRecord("not text or a list of messages")
        if not passages:
            omissions.count("Left out records without text")
        yield from passages


def _usual_field(record: dict[str, Any]) -> str:
    names = _matching(record, DOCUMENT_FIELDS)
    # A table that mixes plain text and chats has both columns, with one filled in each row.
    names = [name for name in names if record[name]] or names[:1]
    if len(names) != 1:
        raise BadRecord("cannot tell which field holds the text")
    return names[0]


def _follow(value: Any, steps: list[str]) -> Iterator[Any]:
    """What a dotted name leads to; through a list, that is one value for each item."""
    if not steps or value is None:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _follow(item, steps)
    elif isinstance(value, dict) and (names := _matching(value, steps[:1])):
        yield from _follow(value[steps[0] if steps[0] in value else names[0]], steps[1:])
    else:
        raise BadRecord(f"there is no field {steps[0]!r}")


def _turn(message: Any, omissions: Omissions) -> tuple[str, str] | None:
    fields = message if isinstance(message, dict) else {}
    role = _first(fields, ROLE_FIELDS)
    content = _first(fields, CONTENT_FIELDS)
    has_content = content is not None or "tool_calls" in fields or _matching(fields, CONTENT_FIELDS)
    if not (isinstance(role, str) and role.strip() and has_content):
        raise BadRecord("a message needs a role and content")
    if fields.get("tool_calls"):
        omissions.count("Left out tool calls")
    texts = []
    parts = content if isinstance(content, list) else [content or ""]
    for part in parts:
        text = part.get("text") if isinstance(part, dict) else part
        if isinstance(text, str):
            texts.append(text)
        else:
            omissions.count("Left out message parts that are not text")
    if not any(texts):
        omissions.count("Left out messages without text")
        return None
    return clean(role.strip()), clean("".join(texts))


def _first(message: dict[str, Any], wanted: Sequence[str]) -> Any:
    if (usual := message.get(wanted[0])) is not None:
        return usual
    return next((message[name] for name in _matching(message, wanted) if message[name] is not None), None)
