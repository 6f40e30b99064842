"""The report's files."""

from pathlib import Path

from lm.files import atomic, make_output_folder, write_json, write_text
from lm.reporting.outputs.confirm import write_confirmation
from lm.reporting.outputs.documents import as_html, as_latex, as_markdown
from lm.reporting.outputs.json_and_csv import FORMAT_VERSION, as_csv, as_json
from lm.reporting.pages.sharing import for_sharing
from lm.reporting.pages.tables import build_page
from lm.reporting.plots.curves import FIGURES, Format, draw_in_formats
from lm.reporting.report import Report

FIGURE_FOLDER = "report-figures"
FIGURE_FORMATS: list[Format] = ["svg", "pdf"]


def write_report(report: Report, out: Path) -> None:
    if not out.exists():  # one that is there may hold the user's text, which the mark would hide
        make_output_folder(out)
    write_confirmation(report, out)
    _write_shared(for_sharing(report), out)


def _write_shared(report: Report, out: Path) -> None:
    page = build_page(report)
    write_json(out / "report.json", as_json(report, page), FORMAT_VERSION)
    write_text(out / "runs.csv", as_csv(report))
    write_text(out / "report.md", as_markdown(report, page))
    write_text(out / "report.tex", as_latex(page))
    images = draw_in_formats(report, FIGURE_FORMATS)
    write_text(out / "report.html", as_html(report, page, images["svg"]))
    make_output_folder(out / FIGURE_FOLDER)
    for suffix, plots in images.items():
        for name in FIGURES:
            path = out / FIGURE_FOLDER / f"{name}.{suffix}"
            if name in plots:
                with atomic(path) as draft:
                    draft.write_bytes(plots[name].image)
            else:
                path.unlink(missing_ok=True)  # an earlier report's would pass for this one's
