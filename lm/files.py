"""Paths, writes that a crash or a full disk cannot leave half done, and versioned JSON."""

import glob
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lm.errors import Damaged, UserError

OUTPUT_MARK = ".lm-output"


def user_path(text: str | Path) -> Path:
    """Expand ~ to the home folder. Path.expanduser would raise on a name such as ~draft.txt."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def listed(given: Any) -> Any:
    """Where a user may give one name or path, or several, make a single one into a list."""
    return [given] if isinstance(given, str | Path) else given


def matching_paths(pattern: str | Path) -> list[Path]:
    """Find what a path or a glob names. A name that exists is no pattern, since "notes [1].txt" looks like one."""
    if os.path.exists(pattern):  # noqa: PTH110, since Path.exists would raise on a long name
        return [Path(pattern)]
    return sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def make_output_folder(folder: Path) -> None:
    """Make the folder and mark it, so that a data.path which contains it does not read lm's files as text."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / OUTPUT_MARK).touch()


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path beside `target` at which to write a file or a folder. It becomes `target` once it is complete.

    Only one process may write a target at a time. The draft has a fixed name, so that the next writer removes any
    draft that a killed process has left.
    """
    draft = target.with_name(f".{target.name}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove(draft)
    try:
        yield draft
        for file in draft.rglob("*") if draft.is_dir() else [draft]:
            if file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        if draft.is_dir():
            _remove(target)
        draft.replace(target)
    except OSError as error:
        error.filename = error.filename or str(target)
        raise
    finally:
        _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield a draft folder whose files end up in `out`. Unlike `atomic`, this replaces nothing."""
    _require_unused(out)
    # The draft has to be on the same disk, and an empty `out` may be a mount point or the shell's own folder.
    nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    with tempfile.TemporaryDirectory(prefix=".lm-partial-", dir=nearest) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        yield draft
        _require_unused(out, but=Path(scratch).name)
        if out.exists():
            for file in list(draft.iterdir()):
                file.rename(out / file.name)
        else:
            out.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(out)


def _require_unused(out: Path, but: str = "") -> None:
    if out.is_dir():
        if found := next((entry.name for entry in out.iterdir() if entry.name != but), None):
            raise UserError(f"{out} is not empty: it holds {found}. Give --out a new or empty folder.")
    elif file := next((path for path in (out, *out.parents) if path.is_file()), None):
        raise UserError(f"{file} is a file. Give --out a new or empty folder.")


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: Mapping[str, Any], version: int) -> None:
    write_text(path, json.dumps({"format_version": version, **content}, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path, version: int, hint: str = "Restore it from a copy, or make it again.") -> dict[str, Any]:
    """Read what `write_json` wrote at `version` or earlier."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise Damaged(f"{path} is missing. {hint}") from None
    except ValueError as error:
        raise Damaged(f"{path} is damaged ({error}). {hint}") from error
    check_version(path, content, version, hint)
    return content


def check_version(path: Path, content: object, version: int, hint: str) -> None:
    found = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(found, int):
        raise Damaged(f"{path} is damaged, or was not written by lm: it has no format_version. {hint}")
    if found > version:
        raise UserError(f"{path} has format version {found}, and this lm reads up to {version}. Upgrade lm.")
