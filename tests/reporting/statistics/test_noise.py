"""Sharing the seeds' scatter between changes, and allowing for the luck of the validation text."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lm.reporting.collecting.factors import Factor
from lm.reporting.statistics.contrasts import ArmScores
from lm.reporting.statistics.t_test import text_error
from lm.reporting.statistics.verdicts import judge_fixed_design, judge_sequentially
from lm.storage.records import ARM, ArmId
from lm.storage.sweep_record import INTERIM_SEEDS

NOISE = 0.002
NOISES = {
    "equal": lambda arms: np.ones(arms),
    "threefold": lambda arms: np.geomspace(1, 3, arms),
    "one five times": lambda arms: np.append(5, np.ones(arms - 1)),
}


def draw(rng, noises, effects=0):
    """The baseline, and then each arm. An effect is in standard deviations of its paired difference."""
    scores = 2 + rng.normal(0, 0.01, 10) + rng.normal(0, NOISE, (len(noises) + 1, 10)) * np.append(1, noises)[:, None]
    scores[1:] += (effects * NOISE * np.hypot(1, noises))[:, None]
    return scores.tolist()


def judged(scores, auto=False):
    factors = [Factor(ARM, tuple(range(len(scores))))]
    seeds = {ArmId({ARM: level}): INTERIM_SEEDS[0] for level in factors[0].levels}

    def look(most):
        return {arm: ArmScores("text", dict(enumerate(scores[arm[ARM]][: min(n, most)]))) for arm, n in seeds.items()}

    if not auto:
        return judge_fixed_design(factors, look(3), None, margin=0).effects
    for taken in range(1, len(INTERIM_SEEDS) + 1):
        found = judge_sequentially(factors, list(map(look, INTERIM_SEEDS[:taken])), None, margin=0)
        seeds |= dict.fromkeys(found.open_arms, INTERIM_SEEDS[min(taken, len(INTERIM_SEEDS) - 1)])
    return found.effects


def share(name, outcomes):
    print(f"\n{name}: {np.mean(outcomes):.1%} of {len(outcomes)}")
    return np.mean(outcomes)


def test_four_standard_deviations_are_found_among_fifteen_arms():
    rng = np.random.default_rng(0)
    sweeps = (judged(draw(rng, np.ones(15), -4 * np.eye(15)[0])) for _ in range(400))
    assert share("Found among 15", [effects[0].verdict == "helps" for effects in sweeps]) >= 0.75


@pytest.mark.slow
@pytest.mark.parametrize("auto", [False, True])
@pytest.mark.parametrize("arms", [1, 3, 15])
@pytest.mark.parametrize("noise", NOISES)
def test_false_verdicts_stay_rare_however_the_noise_differs(noise, arms, auto):
    rng = np.random.default_rng(1)
    sweeps = (judged(draw(rng, NOISES[noise](arms)), auto) for _ in range(1000))
    false = [any(effect.verdict != "cannot tell" for effect in effects) for effects in sweeps]
    assert share(f"False verdicts, {arms} arms, {noise}, auto={auto}", false) <= 0.065


def test_a_noisy_idle_arm_does_not_pass_among_quiet_ones_that_help():
    """Holm's last step is its easiest, and the shared scatter is far too small for this arm."""
    rng = np.random.default_rng(2)
    sweeps = (judged(draw(rng, NOISES["one five times"](8), np.append(0, np.full(7, -20)))) for _ in range(500))
    assert share("False among true", [effects[0].verdict != "cannot tell" for effects in sweeps]) <= 0.065


@given(st.integers(0, 2**32), st.integers(1, 8), st.booleans())
def test_an_interval_leaves_out_zero_just_where_there_is_a_verdict(seed, arms, auto):
    rng = np.random.default_rng(seed)
    for effect in judged(draw(rng, rng.uniform(0.2, 4, arms), rng.normal(0, 3, arms)), auto):
        found = effect.estimate
        assert effect.verdict == ("helps" if found.high < 0 else "hurts" if found.low > 0 else "cannot tell")
        assert (effect.p_adjusted < 0.05) == (effect.verdict != "cannot tell")


def test_the_error_of_the_text_is_that_of_a_two_way_analysis_of_variance():
    differences = np.random.default_rng(3).normal(0, 1, (4, 12)) + np.linspace(-2, 2, 12)
    between = 4 * differences.mean(0).var(ddof=1)
    residuals = differences - differences.mean(0) - differences.mean(1, keepdims=True) + differences.mean()
    within = (residuals**2).sum() / (3 * 11)
    found = text_error(differences / 12, np.full(12, 500))
    assert tuple(found) == pytest.approx((math.sqrt((between - within) / 4 / 12), 11))


def test_a_change_that_only_suits_this_validation_text_seldom_gets_a_verdict():
    rng, factors = np.random.default_rng(4), [Factor("model.a", (0, 1))]
    sizes = np.array([900, 0, 2000, 1200, 400, 1500, 800, 1100])
    careful, careless = [], []
    for _ in range(400):
        by_block = (2 + rng.normal(0, 0.02, (2, 1, 8)) + rng.normal(0, 0.004, (2, 3, 8))) * sizes / sizes.sum()
        for outcomes, known in (careful, True), (careless, False):
            arms = {
                ArmId({"model.a": level}): ArmScores(
                    "text",
                    dict(enumerate(rows.sum(1))),
                    block_bytes=sizes,
                    by_block=dict(enumerate(rows)) if known else {},
                )
                for level, rows in enumerate(by_block)
            }
            outcomes.append(judge_fixed_design(factors, arms, None, margin=0).effects[0].verdict != "cannot tell")
    assert share("False verdicts from the text", careful) <= 0.065
    assert share("  and without its blocks", careless) > 0.4


def test_one_change_alone_gets_the_plain_t_test():
    scores = draw(np.random.default_rng(5), np.ones(1), 2)
    assert judged(scores)[0].p_adjusted == pytest.approx(stats.ttest_rel(scores[1][:3], scores[0][:3]).pvalue)
