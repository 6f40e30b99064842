"""How lm first read records. It loses text, and is kept only to give stored runs the tokens that they started with.

Never correct it.
"""

import csv
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from lm.data.reading.fields import clean
from lm.data.reading.formats import FORMATS, OpenFile
from lm.data.reading.parsing import BadRecord, Records, parse_json, read_json
from lm.data.reading.passages import Passage, plain_document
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


FIRST_FORMATS = FORMATS | {".json": _json, ".csv": _table, ".tsv": _table}


def _header(line: str, field: str | None) -> tuple[bool, str]:
    fields = DOCUMENT_FIELDS if field is None else (field, field.partition(".")[0])
    try:
        separator = csv.Sniffer().sniff(line[:4096], SEPARATORS).delimiter
    except csv.Error:
        separator = "\0"
    return bool(_matching(cells(line, separator), fields)), separator


def _matching(names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    return [name for word in wanted for name in names if name.strip().lower() == word.strip().lower()]


def first_passages(record: Any, text_field: str | None) -> Iterator[Passage]:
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
            turns = [turn for message in value if (turn := _turn(message))]
            yield from (Passage(text, role, index == 0) for index, (role, text) in enumerate(turns))
        elif value is None or isinstance(value, str):
            yield from plain_document([clean(value or "")])
        else:
            raise BadRecord("not text or a list of messages")


def _usual_field(record: dict[str, Any]) -> str:
    names = _matching(record, DOCUMENT_FIELDS)
    # A table that mixes plain text and chats has both columns, with one filled in each row.
    names = [name for name in names if record[name]] or names[:1]
    if len(names) != 1:
        raise BadRecord("cannot tell which field holds the text")
    return names[0]


def _follow(value: Any, steps: list[str]) -> Iterator[Any]:
    """Give what a dotted name leads to; through a list, that is one value for each item."""
    if not steps or value is None:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _follow(item, steps)
    elif isinstance(value, dict) and (names := _matching(value, steps[:1])):
        yield from _follow(value[steps[0] if steps[0] in value else names[0]], steps[1:])
    else:
        raise BadRecord(f"there is no field {steps[0]!r}")


def _turn(message: Any) -> tuple[str, str] | None:
    fields = message if isinstance(message, dict) else {}
    role = _first(fields, ROLE_FIELDS)
    content = _first(fields, CONTENT_FIELDS)
    has_content = content is not None or "tool_calls" in fields or _matching(fields, CONTENT_FIELDS)
    if not (isinstance(role, str) and role.strip() and has_content):
        raise BadRecord("a message needs a role and content")
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    said = "".join(text for text in texts if isinstance(text, str))
    return (clean(role.strip()), clean(said)) if said else None


def _first(message: dict[str, Any], wanted: Sequence[str]) -> Any:
    if (usual := message.get(wanted[0])) is not None:
        return usual
    return next((message[name] for name in _matching(message, wanted) if message[name] is not None), None)
