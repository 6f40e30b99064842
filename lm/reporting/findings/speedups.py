"""What an arm is worth: the baseline's cost to reach the arm's score, over the arm's own cost."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lm.reporting.collecting.arms import Arm
from lm.reporting.findings.ladders import Ladder
from lm.reporting.statistics.t_test import ALPHA, critical_t, critical_z

POINTS = 1001  # at which the ladder is interpolated

Place = Literal["baseline", "within", "above", "below", "stalled", "unknown"]


@dataclass(frozen=True)
class Ratio:
    """With its 95% interval. What lies beyond the ladder is None."""

    value: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Speedup:
    place: Place  # of the arm's score on the ladder; "stalled" is beyond where the baseline stopped improving
    flops: Ratio | None = None
    seconds: Ratio | None = None  # only from steps that were timed in turns
    seeds: int = 0
    last_rung: float | None = None  # the highest multiple up to which the baseline improves

    @property
    def rank(self) -> float:
        """Higher comes first. Off the ladder, an arm counts as its bound."""
        if self.place == "baseline":
            return math.inf
        return (self.flops.value or self.flops.low or self.flops.high or 0) if self.flops else 0


def speedup(arm: Arm, ladder: Ladder, looks: int = 1) -> Speedup:
    if arm is ladder.baseline:
        return Speedup("baseline", Ratio(1, 1, 1), Ratio(1, 1, 1) if arm.timing else None, len(arm.runs))
    paired = set(arm.scores) & set(ladder.baseline.scores)
    rungs = {multiple: rung for multiple, rung in ladder.rungs.items() if paired & set(rung.scores)}
    rungs = {multiple: rung for multiple, rung in rungs.items() if multiple >= 1 or not rung.lost}
    seeds = sorted(paired.intersection(*(rung.scores for rung in rungs.values())))
    # A short budget can round to the same number of steps as its neighbour's.
    rungs = dict({rung.mean("flops"): (multiple, rung) for multiple, rung in rungs.items()}.values())
    if arm.lost or ladder.baseline.lost or not seeds or len(rungs) < 2:
        return Speedup("unknown")

    scores = np.array([[rung.scores[seed] for rung in rungs.values()] for seed in seeds])
    own = np.array([arm.scores[seed] for seed in seeds])
    usable = _improving(scores, [rung.mean("flops") or 0 for rung in rungs.values()])
    climbed, last_rung = list(rungs.values())[:usable], list(rungs)[usable - 1]
    if usable < 2 or (usable < len(rungs) and own.mean() < scores[:, usable - 1].mean()):
        return Speedup("stalled", seeds=len(seeds), last_rung=last_rung)

    flops = np.log([rung.mean("flops") or 1 for rung in climbed])
    needed = _cost_to_reach(flops, scores[:, :usable], own, ALPHA / looks)
    place: Place = "within" if needed.value is not None else "above" if own.mean() < scores[:, 0].mean() else "below"
    seconds = None
    if arm.timing and (timing := ladder.baseline.timing):
        error = 0 if timing.key == arm.timing.key else math.hypot(timing.error, arm.timing.error)
        flops_per_second = (ladder.baseline.mean("flops") or 1) / (ladder.baseline.seconds or 1)
        seconds = _over(needed, flops_per_second * (arm.seconds or 1), critical_z(ALPHA / looks) * error)
    return Speedup(place, _over(needed, arm.mean("flops") or 1), seconds, len(seeds), last_rung)


def _improving(scores: np.ndarray, costs: list[float]) -> int:
    """How many rungs, from the lowest, it takes to reach the last gain that stands out from the seeds' noise."""
    seeds, usable = len(scores), 1
    for rung in range(1, scores.shape[1]):
        if not np.isfinite(scores[:, : rung + 1]).all() or costs[rung] <= costs[rung - 1]:
            break
        gains = scores[:, rung - 1] - scores[:, rung]
        if gains.mean() <= 0:
            break
        if seeds == 1 or gains.mean() > critical_t(seeds, 2 * ALPHA) * gains.std(ddof=1) / math.sqrt(seeds):
            usable = rung + 1
    return usable


def _cost_to_reach(costs: np.ndarray, scores: np.ndarray, own: np.ndarray, alpha: float) -> Ratio:
    """In log cost. The interval is every cost at which a paired t-test cannot tell the baseline from the arm."""
    from scipy.interpolate import PchipInterpolator

    # Straight lines between rungs would lie above a curve that flattens, and overstate every speed-up.
    grid = np.linspace(costs[0], costs[-1], POINTS)
    behind = PchipInterpolator(costs, scores, axis=1)(grid) - own[:, None]
    mean = behind.mean(0)
    value = _crossing(grid, mean) if mean[0] >= 0 >= mean[-1] else None
    if len(own) == 1:
        return Ratio(value, grid[-1] if mean[-1] > 0 else None, grid[0] if mean[0] < 0 else None)
    reach = critical_t(len(own), alpha) * behind.std(0, ddof=1) / math.sqrt(len(own))
    low = _crossing(grid, mean - reach) if mean[0] > reach[0] else None
    high = _crossing(grid[::-1], -(mean + reach)[::-1]) if -mean[-1] > reach[-1] else None
    return Ratio(value, low, high)


def _crossing(grid: np.ndarray, values: np.ndarray) -> float:
    """Where the values first fall to zero, or else the end of the grid."""
    if not (values <= 0).any():
        return float(grid[-1])
    after = int(np.argmax(values <= 0))
    if after == 0:
        return float(grid[0])
    return float(np.interp(0, [values[after], values[after - 1]], [grid[after], grid[after - 1]]))


def _over(needed: Ratio, own: float, blur: float = 0.0) -> Ratio:
    """From log cost to a ratio, with the interval widened by the timing's own."""

    def ratio(end: float | None, side: int) -> float | None:
        if end is None:
            return None
        centre = end if needed.value is None else needed.value
        return math.exp(centre + side * math.hypot(end - centre, blur)) / own

    return Ratio(ratio(needed.value, 0), ratio(needed.low, -1), ratio(needed.high, 1))
