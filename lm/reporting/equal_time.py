"""How far an error in the timing could have moved the score of an arm whose budget was in minutes."""

import math
from itertools import pairwise
from statistics import fmean

from lm.reporting.arms import Arm
from lm.reporting.contrasts import TimedBudget
from lm.reporting.ladders import Ladder

UNRECORDED_ERROR = 0.1  # of a timing that no sweep.json holds
STEEPEST_POWER = 0.25  # with no curve to go by, the score is taken to fall as steps to the minus this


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
