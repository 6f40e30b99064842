"""Two sources of variance: the seeds, which affect a sweep's changes alike, and the sample of validation text."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from lm.reporting.statistics.t_test import NO_ERROR, ROUNDING, Estimate, StandardDeviation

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


def expected_resolution(earlier: Sequence[Estimate], seeds: int, comparisons: int, analyses: int) -> float | None:
    """The minimum detectable effect of a sweep whose variance is the median of these earlier ones."""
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
    """The standard error that the sample of validation text gives the mean difference, on every seed alike.

    It is cluster-robust (CR2), with the blocks of the text as the clusters.
    `differences` has what each block of the text adds to each seed's difference, and `sizes` the blocks' bytes.
    """
    shares = sizes[sizes > 0] / sizes.sum()
    seeds = len(differences)
    if seeds < 2 or len(shares) < 2:
        return NO_ERROR
    residuals = (differences[:, sizes > 0] - differences.sum(1, keepdims=True) * shares) / np.sqrt(1 - shares)
    # Only what two seeds agree on. The rest is in the seed variance already.
    variance = (residuals.sum(0) ** 2 - (residuals**2).sum(0)).sum() / (seeds * (seeds - 1))
    sd = float(np.sqrt(max(0, variance)))
    return StandardDeviation(sd if sd >= ROUNDING else 0.0, max(1.0, float(1 / (shares**2).sum() - 1)))
