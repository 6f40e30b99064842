import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lm.reporting.collecting.factors import Factor
from lm.reporting.statistics.contrasts import ArmScores, ScoreGrid
from lm.reporting.statistics.t_test import Estimate, StandardDeviation, holm, seeds_needed
from lm.reporting.statistics.verdicts import judge_fixed_design
from lm.storage.records import ArmId

FACTORS = [Factor(f"model.{name}", (0, 1)) for name in "abc"]
CELLS = list(itertools.product((0, 1), repeat=3))
DIVERGED = math.inf


def arm(*levels):
    return ArmId({factor.name: level for factor, level in zip(FACTORS, levels, strict=False)})


def main_effects(factors, arms):
    return judge_fixed_design(factors, arms, by=None, margin=0).effects


def grid(scores):
    return {arm(*cell): ArmScores("text", dict(enumerate(scores[cell].tolist()))) for cell in CELLS}


def simulated(rng, effect=0.0):
    """Three seeds. A seed shifts all of its runs, and also each factor's effect: its cells are not independent."""
    levels = np.moveaxis(np.indices((2, 2, 2)), 0, -1)
    slopes = rng.normal(0, 0.002, (3, 3)) + np.array([[effect], [0], [0]])
    return 2 + rng.normal(0, 0.01, 3) + levels @ slopes + rng.normal(0, 0.001, (2, 2, 2, 3))


def compare(baseline, level):
    arms = {arm(0): ArmScores("text", dict(enumerate(baseline))), arm(1): ArmScores("text", dict(enumerate(level)))}
    return main_effects(FACTORS[:1], arms)[0]


def test_sweeps_with_no_true_effect_seldom_give_a_verdict():
    rng = np.random.default_rng(0)
    sweeps = [main_effects(FACTORS, grid(simulated(rng))) for _ in range(1000)]
    false = sum(any(effect.verdict != "cannot tell" for effect in effects) for effects in sweeps)
    print(f"\nFalse verdicts, 2 x 2 x 2: {false} of 1000")
    assert 10 <= false <= 60


def test_intervals_cover_a_planted_effect_at_least_95_times_in_100():
    rng = np.random.default_rng(1)
    found = [main_effects(FACTORS, grid(simulated(rng, -0.02)))[0].estimate for _ in range(1000)]
    covered = sum(estimate.low <= -0.02 <= estimate.high for estimate in found)
    print(f"\nEffects covered, 2 x 2 x 2: {covered} of 1000")
    assert 950 <= covered <= 995


def test_effects_are_paired_t_tests_on_the_means_of_each_seed():
    scores = simulated(np.random.default_rng(2), -0.02)
    effects = main_effects(FACTORS, grid(scores))
    tests = [stats.ttest_rel(*(scores.take(level, axis).mean((0, 1)) for level in (1, 0))) for axis in range(3)]
    for effect, test in zip(effects, tests, strict=True):
        assert effect.estimate.p_alone == pytest.approx(test.pvalue)
        low, high = test.confidence_interval()
        assert effect.estimate.difference == pytest.approx((low + high) / 2)
        assert effect.estimate.half_width >= (high - low) / 2 - 1e-12


@given(st.lists(st.floats(0, 1), max_size=8))
def test_holm_follows_its_definition(p_values):
    ranked = sorted(p_values)
    expected = [min(1, max((len(ranked) - i) * q for i, q in enumerate(ranked) if q <= p)) for p in p_values]
    assert holm(p_values) == pytest.approx(expected)


def test_an_interaction_is_the_difference_of_differences():
    scores = simulated(np.random.default_rng(3))
    scores[1, 1] -= 0.05
    found = list(ScoreGrid(FACTORS, grid(scores)).interactions(main_effects(FACTORS, grid(scores))))
    test = stats.ttest_1samp((scores[1, 1] - scores[1, 0] - scores[0, 1] + scores[0, 0]).mean(0), 0)
    assert (found[0].estimate.low, found[0].estimate.high) == pytest.approx(test.confidence_interval())
    assert [each.estimate.difference for each in found] == pytest.approx([-0.05, 0, 0], abs=0.002)


@pytest.mark.parametrize("size", [0.5, 1, 2])
def test_the_seeds_said_to_be_needed_give_about_80_percent_power(size):
    found = Estimate(3, difference=99, sample=StandardDeviation(1, 2), moderated=StandardDeviation(1, 2), comparisons=3)
    seeds = seeds_needed(found, size)
    samples = np.random.default_rng(4).normal(size, 1, (seeds, 4000))
    assert 0.77 < np.mean(stats.ttest_1samp(samples, 0).pvalue < 0.05 / 3) < 0.92


@pytest.mark.parametrize(
    ("baseline", "level", "verdict", "note"),
    [
        ([2.0], [1.0], "cannot tell", "one seed"),
        ([2.0], [DIVERGED], "cannot tell", "diverged on 1 of 1"),
        ([2.0, 2.1, 2.2], [2.0, 2.1, 2.2], "cannot tell", "no difference"),
        ([2.0, 2.1, 2.2], [1.5, 1.6, 1.7], "helps", ""),
        ([2.0, 2.0, 2.0], [1.5, 1.5, 1.5], "cannot tell", "count as one"),
        ([2.0, 2.1, 2.2], [1.9, 2.1, 2.15], "cannot tell", "seeds would show"),
        ([2.0, 2.1, 2.2], [DIVERGED] * 3, "hurts", "it diverged on 3 of 3"),
        ([DIVERGED] * 3, [2.0, 2.1, 2.2], "helps", "the baseline diverged"),
        ([DIVERGED] * 3, [DIVERGED] * 3, "cannot tell", "both diverged"),
        ([2.0, 2.1, 2.2], [1.5, 1.601, DIVERGED], "cannot tell", "only pairs that finished"),
        ([2.0, 2.1], [1.5, 1.601, DIVERGED], "cannot tell", "diverged on 1 of 3"),
        ([2.0, 2.1, 2.2], [2.5, 2.601, DIVERGED], "hurts", "diverged on 1 of 3"),
        ([2.0, 2.1, DIVERGED], [2.5, 2.601, 2.7], "cannot tell", "the baseline diverged"),
    ],
)
def test_verdicts_in_awkward_cases(baseline, level, verdict, note):
    effect = compare(baseline, level)
    assert effect.verdict == verdict
    assert note in effect.note
    assert all(
        value is None or math.isfinite(value) for value in (effect.estimate.difference, effect.estimate.half_width)
    )
