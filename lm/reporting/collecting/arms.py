"""The runs of each arm, and which arm and weights are best."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from lm.reporting.collecting.factors import Cell, label
from lm.reporting.collecting.selection import Selection
from lm.reporting.collecting.stored_runs import StoredRun
from lm.runs.folder import RunFolder
from lm.runs.sweep_record import Timing

METRICS = "final", "best"
# The fields of a run's result that an arm averages, beside its final score.
MEASURES = (
    "best_val_bpb",
    "parameters",
    "flops_per_token",
    "tokens_per_second",
    "decode_tokens_per_second",
    "peak_memory_bytes",
)


@dataclass(frozen=True)
class Winner:
    run: StoredRun
    weights: Path  # relative to the run's folder; "." where they are those in its model/
    score: float
    step: int | None  # None where an earlier lm did not record it

    @property
    def path(self) -> Path:
        """What `lm.load` and `lm generate` take."""
        return self.run.path / self.weights


def best_weights(runs: Sequence[StoredRun]) -> Winner | None:
    return min(filter(None, map(_kept_by, runs)), key=lambda winner: winner.score, default=None)


def _kept_by(run: StoredRun) -> Winner | None:
    if not (run.result and run.scores):
        return None
    if run.result.best_step is not None:
        return Winner(run, Path(), run.scores.best, run.result.best_step)
    # An earlier lm kept the last weights in model/.
    checkpoint = RunFolder(run.path).checkpoint("best")
    if run.scores.best < run.scores.final and checkpoint.is_file():
        return Winner(run, checkpoint.relative_to(run.path), run.scores.best, None)
    return Winner(run, Path(), run.scores.final, run.result.steps)


@dataclass(frozen=True, eq=False)
class Arm:
    levels: dict[str, Any]  # of the factors that are compared
    tuned: dict[str, Any]  # of those that are tuned
    runs: list[StoredRun]  # one per seed, all scored on the same text
    metric: str = "final"

    @property
    def cell(self) -> Cell:
        return tuple(self.levels.values())

    @property
    def label(self) -> str:
        return label(self.levels | self.tuned) or "all runs"

    @property
    def text(self) -> str:
        return self.runs[0].text

    @property
    def diverged(self) -> int:
        return sum(run.diverged for run in self.runs)

    @property
    def crashed(self) -> int:
        return sum(run.crashed for run in self.runs)

    @property
    def lost(self) -> int:
        return sum(run.lost for run in self.runs)

    @property
    def unscored(self) -> int:
        """The runs that finished, but have no score on the tokens that all arms train on."""
        return len(self.runs) - len(self.scores)

    @property
    def stopped_early(self) -> int:
        return sum(run.result.stopped_early for run in self.runs if run.result)

    @cached_property
    def scores(self) -> dict[int, float]:
        """Bits per byte by seed. A divergence or a crash is infinitely bad."""
        scored = (run for run in self.runs if run.scores or run.lost)
        return {run.seed: getattr(run.scores, self.metric) if run.scores else math.inf for run in scored}

    def curve(self, run: StoredRun) -> list[tuple[float, ...]]:
        """Tokens, seconds and score. Empty if the run logged its scores on other tokens than it is compared on."""
        if run.masks_less or not (run.scores or run.lost):
            return []
        return run.curves.validation_trained or run.curves.validation

    @property
    def finished(self) -> list[float]:
        return list(filter(math.isfinite, self.scores.values()))

    @property
    def score(self) -> float | None:
        return fmean(self.finished) if self.finished else None

    @property
    def spread(self) -> float | None:
        return stdev(self.finished) if len(self.finished) > 1 else None

    @property
    def timing(self) -> Timing | None:
        return next((run.timing for run in self.runs if run.timing), None)

    @property
    def seconds(self) -> float | None:
        """From steps timed in turns with the other arms where there are some, and otherwise by the clock."""
        steps = self.mean("steps")
        return steps * self.timing.seconds if self.timing and steps else self.mean("train_seconds")

    def mean(self, measure: str) -> float | None:
        """Over the runs that finished."""
        values = [getattr(run.result, measure) for run in self.runs if run.result]
        finite = [value for value in values if value is not None and math.isfinite(value)]
        return fmean(finite) if finite else None

    def on(self, seeds: Collection[int]) -> "Arm":
        return replace(self, runs=[run for run in self.runs if run.seed in seeds])


def gather_trials(selection: Selection, metric: str) -> dict[Cell, list[Arm]]:
    """Each arm at every tuned level that it was tried at, in the order of the levels."""
    factors = sorted(selection.factors, key=lambda factor: factor.name in selection.tuned)
    places = [{level: place for place, level in enumerate(factor.levels)} for factor in factors]
    runs = defaultdict(list)
    for entry in selection.entries:
        if entry.run and entry.counts:
            indices = tuple(place[entry.levels[f.name]] for f, place in zip(factors, places, strict=True))
            runs[indices].append(entry.run)
    trials: dict[Cell, list[Arm]] = {}
    for indices in sorted(runs):
        levels = {factor.name: factor.levels[index] for factor, index in zip(factors, indices, strict=True)}
        tuned = {name: levels.pop(name) for name in selection.tuned}
        arm = Arm(levels, tuned, sorted(runs[indices], key=lambda run: run.seed), metric)
        trials.setdefault(arm.cell, []).append(arm)
    return trials


def best(arms: Sequence[Arm]) -> Arm:
    """The lowest score, seed for seed, among those that diverged or crashed least often."""
    if not (scored := [arm for arm in arms if arm.scores]):
        return arms[0]
    least = min(arm.lost / len(arm.scores) for arm in scored)
    rivals = [arm for arm in scored if arm.lost / len(arm.scores) == least]
    return rivals[0] if len(rivals) == 1 or least == 1 else rivals[int(np.argmin(means_without_luck(rivals)))]


def means_without_luck(arms: Sequence[Arm]) -> np.ndarray:
    """A least-squares fit of score = arm + seed, so that no arm gains by having run only on lucky seeds.

    With the same seeds everywhere these are the plain means, and two arms differ by their paired difference.
    """
    seeds = sorted({seed for arm in arms for seed in arm.scores})
    scores = np.array([[arm.scores.get(seed, math.inf) for seed in seeds] for arm in arms])
    ran = np.isfinite(scores)
    scores, shares = np.where(ran, scores, 0), ran / ran.sum(1, keepdims=True)
    means = (shares * scores).sum(1)
    if ran.all():
        return means
    residuals = (scores - ran * means[:, None]).sum(0)
    luck = np.linalg.lstsq(np.diag(ran.sum(0)) - ran.T @ shares, residuals, rcond=1e-9)[0]
    return means - shares @ luck
