"""From run folders to verdicts. Needs no torch and no W&B.

`selection` decides which runs count and `factors` what varies between them; `effects` compares the arms;
`analysis` gathers that into a Report; `tables` and `plots` put it in words and pictures for every output.
"""

from collections.abc import Sequence
from pathlib import Path

from lm.files import write_json, write_text
from lm.reporting.analysis import Report, analyse
from lm.reporting.confirm import write_confirmation
from lm.reporting.documents import as_html, as_markdown
from lm.reporting.exports import FORMAT_VERSION, as_csv, as_json
from lm.reporting.tables import build_page
from lm.reporting.terminal import print_report

__all__ = ["Report", "analyse", "make_report", "print_report"]


def make_report(
    folder: Path, *, planned_only: bool = False, tuned: Sequence[str] = (), baselines: Sequence[str] = ()
) -> Report:
    """Compare the runs below `folder`, and write the report's files into it.

    With `planned_only`, only the jobs in its sweep.json count. `tuned` adds to the keys that the sweep marked as tuned.
    `baselines` names levels to compare the others with, in place of the first ones.
    """
    report = analyse(folder, planned_only=planned_only, tuned=tuned, baselines=baselines)
    page = build_page(report)
    write_json(folder / "report.json", as_json(report, page), FORMAT_VERSION)
    write_text(folder / "runs.csv", as_csv(report))
    write_text(folder / "report.md", as_markdown(report, page))
    write_text(folder / "report.html", as_html(report, page))
    write_confirmation(report)
    return report
