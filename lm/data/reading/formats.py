"""The file formats that lm reads as records. A new format is a function and a row in FORMATS."""

import csv
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice, tee, zip_longest
from tempfile import TemporaryFile
from typing import Any, NamedTuple, TextIO

from lm.data.config import DataConfig
from lm.data.reading import parsing
from lm.data.reading.parsing import TOO_LONG, BadRecord, JsonStream, Records, as_json, parse_json, read_json, read_lines

# The edition is the version of the rules for reading and splitting. A change that gives any text other tokens needs
# a new one, since stored runs go on with the earlier ones.
LATEST_EDITION = 4
WEECHAT = ".weechatlog"
SEPARATORS = ",;\t|"
ONE_COLUMN = "\0"
HEADER_SEARCH_LINES = 20
QUOTES_AS_TEXT = "If quotes are ordinary text in this file, set data.quotes=false"
_OPENS_COLUMNS = re.compile(r'\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:')
_AS_LINES = 'Save it with to_json(path, orient="records", lines=True)'


class OpenFile(NamedTuple):
    """A file, already decompressed, and what is sought in it."""

    text: TextIO
    config: DataConfig
    edition: int  # of the reader
    is_wanted: Callable[[str], bool]  # whether the field of that name may be read
    finds_text: Callable[[list[str]], bool]  # in a record with these fields


Format = Callable[[OpenFile], Records]


def _jsonl(file: OpenFile) -> Records:
    for number, line in enumerate(read_lines(file.text), start=1):
        if text := line.lstrip("\ufeff").strip():  # files joined with cat keep their BOMs
            try:
                yield number, parse_json(text)
            except BadRecord as error:
                error.line = number
                raise


def _json(file: OpenFile) -> Records:
    asks_within = any("." in name for name in file.config.asked_fields)  # so an object's objects are no columns
    names_columns = file.finds_text if file.edition > 2 and not asks_within else None
    return read_json(file.text, partial(read_rows, names_columns=names_columns))


def _table(file: OpenFile, usual_separator: str) -> Records:
    def header(line: str) -> tuple[bool, str]:
        """Tell whether the line can be the header, and its separator. Rows would mislead: prose is full of commas."""

        def score(separator: str) -> tuple[bool, bool, int]:
            names = cells(line, separator)
            return file.finds_text(names), len(names) > 1 and separator == usual_separator == "\t", len(names)

        best = max([ONE_COLUMN, usual_separator, *SEPARATORS], key=score)
        return score(best)[0], best

    doubts_one_column = usual_separator == "\t" and file.edition > 2
    return read_table(file.text, header, file.is_wanted, file.config.quotes, doubts_one_column=doubts_one_column)


def cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator))


def read_table(
    file: TextIO,
    header: Callable[[str], tuple[bool, str]],
    is_wanted: Callable[[str], bool],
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
    if twice := [name for name in names if is_wanted(name) and names.count(name) > 1]:
        raise BadRecord(f"two columns are named {twice[0]!r}. Rename one", above + 1)
    yield from ((index + 1, None) for index in filled if index < above)  # to be counted as left out

    quoting: Any = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    is_padded = drops_padding and len(names) > 1 and all(name.startswith(" ") for name in names[1:])  # "id, text"
    to_parse, to_check = tee(chain(top[above:], lines))
    rows = csv.reader(to_parse, delimiter=separator, quoting=quoting, skipinitialspace=is_padded, strict=True)
    is_doubtful = doubts_one_column and len(names) == 1  # any line could be a row
    done = 0  # lines, from the header on
    try:
        for row in rows:
            if done and any(row[len(names) :]):
                raise csv.Error(f"{len(row)} cells under the {len(names)} column names of line {above + 1}")
            number = above + done + 1
            row_lines = list(islice(to_check, rows.line_num - done))
            if not done:
                names = row
            elif quotes is None and len(row_lines) > 1 and (is_doubtful or _look_like_rows(row_lines, separator)):
                raise BadRecord(
                    f'a quote (") opens here and closes on line {above + rows.line_num}, which would merge lines '
                    f"that look like rows. {QUOTES_AS_TEXT}. If they are one cell, set data.quotes=true",
                    number,
                )
            elif any(map(str.strip, row)):
                yield number, dict(zip(names, row, strict=False))
            done = rows.line_num
    except csv.Error as error:
        hint = 'Put the cell in "quotes" and double those in it'
        if quotes is not False and '"' in next(to_check, ""):
            hint += f". {QUOTES_AS_TEXT}"
        if str(error) == "unexpected end of data":
            hint = f"The file is incomplete, or a quote is never closed. {QUOTES_AS_TEXT}"
        raise BadRecord(f"a broken row ({error}). {hint}", above + done + 1) from error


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
        yield from ((line, row) for row in _rows(value, names_columns))


def _rows(value: Any, names_columns: Callable[[list[str]], bool] | None) -> Iterable[Any]:
    """The layouts are those of pandas' to_json and to_dict."""
    parts = list(value.values()) if isinstance(value, dict) else []
    if parts and all(isinstance(part, dict) for part in parts):
        index = list(dict.fromkeys(chain(*parts)))
        is_full = all(len(part) == len(index) for part in parts)
        is_by_column, is_by_row = (is_full and names_columns and names_columns(names) for names in ([*value], index))
        if all(parts) and (all(map(str.isdigit, index)) or (is_by_column and "role" not in index)):  # or a message
            return ({name: column.get(row) for name, column in value.items()} for row in index)
        if all(map(str.isdigit, value)) or (is_by_row and not is_by_column):
            return parts
    match value:
        case {"schema": {"fields": list()}, "data": list(rows)} if names_columns:
            return rows
        case {"columns": list(names), "data": list(rows), **rest} if rest.keys() <= {"index"} and _fit(rows, names):
            return (dict(zip(map(str, names), row, strict=True)) for row in rows)
    if parts and parts[0] and _fit(parts, parts[0]) and not any(isinstance(part[0], dict) for part in parts):
        return (dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True))
    return [value]


def _fit(rows: list[Any], first: list[Any]) -> bool:
    return all(isinstance(row, list) and len(row) == len(first) for row in rows)


def _large_columns(stream: JsonStream) -> Records:
    """Each column goes to a temporary file, from which they can be read side by side."""
    line = stream.line
    columns = {}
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


def _parquet(file: OpenFile) -> Records:
    """Read the wanted columns, and those that hold text. Others, such as images, can be far larger."""
    from pyarrow import ArrowException, parquet  # slow to import

    try:
        table = parquet.ParquetFile(file.text.buffer, buffer_size=1 << 20, pre_buffer=False)
        kinds = {column.name: str(column.type) for column in table.schema_arrow}
        texts = {name for name, kind in kinds.items() if "string" in kind and "binary" not in kind}
        columns = [name for name in kinds if file.is_wanted(name) or name in texts] or None
        batches = table.iter_batches(batch_size=64, columns=columns, use_threads=False)
        yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1)
    except ArrowException as error:
        raise BadRecord(f"not a readable Parquet file, or an incomplete one ({error}). Export it again") from error


# A folder is searched for these suffixes. None means plain text. So does any other suffix of a file given by name.
FORMATS: dict[str, Format | None] = {
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst", ".log", WEECHAT]),
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
    ".json": _json,
    ".csv": partial(_table, usual_separator=","),
    ".tsv": partial(_table, usual_separator="\t"),
    ".parquet": _parquet,
}
