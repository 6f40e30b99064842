"""The report's files."""

from pathlib import Path

from lm.files import make_output_folder, write_json, write_text
from lm.reporting.analysis import Report
from lm.reporting.confirm import write_confirmation
from lm.reporting.documents import as_html, as_markdown
from lm.reporting.exports import FORMAT_VERSION, as_csv, as_json
from lm.reporting.plots import draw_plots
from lm.reporting.tables import build_page


def write_report(report: Report, out: Path) -> None:
    if not out.exists():  # one that is there may hold the user's text, which the mark would hide
        make_output_folder(out)
    page = build_page(report)
    write_json(out / "report.json", as_json(report, page), FORMAT_VERSION)
    write_text(out / "runs.csv", as_csv(report))
    write_text(out / "report.md", as_markdown(report, page))
    write_text(out / "report.html", as_html(report, page, draw_plots(report, "svg")))
    write_confirmation(report, out)
