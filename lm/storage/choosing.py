"""From what a user gave as a RUN to one path. Where it could mean several runs, the user chooses and lm does not."""

import glob
import itertools
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from lm.console import one_line
from lm.errors import UserError
from lm.files import user_path
from lm.storage.folder import RunFolder
from lm.storage.listing import Row, in_order, rows_below
from lm.storage.listing_text import by_text, tables

MOST_OFFERED = 10
OWN_FILES = "manifest.json", "result.json", "config.yaml", "config.json"  # of a run or a model folder


def one_run(*given: str | Path) -> Path:
    """`given` is a path, a pattern, or the paths that a shell made of one. The caller checks what the path holds."""
    matches = list(dict.fromkeys(match for word in given for match in _matches(user_path(word))))
    if len(matches) > 1:
        raise UserError(_choice_among(matches))
    [path] = matches
    if path.is_dir() and not any((path / name).exists() for name in OWN_FILES):
        rows = [row for row in rows_below(path) if row["folder"] != str(path)]
        if rows:
            raise UserError(f"{path} is a folder of runs. Choose one of the runs in it:\n\n{_offer(rows)}")
    return path


def _matches(path: Path) -> list[Path]:
    """A name that exists is no pattern, and one that matches nothing stands for itself."""
    found = [] if os.path.exists(path) else glob.glob(str(path), recursive=True)  # noqa: PTH110, PTH207
    return sorted(map(Path, found)) or [path]


def _choice_among(matches: Sequence[Path]) -> str:
    if missing := [path for path in matches if not os.path.exists(path)]:  # noqa: PTH110 - Path.exists raises on a long name
        return f"Only one run can be given, and '{missing[-1]}' is none. Leave it out, or put its flag before it."
    rows = {row["folder"]: row for path in matches for row in rows_below(_run_of(path))}
    # Checkpoints and imported models have no score of their own.
    others = [path for path in matches if not rows or path.suffix == ".ckpt" or _is_lone_model(path)]
    lines = [one_line(shlex.quote(str(path))) for path in others[:MOST_OFFERED]]
    if len(others) > MOST_OFFERED:
        lines.append(f"and {len(others) - MOST_OFFERED:,} more.")
    offers = "\n\n".join(filter(None, [_offer(list(rows.values())), "\n".join(lines)]))
    return f"That names several paths, and only one run can be used. Choose one:\n\n{offers}"


def _run_of(path: Path) -> Path:
    return path.parent if path.name in ("config.yaml", "model") and RunFolder(path.parent).exists() else path


def _is_lone_model(path: Path) -> bool:
    return _run_of(path) == path and (path / "model.safetensors").is_file()


def _offer(rows: Sequence[Row]) -> str:
    """The best few of each text."""
    in_turns = itertools.chain(*itertools.zip_longest(*by_text(in_order(rows, "score"))))
    offered = [row for row in in_turns if row][:MOST_OFFERED]
    if len(offered) == len(rows):
        return tables(offered)
    folder = os.path.relpath(os.path.commonpath([Path(row["folder"]).absolute() for row in rows]))
    more = f"There are {len(rows) - len(offered):,} more. See them with: lm runs {shlex.quote(folder)}"
    return f"{tables(offered)}\n\n{more}"
