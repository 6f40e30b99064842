"""The file formats and compressions that lm reads, and opening a file on disk or in a zip.

A new format is a function and a row in FORMATS.
"""

import bz2
import codecs
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, TextIO

from backports import zstd

from lm.data.config import DataConfig
from lm.data.reading.parsing import TOO_DEEP, BadRecord, Records, parse_json, read_json, read_lines
from lm.data.reading.tables import ONE_COLUMN, SEPARATORS, cells, read_rows, read_table
from lm.errors import UserError

# The edition is the version of the rules for reading and splitting. A change that gives any text other tokens needs
# a new one, since stored runs go on with the earlier ones.
LATEST_EDITION = 4
ARCHIVE = ".zip"
WEECHAT = ".weechatlog"
DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # Large dumps are often made with --long=31, which is refused by default.
    ".zst": lambda file: zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31}),
}
READ_ERRORS = OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, NotImplementedError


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


def format_suffixes(path: Path) -> tuple[str, str]:
    """The suffix that names the format, and the one that names the compression, if any."""
    name = Path(path.name.lower())
    return (Path(name.stem).suffix, name.suffix) if name.suffix in DECOMPRESSORS else (name.suffix, "")


MOST_ENTRIES = 200_000
MOST_UNPACKED_BYTES = 4 * 10**9  # of the files that would be read
ENCRYPTED = 1  # among an entry's flags


@dataclass
class File:
    """A file on disk or in a zip, and how far it has been read."""

    path: Path  # for one in a zip, as if that were a folder
    size: int
    open_stored: Callable[[], IO[bytes]]
    is_zipped: bool = False
    entry: int = 0  # the number of the entry of data.path that names it
    line: int = 0  # where the record at hand begins

    @classmethod
    def on_disk(cls, path: Path, entry: int = 0) -> "File":
        return cls(path, path.stat().st_size, lambda: path.open("rb"), entry=entry)

    @property
    def suffix(self) -> str:
        return format_suffixes(self.path)[0]

    @property
    def place(self) -> str:
        unit = "row" if self.suffix == ".parquet" else "line"
        return f"{self.path}, {unit} {self.line}" if self.line else str(self.path)

    def follow(self, records: Records) -> Iterator[Any]:
        """Give the records without their numbers, and keep `line` up to date."""
        for number, record in records:
            self.line = number
            yield record

    @contextmanager
    def open(self, encoding: str) -> Iterator[tuple[TextIO, IO[bytes]]]:
        """Give its text, and the stored bytes, which show the progress. Any error in reading names the place."""
        path = self.path
        compression = format_suffixes(path)[1]
        self.line = 0
        try:
            with self.open_stored() as stored:
                binary: Any = DECOMPRESSORS[compression](stored) if compression else stored
                without_mark = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
                yield io.TextIOWrapper(binary, without_mark), stored
        except BadRecord as error:
            self.line = error.line or self.line
            raise UserError(f"{self.place}: {error}.") from error
        except RecursionError as error:  # Only nesting makes a reader run out of stack.
            raise UserError(f"{self.place}: {TOO_DEEP}.") from error
        except UnicodeError as error:
            raise UserError(
                f"{path} is not {encoding} text ({getattr(error, 'reason', error)}). Unless it is incomplete or is not "
                "text, name its encoding, such as data.encoding=utf-16, data.encoding=cp1252 or data.encoding=cp932."
            ) from error
        except READ_ERRORS as error:
            raise _unreadable(path, error) from error


def unzipped(path: Path, entry: int) -> tuple[list[File], list[Path]]:
    """List the files to read in a zip, and those of no known format. Nothing is unpacked to disk."""
    if format_suffixes(path) != (ARCHIVE, ""):
        return [File.on_disk(path, entry)], []
    try:
        archive = zipfile.ZipFile(path)
    except (*READ_ERRORS, UnicodeError) as error:
        raise _unreadable(path, error) from error
    files = []
    skipped = []
    for member in sorted(archive.filelist[:MOST_ENTRIES], key=lambda member: PurePosixPath(member.filename).parts):
        parts = [part for part in member.filename.replace("\\", "/").split("/") if part not in ("", ".")]
        if member.is_dir() or any(part.startswith(".") or part == "__MACOSX" for part in parts):
            continue
        inside = path.joinpath(*parts)
        if inside.suffix.lower() not in FORMATS:  # also one that is compressed again, whose size is not known
            skipped.append(inside)
        elif member.flag_bits & ENCRYPTED:
            raise UserError(f"{path} needs a password. Unpack it, and give the folder.")
        else:
            files.append(File(inside, member.file_size, partial(archive.open, member), is_zipped=True, entry=entry))
    if len(archive.filelist) > MOST_ENTRIES or sum(file.size for file in files) > MOST_UNPACKED_BYTES:
        raise UserError(
            f"{path} is over a zip's limit of {MOST_ENTRIES:,} entries or {MOST_UNPACKED_BYTES / 10**9:g} GB of "
            "unpacked text. If you trust it, unpack it and give the folder."
        )
    return files, skipped


def _unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} cannot be read ({error}). It is incomplete, damaged or wrongly named. Get it again.")
