"""Making an answer of any kind, which is a report, a forecast or a comparison, and writing or printing it."""

import errno
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm.console import say, warn
from lm.errors import UserError
from lm.files import atomic, make_output_folder, write_json, write_text
from lm.reporting.comparison import Comparison, compare, comparison_document
from lm.reporting.forecast import Forecast, ForecastPage, read_forecast
from lm.reporting.outputs import renderers
from lm.reporting.outputs.confirm import write_confirmation
from lm.reporting.pages.document import SECTIONS, Command, Document
from lm.reporting.pages.fields import as_csv
from lm.reporting.pages.page import from_here, report_document
from lm.reporting.plots.figures import draw_plots
from lm.reporting.report import Report, analyse
from lm.storage.sweep_record import holds_proxies

FORMAT_VERSION = 2  # of report.json
FIGURE_FORMATS = ["svg", "pdf"]
STAMPS = {".tex": f"% {renderers.STAMP}", ".md": f"<!-- {renderers.STAMP} -->"}

Answer = Report | Forecast | Comparison


def make_report(folder: Path, *others: Path, out: Path | None = None, **question: Any) -> Any:
    """Return the `Answer`, and write its files into `out`. For a single folder, `out` defaults to that folder."""
    if out and out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Give a folder to write the report's files into.")
    read = read_forecast if holds_proxies(folder) else analyse
    answer: Any = compare([folder, *others], **question) if others else read(folder, **question)
    answer = replace(answer, out=out or answer.out)
    try:
        if answer.out:
            _write_files(answer, answer.out)
    except OSError as error:
        if out:
            raise UserError(f"--out {out} cannot be written to ({error.strerror}). Choose another folder.") from error
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        warn(f"{folder} is read-only, so the report's files were not written. Use --out DIR to put them elsewhere.")
        return replace(answer, out=None)
    return answer


def document_of(answer: Answer) -> Document:
    """Return the answer in words, without figures and before redaction."""
    if isinstance(answer, Report):
        return report_document(answer)
    return ForecastPage(answer).document() if isinstance(answer, Forecast) else comparison_document(answer)


def for_sharing(answer: Answer, *figure_formats: str) -> Document:
    """Return the answer as others may see it, without credentials and private paths."""
    document = answer.redact(replace(document_of(answer), plots=draw_plots(answer, *figure_formats)))
    # JSON has no infinity, but a level can be one.
    document.fields = json.loads(json.dumps(document.fields), parse_constant=lambda name: str(float(name)))
    return document


def _write_files(answer: Answer, out: Path) -> None:
    if not out.exists():  # An existing folder may hold the user's text, so it must not be marked as lm's output.
        make_output_folder(out)
    document = for_sharing(answer, *FIGURE_FORMATS)
    write_json(out / "report.json", document.content, FORMAT_VERSION)
    write_text(out / "report.md", renderers.as_markdown(document))
    write_text(out / "report.html", renderers.as_html(document))
    if isinstance(answer, Report):
        write_confirmation(answer, out)
        write_text(out / "runs.csv", as_csv(answer))
        write_text(out / "report.tex", renderers.as_latex(document))

    figures = out / renderers.FIGURE_FOLDER
    for name in SECTIONS:
        for suffix in FIGURE_FORMATS:
            file = figures / f"{name}.{suffix}"
            file.unlink(missing_ok=True)  # An earlier report's figure would pass for this one's.
            if plot := document.plots.get(name):
                make_output_folder(figures)
                with atomic(file) as draft:
                    draft.write_bytes(plot.images[suffix])


def print_answer(answer: Answer) -> None:
    renderers.print_document(document_of(answer))
    if answer.out:
        say("The full report, with its plots, is in:")
        say(f"  {Command([from_here(answer.out / 'report.html')])}")
    else:
        say("To save this report, add --out DIR.")


def print_json(answer: Answer) -> None:
    """Print what report.json holds, even where that could not be written."""
    say(json.dumps({"format_version": FORMAT_VERSION, **for_sharing(answer).content}))


def check_table_file(path: Path, label: str | None) -> None:
    if path.suffix not in STAMPS:
        raise UserError(f"--to {path} has an unknown format. Give a file that ends in .tex or .md.")
    if label and path.suffix != ".tex":
        raise UserError(f"--label is for LaTeX, and {path} is Markdown. Leave it out, or write a .tex file.")
    if label and not re.fullmatch(r"[\w:.+/-]+", label, re.ASCII):
        raise UserError(f"--label '{label}' is not valid. Use letters, digits and :.-_, as in tab:ple.")
    if path.exists() and renderers.STAMP.encode() not in path.read_bytes().partition(b"\n")[0]:
        raise UserError(f"lm did not write {path}, and would replace all of it. Give --to a new file.")


def write_table(answer: Answer, name: str, path: Path, label: str | None) -> None:
    """Write one table to a file of its own, for a paper."""
    document = for_sharing(answer)
    if not (table := document.tables.get(name)):
        raise UserError(f"This report has no table '{name}'. Give --table one of {', '.join(document.tables)}.")
    text = renderers.markdown_table(table)
    if path.suffix == ".tex":
        text = renderers.latex_table(table, document.held_equal, label or f"tab:{name}")
    write_text(path, f"{STAMPS[path.suffix]}\n{text}\n")
