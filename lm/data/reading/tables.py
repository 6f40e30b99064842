"""Tables: CSV and TSV files, and those that pandas and others save as one JSON object."""

import csv
import re
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack
from itertools import chain, islice, zip_longest
from tempfile import TemporaryFile
from typing import IO, Any

from lm.data.reading import parsing
from lm.data.reading.fields import as_json, plain_name
from lm.data.reading.parsing import TOO_LONG, BadRecord, JsonStream, Records, parse_json, read_lines

SEPARATORS = ",;\t|"
ONE_COLUMN = "\0"
HEADER_SEARCH_LINES = 20
QUOTES_AS_TEXT = "If quotes are ordinary text in this file, set data.quotes=false"
_OPENS_COLUMNS = re.compile(r'\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:')
_AS_LINES = 'Save it with to_json(path, orient="records", lines=True)'


def cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator))


def find_separator(line: str, usual: str, finds_text: Callable[[list[str]], bool]) -> tuple[bool, str]:
    """Tell whether the line can be the header, and its separator. Rows would mislead: prose is full of commas."""

    def merit(separator: str) -> tuple[bool, bool, int]:
        names = cells(line, separator)
        return finds_text(names), len(names) > 1 and separator == usual == "\t", len(names)

    best = max([ONE_COLUMN, usual, *SEPARATORS], key=merit)
    return merit(best)[0], best


def read_table(
    file: IO[str],
    header: Callable[[str], tuple[bool, str]],
    wanted: Container[str],
    quotes: bool | None,
    drops_padding: bool = True,
    doubts_one_column: bool = False,
) -> Records:
    """The rows under the first line that `header` accepts: spreadsheets put titles and `sep=` above it."""
    csv.field_size_limit(parsing.MAX_RECORD_CHARACTERS)
    lines = read_lines(file)
    if not (top := list(islice(lines, HEADER_SEARCH_LINES))):
        return
    filled = [index for index, line in enumerate(top) if line.strip(SEPARATORS + " \n")]
    above = next((index for index in filled if header(top[index])[0]), filled[0] if filled else 0)
    separator = header(top[above])[1]
    names = cells(top[above], separator)
    if twice := [name for name in names if plain_name(name) in wanted and names.count(name) > 1]:
        raise BadRecord(f"two columns are named {twice[0]!r}. Rename one", above + 1)
    yield from ((index + 1, None) for index in filled if index < above)  # to be counted as left out

    row_lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in chain(top[above:], lines):
            row_lines.append(line)
            yield line

    quoting: Any = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    is_padded = drops_padding and len(names) > 1 and all(name.startswith(" ") for name in names[1:])  # "id, text"
    rows = csv.reader(remembered(), delimiter=separator, quoting=quoting, skipinitialspace=is_padded, strict=True)
    number = above + 1
    try:
        columns = next(rows)
        number += len(row_lines)
        row_lines.clear()
        for row in rows:
            if any(row[len(columns) :]):
                raise csv.Error(f"{len(row)} cells under the {len(columns)} column names of line {above + 1}")
            is_doubtful = doubts_one_column and len(columns) == 1  # any line could be a row
            if quotes is None and len(row_lines) > 1 and (is_doubtful or _look_like_rows(row_lines, separator)):
                raise BadRecord(
                    f'a quote (") opens here and closes on line {number + len(row_lines) - 1}, which would merge lines '
                    f"that look like rows. {QUOTES_AS_TEXT}. If they are one cell, set data.quotes=true",
                    number,
                )
            if any(cell.strip() for cell in row):
                yield number, dict(zip(columns, row, strict=False))
            number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        hint = 'Put the cell in "quotes" and double those in it'
        if quotes is not False and any('"' in line for line in row_lines):
            hint += f". {QUOTES_AS_TEXT}"
        if str(error) == "unexpected end of data":
            hint = f"The file is incomplete, or a quote is never closed. {QUOTES_AS_TEXT}"
        raise BadRecord(f"a broken row ({error}). {hint}", number) from error


def _look_like_rows(lines: list[str], separator: str) -> bool:
    """Tell whether most lines of one row have cells like its first line's. Commas prove less than tabs."""

    def shape(line: str) -> list[tuple[bool, bool]]:
        """Tell for each cell whether it is filled and whether it is a number."""
        parts = (cell.strip() for cell in line.split(separator))
        return [(bool(cell), cell.isdigit()) for cell in parts]

    first, *rest = (shape(line) for line in lines if line.strip())
    is_telling = len(first) > 1 and (separator == "\t" or any(is_number for _, is_number in first))
    return is_telling and 2 * rest.count(first) > len(rest)


def read_rows(stream: JsonStream, names_columns: Callable[[list[str]], bool] | None = None) -> Records:
    """The rows of the next value if it is a table, and otherwise the value.

    `names_columns` tells a table's columns from an index that is text too.
    """
    try:
        line, value = stream.value()
    except BadRecord as error:
        if str(error) != TOO_LONG:
            raise
        if not _OPENS_COLUMNS.match(stream.text, stream.position):
            raise BadRecord(f"{TOO_LONG}. Is it a whole table? {_AS_LINES}", error.line) from error
        yield from _large_columns(stream)
    else:
        rows = _labelled_rows(value, names_columns) if names_columns else None
        yield from ((line, row) for row in (_rows(value) if rows is None else rows))


def _labelled_rows(value: Any, names_columns: Callable[[list[str]], bool]) -> list[Any] | None:
    match value:
        case {"schema": {"fields": list()}, "data": list(rows)}:
            return rows
        case dict() if value and all(isinstance(part, dict) and part for part in value.values()):
            first, *others = value.values()
            if any(part.keys() != first.keys() for part in others):
                return None
            if names_columns(list(value)) and "role" not in first:  # else each part is a message
                return [{name: column[index] for name, column in value.items()} for index in first]
            if names_columns(list(first)) and not names_columns(list(value)):
                return list(value.values())
    return None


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
    line = stream.line
    columns: dict[str, IO[str]] = {}
    with ExitStack() as files:
        for name in stream.keys():  # noqa: SIM118
            columns[name] = column = files.enter_context(TemporaryFile("w+", encoding="utf-8", errors="surrogatepass"))
            indices = stream.keys()
            column.writelines(as_json([index, stream.value()[1]], nulls=True) + "\n" for index in indices)
            column.seek(0)
        for lines in zip_longest(*columns.values(), fillvalue="[null, null]"):
            places, cells = zip(*map(parse_json, lines), strict=True)
            if len(set(places)) > 1:
                raise BadRecord(f"the columns of this table have different rows. {_AS_LINES}", line)
            yield line, dict(zip(columns, cells, strict=True))
