"""The report's files."""

from collections.abc import Mapping
from pathlib import Path

from lm.files import atomic, make_output_folder, write_json, write_text
from lm.reporting.comparison import Comparison
from lm.reporting.forecast import Forecast
from lm.reporting.outputs.brief import write_brief
from lm.reporting.outputs.comparison import comparison_json
from lm.reporting.outputs.confirm import write_confirmation
from lm.reporting.outputs.documents import as_html, as_latex, as_markdown
from lm.reporting.outputs.forecast import forecast_json
from lm.reporting.outputs.json_and_csv import FORMAT_VERSION, as_csv, as_json
from lm.reporting.pages.comparison import ComparisonPage
from lm.reporting.pages.forecast import ForecastPage
from lm.reporting.pages.page import Page
from lm.reporting.pages.sharing import for_sharing
from lm.reporting.plots.figures import FIGURES, Plot, draw_plots, draw_scales
from lm.reporting.report import Report

FIGURE_FOLDER = "report-figures"
FIGURE_FORMATS = ["svg", "pdf"]


def write_report(report: Report, out: Path) -> None:
    if not out.exists():  # one that is there may hold the user's text, which the mark would hide
        make_output_folder(out)
    write_confirmation(report, out)
    report = for_sharing(report)
    page = Page(report)
    write_json(out / "report.json", as_json(report, page), FORMAT_VERSION)
    write_text(out / "runs.csv", as_csv(report))
    write_text(out / "report.md", as_markdown(report, page))
    write_text(out / "report.tex", as_latex(page))
    plots = draw_plots(report, *FIGURE_FORMATS)
    write_text(out / "report.html", as_html(report, page, plots))
    _write_figures(plots, out)


def write_forecast(forecast: Forecast, out: Path) -> None:
    page = ForecastPage(forecast)
    plots = draw_scales(page.forecast, *FIGURE_FORMATS)
    write_brief(page, forecast_json(page), plots, out)
    _write_figures(plots, out)


def write_comparison(comparison: Comparison, out: Path) -> None:
    page = ComparisonPage(comparison)
    write_brief(page, comparison_json(page), {}, out)


def _write_figures(plots: Mapping[str, Plot], out: Path) -> None:
    make_output_folder(out / FIGURE_FOLDER)
    for suffix in FIGURE_FORMATS:
        for name in FIGURES:
            path = out / FIGURE_FOLDER / f"{name}.{suffix}"
            if name in plots:
                with atomic(path) as draft:
                    draft.write_bytes(plots[name].images[suffix])
            else:
                path.unlink(missing_ok=True)  # an earlier report's would pass for this one's
