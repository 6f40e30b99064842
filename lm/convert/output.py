"""Where a conversion is written: never over anything, and whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lm.errors import UserError


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield a draft folder whose files end up in `out`. Unlike `files.atomic`, this replaces nothing."""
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
