"""CSV and TSV files."""

import csv
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from typing import IO, Any

from lm.data.fields import plain_name
from lm.data.formats import MAX_RECORD_CHARACTERS, BadRecord, Records, read_lines

SEPARATORS = ",;\t|"
ONE_COLUMN = "\0"
HEADER_SEARCH_LINES = 20
QUOTES_AS_TEXT = "If quotes are ordinary text in this file, set data.quotes=false"


def cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator))


def find_separator(line: str, usual: str, finds_text: Callable[[list[str]], bool]) -> tuple[bool, str]:
    """Whether the line can be the header, and its separator. Rows would mislead: prose is full of commas."""

    def merit(separator: str) -> tuple[bool, bool, int]:
        names = cells(line, separator)
        return finds_text(names), len(names) > 1 and separator == usual == "\t", len(names)

    best = max([ONE_COLUMN, usual, *SEPARATORS], key=merit)
    return merit(best)[0], best


def read_table(
    file: IO[str],
    header: Callable[[str], tuple[bool, str]],
    wanted: Collection[str],
    quotes: bool | None,
    drops_padding: bool = True,
    doubts_one_column: bool = False,
) -> Records:
    """The rows under the first line that `header` accepts: spreadsheets put titles and `sep=` above it."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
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
        cure = 'Put the cell in "quotes" and double those in it'
        is_about_quotes = quotes is not False and any('"' in line for line in row_lines)
        problem = f"a broken row ({error}). {cure}" + f". {QUOTES_AS_TEXT}" * is_about_quotes
        raise BadRecord(problem, number) from error


def _look_like_rows(lines: list[str], separator: str) -> bool:
    """Whether most lines of one row have cells like its first line's. Commas prove less than tabs."""

    def shape(line: str) -> list[str]:
        parts = (cell.strip() for cell in line.split(separator))
        return ["number" if cell.isdigit() else "text" if cell else "" for cell in parts]

    first, *rest = (shape(line) for line in lines if line.strip())
    is_telling = len(first) > 1 and (separator == "\t" or "number" in first)
    return is_telling and 2 * rest.count(first) > len(rest)
