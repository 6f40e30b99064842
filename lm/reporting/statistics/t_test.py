"""The t-test on paired differences, Holm's correction, and the seeds that a verdict would take."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from scipy import special

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 100
ROUNDING = 1e-12  # bits per byte that differ by less are equal
LEAST_P = 1e-30


class Scatter(NamedTuple):
    """A standard deviation, and the degrees of freedom that it was found with."""

    size: float = 0.0
    freedom: float = math.inf

    def reach(self, alpha: float) -> float:
        return self.size and critical_t(self.freedom, alpha) * self.size


NO_SCATTER = Scatter()


@dataclass(frozen=True)
class Estimate:
    """A mean difference. One seed gives no scatter, interval or p-value, and none gives no mean."""

    seeds: int
    difference: float | None = None
    own: Scatter | None = None  # of the seeds' differences
    shared: Scatter | None = None  # the same, with what the sweep's other changes say of it
    # Standard errors that every seed shares, so more seeds do not shrink them.
    timing_error: float = 0.0
    text_error: Scatter = NO_SCATTER
    looks: int = 1  # at the scores, each of which gets an equal share of ALPHA
    questions: float = 1  # that the interval allows for

    @cached_property
    def reach(self) -> float | None:
        """Half the interval. It is never narrower than if this were the only change, however quiet the others are."""
        if not (self.own and self.shared):
            return None
        alpha = ALPHA / self.looks
        return max(self._reach(self.own, alpha), self._reach(self.shared, alpha / self.questions))

    @property
    def low(self) -> float | None:
        return None if self.reach is None or self.difference is None else self.difference - self.reach

    @property
    def high(self) -> float | None:
        return None if self.reach is None or self.difference is None else self.difference + self.reach

    @cached_property
    def p(self) -> float | None:
        """Before the correction for the number of questions."""
        return self.shared and self._p_value(self.shared)

    @property
    def p_alone(self) -> float | None:
        return self.p if self.own == self.shared else self.own and self._p_value(self.own)

    def lasting_reach(self, alpha: float) -> float:
        """What no number of seeds would get below."""
        return math.hypot(Scatter(self.timing_error).reach(alpha), self.text_error.reach(alpha))

    def with_seeds(self, seeds: int) -> "Estimate":
        """If the scatter stayed as it is."""
        assert self.shared
        shared = Scatter(self.shared.size, self.shared.freedom + seeds - self.seeds)
        return replace(self, seeds=seeds, own=Scatter(shared.size, seeds - 1), shared=shared)

    @property
    def resolution(self) -> float:
        """The least true difference that would probably get a verdict."""
        if not self.shared or self.reach is None:
            return math.inf
        return self.reach + self._reach(self.shared, 2 * (1 - POWER))

    def _reach(self, scatter: Scatter, alpha: float) -> float:
        # Banerjee's interval. Welch's would be too narrow whenever three seeds happen to agree.
        return math.hypot(scatter.reach(alpha) / math.sqrt(self.seeds), self.lasting_reach(alpha))

    def _p_value(self, scatter: Scatter) -> float:
        """The level at which the interval just reaches zero."""
        distance = abs(self.difference or 0)
        if distance < ROUNDING:
            return 1.0
        if self.timing_error or self.text_error.size:
            from scipy.optimize import brentq

            def excess(log_level: float) -> float:
                return self._reach(scatter, math.exp(log_level)) - distance

            level = math.exp(brentq(excess, math.log(LEAST_P), 0)) if excess(math.log(LEAST_P)) > 0 else 0
        else:
            error = scatter.size / math.sqrt(self.seeds)
            level = error and float(2 * special.stdtr(scatter.freedom, -distance / error))
        return min(1.0, self.looks * level)


def estimate(
    differences: Sequence[float], timing_error: float = 0.0, looks: int = 1, text_error: Scatter = NO_SCATTER
) -> Estimate:
    """From one paired difference per seed."""
    seeds = len(differences)
    if seeds < 2:
        return Estimate(seeds, differences[0] if seeds else None)
    mean = math.fsum(differences) / seeds
    spread = math.dist(differences, [mean] * seeds) / math.sqrt(seeds - 1)
    scatter = Scatter(spread if spread >= ROUNDING else 0.0, seeds - 1)
    return Estimate(seeds, mean, scatter, scatter, timing_error, text_error, looks)


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted = [1.0] * len(p_values)
    highest = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, p_values[index] * (len(p_values) - rank))
        adjusted[index] = min(1.0, highest)
    return adjusted


def seeds_needed(found: Estimate, difference: float) -> int | None:
    """The seeds that would probably show a true difference of that size; None if that is over MOST_SEEDS."""
    more = range(found.seeds + 1, MOST_SEEDS + 1)
    place = bisect.bisect_left(more, True, key=lambda seeds: found.with_seeds(seeds).resolution <= difference)
    return more[place] if place < len(more) else None


@lru_cache(maxsize=4096)
def critical_t(freedom: float, alpha: float) -> float:
    return -float(special.stdtrit(freedom, alpha / 2) if math.isfinite(freedom) else special.ndtri(alpha / 2))


def critical_z(alpha: float) -> float:
    return critical_t(math.inf, alpha)
