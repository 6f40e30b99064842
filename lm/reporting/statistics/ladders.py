"""The baseline at several budgets, and what is read off it: an arm's speed-up, and what an error in a timing costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np

from lm.reporting.collecting.arms import Arm, best, gather_arms, timed_in_turns
from lm.reporting.collecting.selection import Selection
from lm.reporting.statistics.contrasts import UNRECORDED_ERROR, TimedBudget
from lm.reporting.statistics.t_test import ALPHA, critical_t
from lm.storage.records import ArmId
from lm.storage.runs import Curve

STEEPEST_POWER = 0.25  # with no curve to go by, the score is taken to fall as steps to the minus this
POINTS = 1001  # at which the ladder is interpolated


@dataclass(frozen=True, eq=False)
class Ladder:
    """A baseline at several multiples of its budget, which are called rungs: its curve of loss against compute."""

    rungs: dict[float, Arm]  # by the multiple of the baseline's budget, the lowest first

    @property
    def baseline(self) -> Arm:
        return self.rungs[1]


class Ratio(NamedTuple):
    """A ratio with its 95% confidence interval. A value that lies beyond the ladder is None."""

    value: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Speedup:
    """An arm's compute multiplier: the baseline's cost to reach the arm's score, over the arm's own cost."""

    flops: Ratio | None = None
    seconds: Ratio | None = None  # only if the arm and its baseline were timed together
    note: str = ""  # why there is no ratio
    next_multiple: float | None = None  # the budget to add to the ladder, if the arm's score lies beyond it

    @property
    def rank(self) -> float:
        """The key for ranking arms, with the highest first. An arm that is off the ladder counts as its bound."""
        return next(filter(None, self.flops or ()), 0)


def find_ladders(selection: Selection, arms: Mapping[ArmId, Arm], sign: int) -> dict[Arm, Ladder]:
    """Return the ladder of each arm that has one."""
    rungs = {levels: {1.0: arm} for levels, arm in arms.items()}
    for multiple in {rung.multiple for rung in selection.rungs}:
        trials = gather_arms(selection, [rung for rung in selection.rungs if rung.multiple == multiple])
        for levels in trials.keys() & arms.keys():
            # A longer run may want another tuned level, and holding it to the short one's would flatter its rivals.
            rungs[levels][multiple] = best(trials[levels], sign)
    ladders = {levels: Ladder(dict(sorted(found.items()))) for levels, found in rungs.items() if len(found) > 1}

    # Arms share a ladder across the factors on which the ladders agree, but never across `by`.
    names = [factor.name for factor in selection.compared if factor.name != selection.record.question.by]
    across = [name for name in names if len({levels[name] for levels in ladders}) == 1]
    places = {levels: (arm.text, levels.without(*across)) for levels, arm in arms.items()}
    placed = {places[levels]: ladder for levels, ladder in ladders.items()}
    return {arms[levels]: placed[place] for levels, place in places.items() if place in placed}


def speedup(arm: Arm, ladder: Ladder, analyses: int = 1, sign: int = 1) -> Speedup:
    if arm is ladder.baseline:
        return Speedup(Ratio(1, 1, 1), Ratio(1, 1, 1) if arm.timing else None)
    paired = set(arm.scores) & set(ladder.baseline.scores)
    rungs = {multiple: rung for multiple, rung in ladder.rungs.items() if paired & set(rung.scores)}
    rungs = {multiple: rung for multiple, rung in rungs.items() if multiple >= 1 or not rung.lost}
    seeds = sorted(paired.intersection(*(rung.scores for rung in rungs.values())))
    # A short budget can round to the same number of steps as its neighbour's. Then the higher multiple is kept.
    multiple_at = {rung.mean("flops"): multiple for multiple, rung in rungs.items()}
    rungs = {multiple: rungs[multiple] for multiple in multiple_at.values()}
    if arm.lost or ladder.baseline.lost or not seeds or len(rungs) < 2:
        return Speedup(note="there is no speed-up to give, since a run that it needs diverged, crashed or is missing")

    scores = sign * np.array([[rung.scores[seed] for rung in rungs.values()] for seed in seeds])
    own = sign * np.array([arm.scores[seed] for seed in seeds])
    flops = [rung.mean("flops") or 1 for rung in rungs.values()]
    usable = _improving(scores, flops)
    if usable < 2 or (usable < len(rungs) and own.mean() < scores[:, usable - 1].mean()):
        stalled = f"the baseline seems to have stopped improving at {list(rungs)[usable - 1]:g} times its budget"
        return Speedup(note=f"there is no speed-up to give, since {stalled}")

    needed = _cost_to_reach(np.log(flops[:usable]), scores[:, :usable], own, ALPHA / analyses)
    further = 2 * max(ladder.rungs) if own.mean() < scores[:, 0].mean() else min(ladder.rungs) / 2
    seconds = None
    if arm.timing and (timing := ladder.baseline.timing) and timed_in_turns([arm, ladder.baseline]):
        error = 0 if timing.key == arm.timing.key else math.hypot(timing.error, arm.timing.error)
        flops_per_second = (ladder.baseline.mean("flops") or 1) / (ladder.baseline.seconds or 1)
        seconds = _over(needed, flops_per_second * (arm.seconds or 1), critical_t(math.inf, ALPHA / analyses) * error)
    return Speedup(_over(needed, arm.mean("flops") or 1), seconds, next_multiple=None if needed.value else further)


def _improving(scores: np.ndarray, costs: list[float]) -> int:
    """Return how many rungs, from the lowest, it takes to reach the last gain that passes a one-sided paired t-test."""
    seeds = len(scores)
    usable = 1
    for rung in range(1, scores.shape[1]):
        if not np.isfinite(scores[:, : rung + 1]).all() or costs[rung] <= costs[rung - 1]:
            break
        gains = scores[:, rung - 1] - scores[:, rung]
        if gains.mean() <= 0:
            break
        if seeds == 1 or gains.mean() > critical_t(seeds - 1, 2 * ALPHA) * gains.std(ddof=1) / math.sqrt(seeds):
            usable = rung + 1
    return usable


def _cost_to_reach(costs: np.ndarray, scores: np.ndarray, own: np.ndarray, alpha: float) -> Ratio:
    """Find the log cost at which the baseline has the arm's score, by inverting a monotone spline (PCHIP).

    The interval is every cost at which a paired t-test cannot tell the baseline from the arm.
    """
    from scipy.interpolate import PchipInterpolator

    # Straight lines between rungs would lie above a curve that flattens, and overstate every speed-up.
    grid = np.linspace(costs[0], costs[-1], POINTS)
    behind = PchipInterpolator(costs, scores, axis=1)(grid) - own[:, None]
    mean = behind.mean(0)
    value = _crossing(grid, mean) if mean[0] >= 0 >= mean[-1] else None
    if len(own) == 1:
        return Ratio(value, grid[-1] if mean[-1] > 0 else None, grid[0] if mean[0] < 0 else None)
    half_width = critical_t(len(own) - 1, alpha) * behind.std(0, ddof=1) / math.sqrt(len(own))
    low = _crossing(grid, mean - half_width) if mean[0] > half_width[0] else None
    high = _crossing(grid[::-1], -(mean + half_width)[::-1]) if -mean[-1] > half_width[-1] else None
    return Ratio(value, low, high)


def _crossing(grid: np.ndarray, values: np.ndarray) -> float:
    """Return where the values first fall to zero, or else the end of the grid."""
    return float(np.interp(0, -np.minimum.accumulate(values), grid))


def _over(needed: Ratio, own: float, timing_half_width: float = 0.0) -> Ratio:
    """Go from log cost to a ratio, and widen the interval by the timing's own."""

    def ratio(end: float | None, side: int) -> float | None:
        if end is None:
            return None
        centre = needed.value or end
        return math.exp(centre + side * math.hypot(end - centre, timing_half_width)) / own

    return Ratio(*map(ratio, needed, (0, -1, 1)))


