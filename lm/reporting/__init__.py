"""From run folders to verdicts. Needs no torch and no W&B.

Runs pass through collecting/, statistics/ and findings/ into report.py, and on through pages/ and plots/
to outputs/.
"""

import errno
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm.console import warn
from lm.errors import UserError
from lm.reporting.comparison import Comparison, compare
from lm.reporting.outputs.json_and_csv import print_json
from lm.reporting.outputs.terminal import print_report
from lm.reporting.report import Report, analyse, open_arms

__all__ = ["Report", "analyse", "make_comparison", "make_report", "open_arms", "print_json", "print_report"]

READ_ONLY = errno.EACCES, errno.EPERM, errno.EROFS


def make_report(folder: Path, *, out: Path | None = None, **question: Any) -> Report:
    """Compare the runs as `analyse` does, and write the report's files into `folder`, or into `out`."""
    from lm.reporting.outputs.writing import write_report  # matplotlib is slow to import, and open_arms draws nothing

    _check_out(out)
    report = replace(analyse(folder, **question), out=out or folder)
    try:
        write_report(report, out or folder)
    except OSError as error:
        if out:
            raise _unwritable(out, error) from error
        if error.errno not in READ_ONLY:
            raise
        warn(f"{folder} is read-only, so the report's files were not written. Use --out DIR to put them elsewhere.")
        return replace(report, out=None)
    return report


def make_comparison(folders: Sequence[Path], *, out: Path | None = None, **question: Any) -> Comparison:
    """Set the folders' reports side by side. Their own files stay as they are, so only `out` gets any."""
    from lm.reporting.outputs.comparison import write_comparison

    _check_out(out)
    comparison = replace(compare(folders, **question), out=out)
    if out:
        try:
            write_comparison(comparison, out)
        except OSError as error:
            raise _unwritable(out, error) from error
    return comparison


def _check_out(out: Path | None) -> None:
    if out and out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Give a folder to write the report's files into.")


def _unwritable(out: Path, error: OSError) -> UserError:
    return UserError(f"--out {out} cannot be written to ({error.strerror}). Choose another folder.")
