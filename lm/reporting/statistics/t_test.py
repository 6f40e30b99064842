"""The t-test on paired differences, Holm's correction, and the seeds that a verdict would take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 100
ROUNDING = 1e-12  # bits per byte that differ by less are equal


@dataclass(frozen=True)
class Estimate:
    """A mean difference. One seed gives no spread, interval or p-value, and none gives no mean."""

    seeds: int
    difference: float | None = None
    spread: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    timing_error: float = 0.0  # a standard error that every seed shares, so more seeds do not shrink it


def estimate(differences: Sequence[float], timing_error: float = 0.0, looks: int = 1) -> Estimate:
    """From one paired difference per seed. Each of the `looks` that may be taken gets an equal share of ALPHA."""
    seeds = len(differences)
    if seeds < 2:
        return Estimate(seeds, differences[0] if seeds else None)
    mean = math.fsum(differences) / seeds
    spread = math.dist(differences, [mean] * seeds) / math.sqrt(seeds - 1)
    spread = spread if spread >= ROUNDING else 0.0
    error = spread / math.sqrt(seeds)
    # Banerjee's interval. Welch's would be too narrow whenever three seeds happen to agree.
    reach = math.hypot(critical_t(seeds, ALPHA / looks) * error, critical_z(ALPHA / looks) * timing_error)
    p = min(1.0, looks * _p_value(abs(mean), error, seeds, timing_error))
    return Estimate(seeds, mean, spread, mean - reach, mean + reach, p, timing_error)


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted = [1.0] * len(p_values)
    highest = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, p_values[index] * (len(p_values) - rank))
        adjusted[index] = min(1.0, highest)
    return adjusted


def seeds_needed(found: Estimate, tests: int) -> int | None:
    """The seeds that would probably show a true effect of the size found; None if that is over MOST_SEEDS."""
    if not found.difference or not found.spread:
        return None
    beyond_timing = found.difference**2 - (critical_z(ALPHA / tests) * found.timing_error) ** 2
    size = math.sqrt(max(0.0, beyond_timing)) / found.spread
    return next((seeds for seeds, least in _detectable(tests) if seeds > found.seeds and size >= least), None)


@cache
def critical_t(seeds: int, alpha: float) -> float:
    return float(special.stdtrit(seeds - 1, 1 - alpha / 2))


@cache
def critical_z(alpha: float) -> float:
    return float(special.ndtri(1 - alpha / 2))


def _p_value(distance: float, error: float, seeds: int, timing_error: float) -> float:
    """The level at which the interval just reaches zero."""
    if not timing_error:
        return float(2 * special.stdtr(seeds - 1, -distance / error)) if error else float(distance < ROUNDING)
    if not error:
        return float(2 * special.ndtr(-distance / timing_error))
    inside, outside = 0.0, distance / error  # bounds on the critical t
    for _ in range(40):
        t = (inside + outside) / 2
        z = special.ndtri(special.stdtr(seeds - 1, -t))
        inside, outside = (t, outside) if math.hypot(t * error, z * timing_error) < distance else (inside, t)
    return float(2 * special.stdtr(seeds - 1, -inside))


@cache
def _detectable(tests: int) -> list[tuple[int, float]]:
    """For each number of seeds, the least effect (in standard deviations) that passes Holm's strictest step."""
    seeds = np.arange(2, MOST_SEEDS + 1)
    least = (special.stdtrit(seeds - 1, 1 - ALPHA / tests / 2) + special.stdtrit(seeds - 1, POWER)) / np.sqrt(seeds)
    return list(zip(seeds.tolist(), least.tolist(), strict=True))