def timed_budget(arm: Arm, ladder: Ladder | None) -> TimedBudget | None:
    """The error of an arm's timing and the slope of its score against log steps, if its budget is in minutes."""
    if arm.runs[0].budget[0] != "train.minutes" or arm.score is None:
        return None
    slopes = [slope for run in arm.runs if run.result and (slope := _curve_slope(run.curve)) is not None]
    slope = _ladder_slope(ladder) if ladder and arm.runs[0].budget == ladder.baseline.runs[0].budget else None
    if slope is None:
        slope = fmean(slopes) if slopes else STEEPEST_POWER * abs(arm.score)
    if timing := arm.timing:
        return TimedBudget(timing.key, timing.error, slope, timing.scale)
    return TimedBudget(arm.levels, UNRECORDED_ERROR, slope)


def _ladder_slope(ladder: Ladder) -> float | None:
    """Return the steeper of the slopes on the two sides of the baseline."""
    slopes = []
    for lower, upper in (step for step in pairwise(ladder.rungs.values()) if ladder.baseline in step):
        gains = [lower.scores[seed] - upper.scores[seed] for seed in lower.scores.keys() & upper.scores.keys()]
        gains = list(filter(math.isfinite, gains))
        if gains and (span := math.log((upper.mean("steps") or 1) / (lower.mean("steps") or 1))):
            slopes.append(abs(fmean(gains) / span))
    return max(slopes, default=None)


def _curve_slope(curve: Curve) -> float | None:
    """Return the slope of the steepest line to the end from a quarter, a half or three quarters of the way.

    The learning rate is still high at those points, which makes a run's own curve steeper than a ladder's.
    """
    *earlier, (tokens, score) = curve or [(0, 0)]
    earlier = [point for point in earlier if 0 < point[0] < tokens]
    if not earlier:
        return None
    starts = [min(earlier, key=lambda point: abs(point[0] - share * tokens)) for share in (0.25, 0.5, 0.75)]
    return max(abs(start[1] - score) / math.log(tokens / start[0]) for start in starts)
