"""The runs of each arm, and an arm's best level of the tuned factors."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from lm.reporting.factors import Cell, label
from lm.reporting.runs import Run
from lm.reporting.selection import Selection

# The fields of a run's result that an arm averages, beside its final score.
MEASURES = (
    "best_val_bpb",
    "parameters",
    "flops_per_token",
    "tokens_per_second",
    "decode_tokens_per_second",
    "peak_memory_bytes",
)


@dataclass(frozen=True, eq=False)
class Arm:
    levels: dict[str, Any]  # of the factors that are compared
    tuned: dict[str, Any]  # of those that are tuned
    runs: list[Run]  # one per seed, all scored on the same text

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
    def score(self) -> float | None:
        return self.mean("val_bpb")

    @property
    def spread(self) -> float | None:
        scores = [run.score for run in self.runs if run.result]
        return stdev(scores) if len(scores) > 1 else None

    def mean(self, measure: str) -> float | None:
        """Over the runs that finished."""
        values = [getattr(run.result, measure) for run in self.runs if run.result]
        finite = list(filter(math.isfinite, values))
        return fmean(finite) if finite else None


def gather_trials(selection: Selection) -> dict[Cell, list[Arm]]:
    """Each arm at every tuned level that it was tried at, in the order of the levels."""
    factors = sorted(selection.factors, key=lambda factor: factor.name in selection.tuned)
    runs = defaultdict(list)
    for entry in selection.entries:
        if entry.run and entry.counts:
            runs[tuple(factor.levels.index(entry.levels[factor.name]) for factor in factors)].append(entry.run)
    trials: dict[Cell, list[Arm]] = {}
    for indices in sorted(runs):
        levels = {factor.name: factor.levels[index] for factor, index in zip(factors, indices, strict=True)}
        tuned = {name: levels.pop(name) for name in selection.tuned}
        arm = Arm(levels, tuned, sorted(runs[indices], key=lambda run: run.seed))
        trials.setdefault(arm.cell, []).append(arm)
    return trials


def best(arms: Sequence[Arm]) -> Arm:
    """The lowest mean among those that diverged least often."""
    least = min(arm.diverged / len(arm.runs) for arm in arms)
    return min((arm for arm in arms if arm.diverged / len(arm.runs) == least), key=lambda arm: arm.score or 0)
