"""The file formats and compressions that lm reads. A new format is a function and a row in FORMATS."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Container
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

from backports import zstd

from lm.data.config import DataConfig
from lm.data.reading.fields import plain_name
from lm.data.reading.parsing import CUT_OFF, BadRecord, Records, ends_early, parse_json, read_json, read_lines
from lm.data.reading.tables import find_separator, read_rows, read_table

# A change that gives a file other tokens needs a new edition, since stored runs go on with the earlier ones.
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

    binary: IO[bytes]
    text: IO[str]  # the same, decoded
    config: DataConfig
    edition: int  # of the reader
    wanted: Container[str]  # the plain names of the fields that may be read
    finds_text: Callable[[list[str]], bool]  # in a record with these fields


Format = Callable[[OpenFile], Records]


def _jsonl(file: OpenFile) -> Records:
    for number, line in enumerate(read_lines(file.text), start=1):
        if text := line.lstrip("\ufeff").strip():  # files joined with cat keep their BOMs
            try:
                yield number, parse_json(text, number)
            except BadRecord as error:
                if ends_early(error.__cause__) and not file.text.read(100).strip():
                    raise BadRecord(CUT_OFF, number) from error
                raise


def _json(file: OpenFile) -> Records:
    asks_within = any("." in name for name in file.config.asked_fields)  # so an object's objects are no columns
    names_columns = file.finds_text if file.edition > 2 and not asks_within else None
    return read_json(file.text, partial(read_rows, names_columns=names_columns))


def _table(file: OpenFile, usual_separator: str) -> Records:
    header = partial(find_separator, usual=usual_separator, finds_text=file.finds_text)
    doubts_one_column = usual_separator == "\t" and file.edition > 2
    return read_table(file.text, header, file.wanted, file.config.quotes, doubts_one_column=doubts_one_column)


def _parquet(file: OpenFile) -> Records:
    """Read the wanted columns, and those that hold text. Others, such as images, can be far larger."""
    from pyarrow import ArrowException, parquet  # slow to import

    try:
        table = parquet.ParquetFile(file.binary, buffer_size=1 << 20, pre_buffer=False)
        kinds = {column.name: str(column.type) for column in table.schema_arrow}
        texts = {name for name, kind in kinds.items() if "string" in kind and "binary" not in kind}
        columns = [name for name in kinds if plain_name(name) in file.wanted or name in texts] or None
        batches = table.iter_batches(batch_size=64, columns=columns, use_threads=False)
        yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1)
    except ArrowException as error:
        raise BadRecord(f"not a readable Parquet file, or an incomplete one ({error}). Export it again") from error


# A folder is searched for these suffixes. None is plain text, as is a file with any other that is given by name.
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
