"""The baseline at several budgets, which of these ladders an arm is measured against, and a timing's error."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

from lm.reporting.collecting.arms import Arm, best
from lm.reporting.collecting.factors import Cell
from lm.reporting.collecting.selection import Selection
from lm.reporting.collecting.stored_runs import StoredRun
from lm.reporting.statistics.contrasts import TimedBudget

UNRECORDED_ERROR = 0.1  # of a timing that no sweep.json holds
STEEPEST_POWER = 0.25  # with no curve to go by, the score is taken to fall as steps to the minus this


@dataclass(frozen=True, eq=False)
class Ladder:
    rungs: dict[float, Arm]  # by the multiple of the baseline's budget, the lowest first

    @property
    def baseline(self) -> Arm:
        return self.rungs[1]


def find_ladders(selection: Selection, arms: Mapping[Cell, Arm]) -> dict[Cell, Ladder]:
    """The ladder of each arm that has one."""
    ladders = _gather(selection, arms)
    if not ladders:
        return {}
    names = list(ladders[0].baseline.levels)
    splitting = [
        name
        for name in names
        if name == selection.record.question.by or len({ladder.baseline.levels[name] for ladder in ladders}) > 1
    ]

    def place(arm: Arm) -> tuple[object, ...]:
        return arm.text, *(arm.levels[name] for name in splitting)

    placed = {place(ladder.baseline): ladder for ladder in ladders}
    return {cell: placed[place(arm)] for cell, arm in arms.items() if place(arm) in placed}


def _gather(selection: Selection, arms: Mapping[Cell, Arm]) -> list[Ladder]:
    runs: dict[Cell, dict[float, dict[Cell, list[StoredRun]]]] = defaultdict(
        lambda: defaultdict(lambda: defaultdict(list))
    )
    for rung in selection.rungs:
        cell = tuple(level for name, level in rung.levels.items() if name not in selection.tuned)
        runs[cell][rung.multiple][tuple(rung.levels[name] for name in selection.tuned)].append(rung.run)
    ladders = []
    for cell, baseline in arms.items():
        rungs = {1.0: baseline}
        for multiple, tried in runs.get(cell, {}).items():
            # A longer run may want another tuned level, and holding it to the short one's would flatter its rivals.
            rungs[multiple] = best(
                [
                    replace(baseline, tuned=dict(zip(selection.tuned, levels, strict=True)), runs=found)
                    for levels, found in tried.items()
                ]
            )
        if len(rungs) > 1:
            ladders.append(Ladder(dict(sorted(rungs.items()))))
    return ladders


def timed_budget(arm: Arm, ladder: Ladder | None) -> TimedBudget | None:
    if arm.runs[0].budget[0] != "train.minutes" or arm.score is None:
        return None
    slopes = [slope for run in arm.runs if run.result and (slope := _curve_slope(arm.curve(run))) is not None]
    slope = _ladder_slope(ladder) if ladder and arm.runs[0].budget == ladder.baseline.runs[0].budget else None
    if slope is None:
        slope = fmean(slopes) if slopes else STEEPEST_POWER * arm.score
    if timing := arm.timing:
        return TimedBudget(timing.key, timing.error, slope)
    return TimedBudget(arm.label, UNRECORDED_ERROR, slope)


def _ladder_slope(ladder: Ladder) -> float | None:
    """The steeper of the two sides of the baseline."""
    slopes = []
    for (_, lower), (_, upper) in (step for step in pairwise(ladder.rungs.items()) if 1 in (step[0][0], step[1][0])):
        gains = [lower.scores[seed] - upper.scores[seed] for seed in lower.scores.keys() & upper.scores.keys()]
        gains = list(filter(math.isfinite, gains))
        if gains and (span := math.log((upper.mean("steps") or 1) / (lower.mean("steps") or 1))):
            slopes.append(abs(fmean(gains) / span))
    return max(slopes, default=None)


def _curve_slope(curve: list[tuple[float, ...]]) -> float | None:
    """The steepest line to the end from a quarter, a half or three quarters of the way.

    The rate is still high at those points, which makes a run's own curve steeper than a ladder's.
    """
    *earlier, (tokens, _, score) = curve or [(0, 0, 0)]
    earlier = [point for point in earlier if 0 < point[0] < tokens]
    if not earlier:
        return None
    starts = [min(earlier, key=lambda point: abs(point[0] - share * tokens)) for share in (0.25, 0.5, 0.75)]
    return max(abs(start[2] - score) / math.log(tokens / start[0]) for start in starts)
