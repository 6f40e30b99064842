"""Opening a file to read it, whether it lies on disk or in a zip, and whether or not it is compressed."""

import codecs
import io
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from lm.data.reading.formats import ARCHIVE, DECOMPRESSORS, FORMATS, READ_ERRORS, format_suffixes
from lm.data.reading.parsing import BadRecord
from lm.errors import UserError

MOST_ENTRIES = 200_000
MOST_UNPACKED_BYTES = 4 * 10**9  # of the files that would be read
ENCRYPTED = 1  # among an entry's flags


class Streams(NamedTuple):
    """Three views of one open file."""

    stored: IO[bytes]  # tells how far the reading has come
    binary: IO[bytes]  # decompressed
    text: IO[str]


class File(NamedTuple):
    """A file on disk or in a zip."""

    path: Path  # for one in a zip, as if that were a folder
    size: int
    open_stored: Callable[[], IO[bytes]]
    is_zipped: bool = False

    @classmethod
    def on_disk(cls, path: Path) -> "File":
        return cls(path, path.stat().st_size, lambda: path.open("rb"))

    @property
    def suffix(self) -> str:
        return format_suffixes(self.path)[0]

    @property
    def unit(self) -> str:
        """What the numbers of its records count."""
        return "row" if self.suffix == ".parquet" else "line"

    @contextmanager
    def open(self, encoding: str) -> Iterator[Streams]:
        """Whatever goes wrong in reading it becomes a message that names it."""
        path = self.path
        compression = format_suffixes(path)[1]
        try:
            with self.open_stored() as stored:
                binary: Any = DECOMPRESSORS[compression](stored) if compression else stored
                without_mark = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
                yield Streams(stored, binary, io.TextIOWrapper(binary, without_mark))
        except BadRecord as error:
            place = f"{path}, {self.unit} {error.line}" if error.line else path
            raise UserError(f"{place}: {error}.") from error
        except UnicodeError as error:
            reason = getattr(error, "reason", str(error))
            if reason in ("unexpected end of data", "truncated data"):
                reason = "it ends within a character, so it may be incomplete"
            raise UserError(
                f"{path} is not {encoding} text ({reason}). If it is text, name "
                "its encoding, such as data.encoding=utf-16, data.encoding=cp1252 or data.encoding=cp932."
            ) from error
        except READ_ERRORS as error:
            raise _unreadable(path, error) from error


def unzipped(path: Path) -> tuple[list[File], list[Path]]:
    """List the files to read in a zip, and those of no known format. Nothing is unpacked to disk."""
    if format_suffixes(path) != (ARCHIVE, ""):
        return [File.on_disk(path)], []
    try:
        archive = zipfile.ZipFile(path)
    except (*READ_ERRORS, UnicodeError) as error:
        raise _unreadable(path, error) from error
    if len(archive.filelist) > MOST_ENTRIES:
        raise _past_limit(path, f"{MOST_ENTRIES:,} entries")
    files = []
    skipped = []
    for entry in sorted(archive.filelist, key=lambda entry: PurePosixPath(entry.filename).parts):
        parts = [part for part in entry.filename.replace("\\", "/").split("/") if part not in ("", ".")]
        if entry.is_dir() or any(part.startswith(".") or part == "__MACOSX" for part in parts):
            continue
        inside = path.joinpath(*parts)
        if inside.suffix.lower() not in FORMATS:  # also one that is compressed again, whose size is not known
            skipped.append(inside)
        elif entry.flag_bits & ENCRYPTED:
            raise UserError(f"{path} needs a password. Unpack it, and give the folder.")
        else:
            files.append(File(inside, entry.file_size, partial(archive.open, entry), is_zipped=True))
    if sum(file.size for file in files) > MOST_UNPACKED_BYTES:
        raise _past_limit(path, f"{MOST_UNPACKED_BYTES / 10**9:g} GB of unpacked text")
    return files, skipped


def _past_limit(path: Path, limit: str) -> UserError:
    return UserError(f"{path} is over a zip's limit of {limit}. If you trust it, unpack it and give the folder.")


def _unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} cannot be read ({error}). It is incomplete, damaged or wrongly named. Get it again.")
