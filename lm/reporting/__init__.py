"""From run folders to verdicts. Needs no torch and no W&B.

`selection` decides which runs count and `factors` what varies between them. `contrasts` compares the arms, `questions`
judges all the comparisons together and `speedups` prices them against a ladder. `analysis` gathers that into a Report;
`tables` and `plots` put it in words and pictures for every output.
"""

import errno
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lm.console import warn
from lm.errors import UserError
from lm.reporting.outputs.terminal import print_report
from lm.reporting.report import Report, analyse, open_arms

__all__ = ["Report", "analyse", "make_report", "open_arms", "print_report"]

READ_ONLY = errno.EACCES, errno.EPERM, errno.EROFS


def make_report(
    folder: Path,
    *,
    planned_only: bool = False,
    tuned: Sequence[str] = (),
    baselines: Sequence[str] = (),
    by: str | None = None,
    metric: str | None = None,
    out: Path | None = None,
) -> Report:
    """Compare the runs below `folder`, and write the report's files into it, or into `out`.

    With `planned_only`, only the jobs in its sweep.json count. `tuned` adds to the keys that the sweep marked as tuned.
    `baselines` names levels to compare the others with, in place of the first ones. `by` and `metric` replace the
    sweep's own.
    """
    from lm.reporting.outputs.writing import write_report  # matplotlib is slow to import, and open_arms draws nothing

    if out and out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Give a folder to write the report's files into.")
    report = analyse(folder, planned_only=planned_only, tuned=tuned, baselines=baselines, by=by, metric=metric)
    report = replace(report, out=out or folder)
    try:
        write_report(report, out or folder)
    except OSError as error:
        if out:
            raise UserError(f"--out {out} cannot be written to ({error.strerror}). Choose another folder.") from error
        if error.errno not in READ_ONLY:
            raise
        warn(f"{folder} is read-only, so the report's files were not written. Use --out DIR to put them elsewhere.")
        return replace(report, out=None)
    return report
