"""`lm.fit`, `lm.sweep`, `lm.report` and `lm.runs`: the command line's work, from a script or a notebook."""

import itertools
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm.console import explain, say, say_aside
from lm.errors import Stopped, UserError
from lm.files import listed, user_path
from lm.plugins.decorators import declared, loading_plugin

if TYPE_CHECKING:
    from pandas import DataFrame

    from lm.config.command import Command
    from lm.config.sweep import Sweep
    from lm.inference.language_model import LanguageModel
    from lm.reporting.answers import Answer
    from lm.reporting.outputs.notebook import Results
    from lm.training.job import Job


class Run:
    """A finished run."""

    def __init__(self, job: "Job") -> None:
        self._job = job
        self.folder: Path = job.folder.path.absolute()
        self._result = job.folder.result()
        self.result: dict[str, Any] = asdict(self._result)

    @property
    def metrics(self) -> "DataFrame":
        """The logged metrics, with a row for each logged step."""
        import pandas

        from lm.storage.folder import RunFolder

        return pandas.DataFrame(RunFolder(self.folder).metrics())

    def load(self, device: str = "cpu") -> "LanguageModel":
        """Load its model, with the ideas that the call to `fit` named."""
        from lm.inference.language_model import load_with

        return load_with(self.folder, device, self._job.own_code.ideas)

    def __repr__(self) -> str:
        from lm.launch.running.progress import bits_per_byte

        return f"<Run {self.folder}: {bits_per_byte(self._result.scores().final, self._result.masked)}>"


def fit(*overrides: str) -> Run:
    """Train one model, as `python -m lm.train OVERRIDES` would. A repeated call resumes the run, or just returns it."""
    with _as_python_errors():
        command, sweep = _read(overrides, "fit")
        from lm.launch.single_run import run_one

        return Run(run_one(sweep, command.text, may_train_here=False))


def sweep(*overrides: str) -> "Results":
    """Train every combination and compare them, as `python -m lm.train -m OVERRIDES` would."""
    began = time.monotonic()
    with _as_python_errors():
        has_flag = "-m" in overrides or "--multirun" in overrides
        command, sweep = _read(overrides if has_flag else ("-m", *overrides), "sweep")
        from lm.launch.sweep import run_sweep
        from lm.reporting.outputs.notebook import Results

        results = []

        def keep(answer: "Answer") -> None:
            results.append(Results(answer))
            say(results[0].answer)

        run_sweep(sweep, command.text, keep, began)
        return results[0]


def report(
    folder: str | Path | Sequence[str | Path],
    *others: str | Path,
    by: str | None = None,
    metric: str | None = None,
    tuned: str | Sequence[str] = (),
    baseline: str | Sequence[str] = (),
    out: str | Path | None = None,
    score: str | None = None,
    better: str | None = None,
    plugins: str | Path | Sequence[str | Path] = (),
) -> "Results":
    """Compare the runs below `folder`, or set several folders side by side, as `lm report` would."""
    from lm.reporting.answers import make_report
    from lm.reporting.outputs.notebook import Results

    with _as_python_errors():
        folders = [user_path(path) for path in (*listed(folder), *others)]
        if not folders:
            raise UserError("lm.report got an empty list. Give it a folder of runs, such as runs/default.")
        measure(folders, score, listed(plugins))
        answer = make_report(
            *folders,
            out=None if out is None else user_path(out),
            tuned=listed(tuned),
            baselines=listed(baseline),
            by=by,
            metric=metric,
            score=score,
            better=better,
        )
        return Results(answer)


def measure(folders: Sequence[Path], score: str | None, plugins: Sequence[str | Path]) -> None:
    """Score the stored models for a report, if the user has named or defined a measure. Only that needs torch."""
    if score or plugins or declared("metric"):
        from lm.launch.measures import measure_runs

        measure_runs(dict.fromkeys(folders, plugins), score)


def runs(folder: str | Path = "runs") -> "DataFrame":
    """Return a table of the runs below `folder`, with a column for each key that `lm runs --json` prints."""
    import pandas

    from lm.storage.listing import FIELDS, list_runs, warn_of_several_texts

    with _as_python_errors():
        rows = list_runs(user_path(folder))
    warn_of_several_texts(rows)
    keys = dict.fromkeys(itertools.chain(FIELDS, *rows))
    return pandas.DataFrame({key: [row[key] for row in rows] for key in keys})


def _read(overrides: Sequence[str], function: str) -> tuple["Command", "Sweep"]:
    from lm.config.command import parse
    from lm.launch.running.processes import start_worker

    if loading_plugin():
        raise UserError(
            f'A plug-in cannot call lm.{function} while it is loaded. Put the call under `if __name__ == "__main__":`.'
        )
    command = parse(overrides)
    if command.multirun and function == "fit":
        raise UserError("lm.fit trains only one run. For -m, or to replay a sweep's folder, call lm.sweep.")
    if command.json:
        raise UserError(f"--json is for the command line. lm.{function} returns its report, so leave it out.")
    sweep = command.sweep()
    if sweep.run.dry:
        raise UserError(
            f"lm.{function} cannot do a dry run, since that has no result. Run it in a shell: {command.text}"
        )
    start_worker()
    return command, sweep


@contextmanager
def _as_python_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(explain(error)) from error
    except Stopped as stop:
        say_aside(stop.message.replace("command", "call"))
        if stop.signal_number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + stop.signal_number) from None
