"""Two kinds of luck: the seeds', which a sweep's changes have much in common, and the validation text's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from lm.reporting.statistics.t_test import NO_SCATTER, ROUNDING, Estimate, Scatter

MOST_BORROWED = 4  # degrees of freedom. With more, one noisy arm among quiet ones gets false verdicts.
BORROWED_SHARE = 1 / 3  # of the others' degrees of freedom, since they all have the baseline's runs in common


def with_shared_scatter(estimates: Sequence[Estimate]) -> list[Estimate]:
    """Each one's variance, drawn towards the typical one as far as they look alike (after Smyth 2004)."""
    scatters = [found.own for found in estimates if found.own and found.own.size]
    if len(scatters) < 2:
        return list(estimates)
    sizes, freedoms = np.array(scatters).T
    logs = 2 * np.log(sizes) - special.digamma(freedoms / 2) + np.log(freedoms / 2)  # unbiased for log variance
    typical = float(np.exp(logs.mean()))
    alike = _freedom_that_scatters_by(logs.var(ddof=1) - special.zeta(2, freedoms / 2).mean())

    def shared(own: Scatter) -> Scatter:
        borrowed = min(alike, BORROWED_SHARE * float(freedoms.sum() - own.freedom))
        freedom = own.freedom + borrowed
        return Scatter(((own.freedom * own.size**2 + borrowed * typical) / freedom) ** 0.5, freedom)

    return [replace(found, shared=shared(found.own)) if found.own and found.own.size else found for found in estimates]


def _freedom_that_scatters_by(log_variance: float) -> float:
    """The log of a variance from so many degrees of freedom has this variance, the trigamma of half of them."""
    freedoms = np.linspace(MOST_BORROWED, 0.01, 100)
    return float(np.interp(log_variance, special.zeta(2, freedoms / 2), freedoms))


def expected_resolution(earlier: Sequence[Estimate], seeds: int, questions: int, looks: int) -> float | None:
    """The least difference that a sweep would probably show, if its luck is like the middle one of those."""
    scatters = sorted((found.shared.size, found.text_error) for found in earlier if found.shared and found.shared.size)
    if not scatters:
        return None
    size, of_text = scatters[len(scatters) // 2]
    own = Scatter(size, seeds - 1)
    shared = Scatter(size, own.freedom + min(MOST_BORROWED, BORROWED_SHARE * (questions - 1) * own.freedom))
    return Estimate(seeds, 0, own, shared, text_error=of_text, looks=looks, questions=questions).resolution


def text_error(differences: np.ndarray, sizes: np.ndarray) -> Scatter:
    """How far another validation text like this one would move the mean difference, on every seed alike.

    `differences` has what each block of the text adds to each seed's difference, and `sizes` the blocks' bytes.
    """
    shares = sizes[sizes > 0] / sizes.sum()
    seeds = len(differences)
    if seeds < 2 or len(shares) < 2:
        return NO_SCATTER
    residuals = (differences[:, sizes > 0] - differences.sum(1, keepdims=True) * shares) / np.sqrt(1 - shares)
    # Only what two seeds agree on. The rest is in the seeds' scatter already.
    variance = (residuals.sum(0) ** 2 - (residuals**2).sum(0)).sum() / (seeds * (seeds - 1))
    size = float(np.sqrt(max(0, variance)))
    return Scatter(size if size >= ROUNDING else 0.0, max(1.0, float(1 / (shares**2).sum() - 1)))
