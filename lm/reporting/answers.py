"""The three kinds of answer, and for each how it is made, printed, and handed to a script."""

import errno
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from lm.console import say_json, warn
from lm.errors import UserError
from lm.reporting.comparison import Comparison, compare
from lm.reporting.forecast import Forecast, foresee
from lm.reporting.outputs.brief import print_brief
from lm.reporting.outputs.comparison import ComparisonResults, comparison_json
from lm.reporting.outputs.forecast import ForecastResults, forecast_json
from lm.reporting.outputs.json_and_csv import FORMAT_VERSION, as_json
from lm.reporting.outputs.notebook import Results
from lm.reporting.outputs.one_table import TableFile
from lm.reporting.outputs.terminal import print_report
from lm.reporting.outputs.writing import write_comparison, write_forecast, write_report
from lm.reporting.pages.comparison import ComparisonPage
from lm.reporting.pages.forecast import ForecastPage
from lm.reporting.pages.page import Page
from lm.reporting.pages.sharing import for_sharing
from lm.reporting.report import Report, analyse
from lm.storage.scales_record import holds_copies

READ_ONLY = errno.EACCES, errno.EPERM, errno.EROFS

Answer = Report | Forecast | Comparison
AnyResults = Results | ForecastResults | ComparisonResults
Kind = TypeVar("Kind", Report, Forecast, Comparison)


def answer_for(folders: Sequence[Path], *, out: Path | None = None, **question: Any) -> Answer:
    """Writes its files into `out`, or else into the one folder. Several folders' own files stay as they are."""
    if len(folders) > 1:
        return _written(compare(folders, **question), write_comparison, out, None)
    return (make_forecast if holds_copies(folders[0]) else make_report)(folders[0], out=out, **question)


def make_report(folder: Path, *, out: Path | None = None, **question: Any) -> Report:
    return _written(analyse(folder, **question), write_report, out, folder)


def make_forecast(folder: Path, *, out: Path | None = None, **question: Any) -> Forecast:
    return _written(foresee(folder, **question), write_forecast, out, folder)


def _written(answer: Kind, write: Callable[[Kind, Path], None], out: Path | None, home: Path | None) -> Kind:
    if out and out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Give a folder to write the report's files into.")
    answer = replace(answer, out=out or home)
    try:
        if answer.out:
            write(answer, answer.out)
    except OSError as error:
        if out:
            raise UserError(f"--out {out} cannot be written to ({error.strerror}). Choose another folder.") from error
        if error.errno not in READ_ONLY:
            raise
        warn(f"{home} is read-only, so the report's files were not written. Use --out DIR to put them elsewhere.")
        return replace(answer, out=None)
    return answer


def _brief(answer: Forecast | Comparison) -> ForecastPage | ComparisonPage:
    return ForecastPage(answer) if isinstance(answer, Forecast) else ComparisonPage(answer)


def write_table(answer: Answer, table: TableFile) -> None:
    if isinstance(answer, Report):
        page = Page(for_sharing(answer))
        table.write(page.tables, page.held_equal)
    else:
        table.write(_brief(answer).tables)


def print_answer(answer: Answer) -> None:
    if isinstance(answer, Report):
        print_report(answer)
    else:
        print_brief(_brief(answer), answer.out)


def print_json(answer: Answer) -> None:
    """What report.json holds, even where that could not be written."""
    if isinstance(answer, Report):
        shared = for_sharing(answer)
        content = as_json(shared, Page(shared))
    elif isinstance(answer, Forecast):
        content = forecast_json(ForecastPage(answer))
    else:
        content = comparison_json(ComparisonPage(answer))
    say_json({"format_version": FORMAT_VERSION, **content})


def results_of(answer: Answer) -> AnyResults:
    if isinstance(answer, Report):
        return Results(answer)
    return ForecastResults(answer) if isinstance(answer, Forecast) else ComparisonResults(answer)
