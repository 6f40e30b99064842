"""The moderated paired t-test, with the errors of the timing and the text, Holm's correction, and power analysis."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 100
ROUNDING = 1e-12  # scores that differ by less are equal
LEAST_P = 1e-30


class StandardDeviation(NamedTuple):
    """An estimated standard deviation, with its degrees of freedom."""

    sd: float = 0.0
    df: float = math.inf

    def half_width(self, alpha: float) -> float:
        """Half the two-sided t interval at that significance level."""
        return critical_t(self.df, alpha) * self.sd if self.sd else 0.0


NO_ERROR = StandardDeviation()


@dataclass(frozen=True)
class Estimate:
    """A mean paired difference. One seed gives no interval or p-value, and no seed gives no mean."""

    seeds: int
    difference: float | None = None
    sample: StandardDeviation | None = None  # of the seeds' differences
    moderated: StandardDeviation | None = None  # the same, drawn towards those of the sweep's other changes
    # These standard errors are systematic: every seed shares them, so more seeds do not shrink them.
    timing_error: float = 0.0  # with that of any search
    text_error: StandardDeviation = NO_ERROR
    analyses: int = 1  # the interim analyses, which share ALPHA equally, as in Bonferroni's correction
    comparisons: float = 1  # that the interval allows for, in the same way

    @cached_property
    def half_width(self) -> float | None:
        """Half the interval. It is never narrower than if this were the only change, however quiet the others are."""
        if not (self.sample and self.moderated):
            return None
        alpha = ALPHA / self.analyses
        return max(self._half_width(self.sample, alpha), self._half_width(self.moderated, alpha / self.comparisons))

    @property
    def low(self) -> float | None:
        return None if self.half_width is None or self.difference is None else self.difference - self.half_width

    @property
    def high(self) -> float | None:
        return None if self.half_width is None or self.difference is None else self.difference + self.half_width

    @cached_property
    def p(self) -> float | None:
        """The p-value of the moderated t-test, before the correction for multiple comparisons."""
        return self._p_value(self.moderated) if self.moderated else None

    @property
    def p_alone(self) -> float | None:
        """The p-value of the ordinary t-test."""
        return self._p_value(self.sample) if self.sample and self.sample != self.moderated else self.p

    def systematic_half_width(self, alpha: float) -> float:
        """Return the half-width that no number of seeds would get below."""
        return math.hypot(StandardDeviation(self.timing_error).half_width(alpha), self.text_error.half_width(alpha))

    def with_seeds(self, seeds: int) -> "Estimate":
        """Return what that many seeds would give, if the standard deviation stayed as it is."""
        assert self.moderated
        sd, df = self.moderated
        moderated = StandardDeviation(sd, df + seeds - self.seeds)
        return replace(self, seeds=seeds, sample=StandardDeviation(sd, seeds - 1), moderated=moderated)

    @property
    def detectable_effect(self) -> float:
        """The minimum detectable effect: the least true difference that gets a verdict with probability POWER."""
        if not self.moderated or self.half_width is None:
            return math.inf
        return self.half_width + self._half_width(self.moderated, 2 * (1 - POWER))

    def _half_width(self, of_seeds: StandardDeviation, alpha: float) -> float:
        """Banerjee's interval. Welch's would be too narrow whenever three seeds happen to agree."""
        return math.hypot(of_seeds.half_width(alpha) / math.sqrt(self.seeds), self.systematic_half_width(alpha))

    def _p_value(self, of_seeds: StandardDeviation) -> float:
        """The significance level at which the interval just touches zero."""
        distance = abs(self.difference or 0)
        if distance < ROUNDING:
            return 1.0
        if self.timing_error or self.text_error.sd:
            from scipy.optimize import brentq

            def excess(log_level: float) -> float:
                return self._half_width(of_seeds, math.exp(log_level)) - distance

            level = math.exp(brentq(excess, math.log(LEAST_P), 0)) if excess(math.log(LEAST_P)) > 0 else 0
        else:
            error = of_seeds.sd / math.sqrt(self.seeds)
            level = float(2 * special.stdtr(of_seeds.df, -distance / error)) if error else 0.0
        return min(1.0, self.analyses * level)


def estimate(
    differences: Sequence[float], timing_error: float = 0.0, analyses: int = 1, text_error: StandardDeviation = NO_ERROR
) -> Estimate:
    """Make an estimate from one paired difference per seed."""
    seeds = len(differences)
    if seeds < 2:
        return Estimate(seeds, differences[0] if seeds else None)
    mean = math.fsum(differences) / seeds
    sd = math.dist(differences, [mean] * seeds) / math.sqrt(seeds - 1)
    sample = StandardDeviation(sd if sd >= ROUNDING else 0.0, seeds - 1)
    return Estimate(seeds, mean, sample, sample, timing_error, text_error, analyses)


def holm(p_values: Sequence[float]) -> list[float]:
    """Return the p-values after Holm's step-down correction, which bounds the family-wise error rate."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)].tolist()


