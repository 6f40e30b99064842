"""The t-test on paired differences, Holm's correction, and the seeds that a verdict would take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import stats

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


def estimate(differences: Sequence[float]) -> Estimate:
    """From one paired difference per seed."""
    seeds = len(differences)
    if seeds < 2:
        return Estimate(seeds, differences[0] if seeds else None)
    mean, spread = float(np.mean(differences)), float(np.std(differences, ddof=1))
    if spread < ROUNDING:
        return Estimate(seeds, mean, 0.0, mean, mean, p=float(abs(mean) < ROUNDING))
    error = spread / math.sqrt(seeds)
    margin = _critical_t(seeds) * error
    p = float(2 * stats.t.sf(abs(mean) / error, seeds - 1))
    return Estimate(seeds, mean, spread, mean - margin, mean + margin, p)


def holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def seeds_needed(found: Estimate, tests: int) -> int | None:
    """The seeds that would probably show a true effect of the size found; None if that is over MOST_SEEDS."""
    if not found.difference or not found.spread:
        return None
    size = abs(found.difference) / found.spread
    return next((seeds for seeds, least in _detectable(tests) if seeds > found.seeds and size >= least), None)


@cache
def _critical_t(seeds: int) -> float:
    return float(stats.t.ppf(1 - ALPHA / 2, seeds - 1))


@cache
def _detectable(tests: int) -> list[tuple[int, float]]:
    """For each number of seeds, the least effect (in standard deviations) that passes Holm's strictest step."""
    seeds = np.arange(2, MOST_SEEDS + 1)
    least = (stats.t.ppf(1 - ALPHA / tests / 2, seeds - 1) + stats.t.ppf(POWER, seeds - 1)) / np.sqrt(seeds)
    return list(zip(seeds.tolist(), least.tolist(), strict=True))
