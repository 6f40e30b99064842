"""A whole table in one JSON object, as pandas and others save it."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import zip_longest
from tempfile import TemporaryFile
from typing import IO, Any

from lm.data.formats import TOO_LONG, BadRecord, JsonStream, Records, parse_json
from lm.data.values import as_json

_OPENS_COLUMNS = re.compile(r'\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:')
_AS_LINES = 'Save it with to_json(path, orient="records", lines=True)'


def read_rows(stream: JsonStream) -> Records:
    """The rows of the next value if it is a table, and otherwise the value."""
    try:
        line, value = stream.value()
    except BadRecord as error:
        if str(error) != TOO_LONG:
            raise
        if not _OPENS_COLUMNS.match(stream.text, stream.position):
            raise BadRecord(f"{TOO_LONG}. Is it a whole table? {_AS_LINES}", error.line) from error
        yield from _large_columns(stream)
    else:
        yield from ((line, row) for row in _rows(value))


def _rows(value: Any) -> Iterator[Any]:
    parts = list(value.values()) if isinstance(value, dict) else []
    are_objects, are_lists = (parts and all(isinstance(part, kind) for part in parts) for kind in (dict, list))
    if are_objects and all(part and all(map(str.isdigit, part)) for part in parts):  # {"text": {"0": ...}}
        for index in dict.fromkeys(index for part in parts for index in part):
            yield {name: column.get(index) for name, column in value.items()}
    elif are_objects and all(map(str.isdigit, value)):  # {"0": {"text": ...}}
        yield from parts
    elif are_lists and value.keys() - {"index"} == {"columns", "data"} and _fit(value["data"], len(value["columns"])):
        yield from (dict(zip(map(str, value["columns"]), row, strict=True)) for row in value["data"])
    elif are_lists and _fit(parts, len(parts[0])) and parts[0] and not any(isinstance(p[0], dict) for p in parts):
        yield from (dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True))  # {"text": [...]}
    else:
        yield value


def _fit(rows: list[Any], length: int) -> bool:
    return all(isinstance(row, list) and len(row) == length for row in rows)


def _large_columns(stream: JsonStream) -> Records:
    """Each column goes to a temporary file, from which they can be read side by side."""
    line, columns = stream.line, dict[str, IO[str]]()
    with ExitStack() as files:
        for name in _keys(stream):
            columns[name] = column = files.enter_context(TemporaryFile("w+", encoding="utf-8", errors="surrogatepass"))
            column.writelines(as_json([index, stream.value()[1]], nulls=True) + "\n" for index in _keys(stream))
            column.seek(0)
        for lines in zip_longest(*columns.values(), fillvalue="[null, null]"):
            indices, cells = zip(*map(parse_json, lines), strict=True)
            if len(set(indices)) > 1:
                raise BadRecord(f"the columns of this table have different rows. {_AS_LINES}", line)
            yield line, dict(zip(columns, cells, strict=True))


def _keys(stream: JsonStream) -> Iterator[str]:
    """Those of the next object. The caller reads the value of each."""

    def expect(mark: str) -> None:
        if not stream.take(mark):
            raise BadRecord(f"not a table by columns (Expecting {mark!r}). {_AS_LINES}", stream.line)

    expect("{")
    while not stream.take("}"):
        key = str(stream.value()[1])
        expect(":")
        yield key
        if stream.peek() != "}":
            expect(",")