def seeds_needed(found: Estimate, difference: float) -> int | None:
    """A power analysis: the seeds that would probably show that true difference, or None if over MOST_SEEDS."""

    def is_enough(seeds: int) -> bool:
        return found.with_seeds(seeds).detectable_effect <= difference

    if found.seeds >= MOST_SEEDS or not is_enough(MOST_SEEDS):
        return None
    return bisect.bisect_left(range(MOST_SEEDS), True, lo=found.seeds + 1, key=is_enough)


@lru_cache(maxsize=4096)
def critical_t(df: float, alpha: float) -> float:
    return -float(special.stdtrit(df, alpha / 2) if math.isfinite(df) else special.ndtri(alpha / 2))


MOST_BORROWED = 4  # degrees of freedom. With more, one noisy arm among quiet ones gets false verdicts.
BORROWED_SHARE = 1 / 3  # of the others' degrees of freedom, since they all have the baseline's runs in common


def moderate(estimates: Sequence[Estimate]) -> list[Estimate]:
    """Empirical Bayes moderation (Smyth 2004): each variance is drawn towards the typical one, if they look alike."""
    samples = {index: found.sample for index, found in enumerate(estimates) if found.sample and found.sample.sd}
    moderated = list(estimates)
    if len(samples) < 2:
        return moderated
    sds, dfs = np.array(list(samples.values())).T
    logs = 2 * np.log(sds) - special.digamma(dfs / 2) + np.log(dfs / 2)  # these are unbiased for the log variance
    prior_variance = float(np.exp(logs.mean()))
    # The log of a variance with df degrees of freedom has the variance trigamma(df / 2). This inverts that function.
    grid = np.linspace(MOST_BORROWED, 0.01, 100)
    prior_df = float(np.interp(logs.var(ddof=1) - special.zeta(2, dfs / 2).mean(), special.zeta(2, grid / 2), grid))
    for index, (sd, df) in samples.items():
        borrowed = min(prior_df, BORROWED_SHARE * float(dfs.sum() - df))
        variance = (df * sd**2 + borrowed * prior_variance) / (df + borrowed)
        moderated[index] = replace(estimates[index], moderated=StandardDeviation(variance**0.5, df + borrowed))
    return moderated


def expected_detectable_effect(
    earlier: Sequence[Estimate], seeds: int, comparisons: int, analyses: int
) -> float | None:
    """Return the minimum detectable effect of a sweep whose variance is the median of these earlier ones."""
    errors = sorted(
        (found.moderated.sd, found.text_error) for found in earlier if found.moderated and found.moderated.sd
    )
    if not errors:
        return None
    sd, of_text = errors[len(errors) // 2]
    df = seeds - 1
    borrowed = min(MOST_BORROWED, BORROWED_SHARE * (comparisons - 1) * df)
    sample = StandardDeviation(sd, df)
    moderated = StandardDeviation(sd, df + borrowed)
    return Estimate(seeds, 0, sample, moderated, 0, of_text, analyses, comparisons).detectable_effect


def text_error(differences: np.ndarray, sizes: np.ndarray) -> StandardDeviation:
    """Return the standard error that the sample of validation text gives the mean difference, on every seed alike.

    It is cluster-robust (CR2), with the blocks of the text as the clusters.
    `differences` has what each block of the text adds to each seed's difference, and `sizes` the blocks' bytes.
    """
    shares = sizes[sizes > 0] / sizes.sum()
    seeds = len(differences)
    if seeds < 2 or len(shares) < 2:
        return NO_ERROR
    residuals = (differences[:, sizes > 0] - differences.sum(1, keepdims=True) * shares) / np.sqrt(1 - shares)
    # This counts only what pairs of seeds agree on, since the rest is already in the seed variance.
    variance = (residuals.sum(0) ** 2 - (residuals**2).sum(0)).sum() / (seeds * (seeds - 1))
    sd = float(np.sqrt(max(0, variance)))
    return StandardDeviation(sd if sd >= ROUNDING else 0.0, max(1.0, float(1 / (shares**2).sum() - 1)))
