"""Making an answer of any kind, which is a report, a forecast or a comparison, and showing it."""

import errno
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from lm.console import say, say_json, warn
from lm.errors import UserError
from lm.reporting.comparison import Comparison, compare
from lm.reporting.forecast import Forecast, read_forecast
from lm.reporting.outputs.notebook import AnyResults, ComparisonResults, ForecastResults, Results
from lm.reporting.outputs.renderers import print_document
from lm.reporting.outputs.writing import FORMAT_VERSION, Answer, for_sharing, page_of, write_files
from lm.reporting.pages.document import Command
from lm.reporting.pages.page import typed_path
from lm.reporting.report import Report, analyse
from lm.storage.sweep_record import holds_proxies

READ_ONLY = errno.EACCES, errno.EPERM, errno.EROFS
Kind = TypeVar("Kind", Report, Forecast, Comparison)


def answer_for(folders: Sequence[Path], *, out: Path | None = None, **question: Any) -> Answer:
    """Writes its files into `out`, or else into the one folder. Several folders' own files stay as they are."""
    if len(folders) > 1:
        return _written(compare(folders, **question), out, None)
    return (make_forecast if holds_proxies(folders[0]) else make_report)(folders[0], out=out, **question)


def make_report(folder: Path, *, out: Path | None = None, **question: Any) -> Report:
    return _written(analyse(folder, **question), out, folder)


def make_forecast(folder: Path, *, out: Path | None = None, **question: Any) -> Forecast:
    return _written(read_forecast(folder, **question), out, folder)


def _written(answer: Kind, out: Path | None, home: Path | None) -> Kind:
    if out and out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Give a folder to write the report's files into.")
    answer = replace(answer, out=out or home)
    try:
        if answer.out:
            write_files(answer, answer.out)
    except OSError as error:
        if out:
            raise UserError(f"--out {out} cannot be written to ({error.strerror}). Choose another folder.") from error
        if error.errno not in READ_ONLY:
            raise
        warn(f"{home} is read-only, so the report's files were not written. Use --out DIR to put them elsewhere.")
        return replace(answer, out=None)
    return answer


def print_answer(answer: Answer) -> None:
    print_document(page_of(answer).document())
    if answer.out:
        say("The full report, with its tables and figures as files beside it:")
        say(f"  {Command([str(typed_path(answer.out) / 'report.html')])}")
    else:
        say("To keep this as files, add --out DIR.")


def print_json(answer: Answer) -> None:
    """Prints what report.json holds, even where that could not be written."""
    say_json({"format_version": FORMAT_VERSION, **for_sharing(answer).content})


def results_of(answer: Answer) -> AnyResults:
    if isinstance(answer, Report):
        return Results(answer)
    return ForecastResults(answer) if isinstance(answer, Forecast) else ComparisonResults(answer)
