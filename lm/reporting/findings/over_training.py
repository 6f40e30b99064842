"""An effect at each validation of its runs, paired and averaged as its last score is."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lm.reporting.collecting.arms import Arm
from lm.reporting.findings.effects import Effect
from lm.reporting.statistics.t_test import Estimate, estimate
from lm.storage.arm_id import ArmId


@dataclass(frozen=True)
class DifferenceCurve:
    """The paired difference at each validation, with pointwise t intervals."""

    effect: Effect
    shares: list[float]  # of each run's own tokens
    estimates: list[Estimate]
    tokens: float | None  # of a whole run; None where the runs differ in that


def difference_curve(effect: Effect, arms: Mapping[ArmId, Arm], analyses: int) -> DifferenceCurve | None:
    """None unless every pair that counts has a curve on both sides."""
    by_seed = defaultdict(list)
    for pair in effect.pairs:
        base, changed = (_curves(arms[levels]) for levels in pair)
        for seed in base.keys() & changed.keys():
            by_seed[seed].append((base[seed], changed[seed]))
    seeds = sorted(by_seed)[: effect.estimate.seeds]  # seed=auto may have settled this question on its first seeds
    curves = [curve for seed in seeds for pair in by_seed[seed] for curve in pair]
    if not curves or min(map(len, curves)) < 2:
        return None

    # At the validations of the run that has fewest, since a line between those would lie far from its true curve.
    shares = _shares(min(curves, key=len))
    shares = shares[shares >= max(_shares(curve)[0] for curve in curves)]
    differences = [
        np.mean([_at(shares, changed) - _at(shares, base) for base, changed in by_seed[seed]], axis=0) for seed in seeds
    ]
    estimates = [
        estimate(point, effect.estimate.timing_error, analyses) for point in np.transpose(differences).tolist()
    ]
    lengths = {curve[-1, 0] for curve in curves}
    return DifferenceCurve(effect, shares.tolist(), estimates, lengths.pop() if len(lengths) == 1 else None)


def _curves(arm: Arm) -> dict[int, np.ndarray]:
    """By seed, of the runs that have a score. One that lacks its end is empty."""
    return {run.seed: np.array([] if run.curves.damaged else arm.curve(run)) for run in arm.runs if run.scores}


def _shares(curve: np.ndarray) -> np.ndarray:
    return curve[:, 0] / curve[-1, 0]


def _at(shares: np.ndarray, curve: np.ndarray) -> np.ndarray:
    return np.interp(shares, _shares(curve), curve[:, 2])
