"""How lm first read records. It loses text, and is kept only to give stored runs the tokens that they started with.

Never correct it. It need not refuse what it once did, since only tokens that a stored run has had are ever used.
"""

import csv
from collections.abc import Iterator
from typing import Any

from lm.data.reading.chats import CHAT_FIELDS, ROLE_FIELDS
from lm.data.reading.formats import FORMATS, ONE_COLUMN, SEPARATORS, OpenFile, cells, read_table
from lm.data.reading.parsing import BadRecord, Fields, Records, clean, parse_json, plain_name, read_json
from lm.data.reading.passages import Passage, plain_document
from lm.data.reading.records import DOCUMENT_FIELDS


def _table(file: OpenFile) -> Records:
    field = file.config.text_field
    wanted = {plain_name(field), plain_name(field.partition(".")[0])} if field else {*DOCUMENT_FIELDS}

    def header(line: str) -> tuple[bool, str]:
        try:
            separator = csv.Sniffer().sniff(line[:4096], SEPARATORS).delimiter
        except csv.Error:
            separator = ONE_COLUMN
        return not wanted.isdisjoint(map(plain_name, cells(line, separator))), separator

    return read_table(file.text, header, lambda name: False, quotes=True, drops_padding=False)


FIRST_FORMATS = FORMATS | {".json": lambda file: read_json(file.text), ".csv": _table, ".tsv": _table}


def first_passages(record: Any, text_field: str | None) -> Iterator[Passage]:
    """The record's documents, usually one."""
    name = ""
    values = [record]
    if isinstance(record, dict):
        fields = Fields(record)
        name = text_field or [*fields.filled(DOCUMENT_FIELDS), *fields.present(DOCUMENT_FIELDS), "text"][0]
        values = list(fields.follow(name))
    for value in values:
        if isinstance(value, str) and plain_name(name) in CHAT_FIELDS and value.startswith("[{"):
            value = parse_json(value)  # a chat in the cell of a table
        if isinstance(value, list):
            turns = [turn for turn in map(_turn, value) if turn.text]
            yield from (turn._replace(opens_document=index == 0) for index, turn in enumerate(turns))
        elif value is None or isinstance(value, str):
            yield from plain_document([clean(value or "")])
        else:
            raise BadRecord("not text or a list of messages")


def _turn(message: Any) -> Passage:
    fields = Fields(message)
    role, content = (
        next((message[name] for name in fields.present(names) if message[name] is not None), None)
        for names in (ROLE_FIELDS, ("content", "value", "text"))
    )
    if not isinstance(role, str):
        raise BadRecord("a message needs a role")
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return Passage(clean("".join(text for text in texts if isinstance(text, str))), clean(role.strip()))
