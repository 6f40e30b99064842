"""The best weights that an arm's runs have kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lm.reporting.runs import Run
from lm.runs.folder import RunFolder


@dataclass(frozen=True)
class Winner:
    run: Run
    weights: Path  # relative to the run's folder; "." where they are those in its model/
    score: float
    step: int | None  # None where an earlier lm did not record it

    @property
    def path(self) -> Path:
        """What `lm.load` and `lm generate` take."""
        return self.run.path / self.weights


def best_weights(runs: Sequence[Run]) -> Winner | None:
    return min(filter(None, map(_kept_by, runs)), key=lambda winner: winner.score, default=None)


def _kept_by(run: Run) -> Winner | None:
    if not (run.result and run.scores):
        return None
    if run.result.best_step is not None:
        return Winner(run, Path(), run.scores.best, run.result.best_step)
    # An earlier lm kept the last weights in model/.
    checkpoint = RunFolder(run.path).checkpoint("best")
    if run.scores.best < run.scores.final and checkpoint.is_file():
        return Winner(run, checkpoint.relative_to(run.path), run.scores.best, None)
    return Winner(run, Path(), run.scores.final, run.result.steps)
