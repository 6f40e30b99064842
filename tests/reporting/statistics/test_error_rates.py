"""Simulated sweeps through the real statistics: how often verdicts are false, and intervals right."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import optimize, stats

from lm.reporting.collecting.arms import Arm
from lm.reporting.collecting.factors import Factor
from lm.reporting.statistics.contrasts import ArmScores
from lm.reporting.statistics.ladders import Ladder, speedup, timed_budget
from lm.reporting.statistics.t_test import estimate
from lm.reporting.statistics.verdicts import judge_fixed_design, judge_sequentially
from lm.storage.records import ArmId, Measurement, Result
from lm.storage.sweep_record import INTERIM_SEEDS, Timing

SWEEPS = 1000
NOISE = 0.002  # of one run; a paired difference has √2 times as much
TOGGLE, OTHER, BUDGET = Factor("model.a", (0, 1)), Factor("model.b", (0, 1)), Factor("train.steps", (1, 4, 16))


def draw(rng, factors, effect=lambda cell: 0):
    luck = rng.normal(0, 0.01, INTERIM_SEEDS[-1])
    names = [factor.name for factor in factors]
    cells = list(itertools.product(*(factor.levels for factor in factors)))
    scores = {cell: (2 + effect(cell) + luck + rng.normal(0, NOISE, len(luck))).tolist() for cell in cells}
    return {ArmId(zip(names, cell, strict=True)): scores[cell] for cell in cells}


def first(scores, seeds):
    return {cell: ArmScores("text", dict(enumerate(scores[cell][: seeds[cell]]))) for cell in scores}


def auto_sweep(factors, scores, by=None, margin=0.0):
    """As the launcher does it: look, then give the open arms the next look's seeds."""
    seeds = dict.fromkeys(scores, INTERIM_SEEDS[0])
    for taken in range(1, len(INTERIM_SEEDS) + 1):
        analyses = [first(scores, {cell: min(n, look) for cell, n in seeds.items()}) for look in INTERIM_SEEDS[:taken]]
        found = judge_sequentially(factors, analyses, by, margin)
        if not found.open_arms:
            break
        seeds |= dict.fromkeys(found.open_arms, INTERIM_SEEDS[taken])
    return found


def any_verdict(found):
    effects = [effect for whole in found.effects for effect in (whole, *whole.parts)]
    return any(effect.verdict != "cannot tell" or effect.flips for effect in effects)


def tally(name, outcomes):
    count = sum(outcomes)
    print(f"\n{name}: {count} of {SWEEPS}")
    return count


def power_law(steps):
    """Near model=tiny: 1.75 at 200 steps, where a doubling gains 0.09."""
    return 1.2 + 0.55 * (steps / 200) ** -0.25


def arm_at(rng, luck, steps, *, timing=None, budget="train.steps", worth=1.0):
    """An arm that scores as the baseline would with `worth` times its steps."""
    runs = []
    for seed, shift in enumerate(luck):
        bpb = power_law(worth * steps) + shift + rng.normal(0, NOISE)
        result = Result(steps, steps, 1, 1000, 5, bpb, bpb, 1, 0, 0, 0, 0, 0)
        curve = [(share * steps, bpb + power_law(share * steps) - power_law(steps)) for share in (0.25, 0.5, 0.75, 1)]
        fields = {"result": result, "timing": timing, "budget": (budget, 1), "curve": curve}
        runs.append(SimpleNamespace(seed=seed, diverged=False, crashed=False, score=Measurement(bpb), **fields))
    return Arm(ArmId(), ArmId(), runs)


@pytest.mark.parametrize("factors", [[TOGGLE], [TOGGLE, OTHER]], ids=["one question", "two"])
def test_seed_auto_seldom_finds_an_effect_that_is_not_there(factors):
    rng = np.random.default_rng(0)
    sweeps = (auto_sweep(factors, draw(rng, factors)) for _ in range(SWEEPS))
    assert 20 <= tally(f"False verdicts, seed=auto, {len(factors)} factors", map(any_verdict, sweeps)) <= 70


@pytest.mark.parametrize("auto", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_by_seldom_finds_an_effect_that_is_not_there(auto):
    rng, factors = np.random.default_rng(1), [TOGGLE, BUDGET]

    def sweep():
        scores = draw(rng, factors)
        if auto:
            return auto_sweep(factors, scores, BUDGET.name)
        return judge_fixed_design(factors, first(scores, dict.fromkeys(scores, 3)), BUDGET.name, margin=0)

    assert 20 <= tally(f"False verdicts, --by, auto={auto}", (any_verdict(sweep()) for _ in range(SWEEPS))) <= 70


def test_an_effect_that_only_fades_is_seldom_said_to_flip():
    rng, factors = np.random.default_rng(2), [TOGGLE, BUDGET]
    sweeps = (draw(rng, factors, lambda cell: -0.1 * (cell == (1, 1))) for _ in range(SWEEPS))
    found = (judge_fixed_design(factors, first(scores, dict.fromkeys(scores, 3)), None, margin=0) for scores in sweeps)
    assert tally("False flips", (any(effect.flips for effect in each.effects) for each in found)) <= 70


def test_seed_auto_finds_two_standard_deviations_and_its_intervals_cover_them():
    rng, size = np.random.default_rng(3), -2 * math.sqrt(2) * NOISE
    found = [auto_sweep([TOGGLE], draw(rng, [TOGGLE], lambda cell: size * cell[0])).effects[0] for _ in range(SWEEPS)]
    assert tally("Found by seed=auto", (effect.verdict == "helps" for effect in found)) >= 900
    assert tally("Covered by seed=auto", (e.estimate.low <= size <= e.estimate.high for e in found)) >= 930
    assert all((effect.verdict == "helps") == (effect.estimate.high < 0) for effect in found)


@pytest.mark.parametrize(("with_ladder", "error"), [(False, 0.1), (True, 0.1), (True, 0.01)])
def test_identical_arms_at_equal_time_seldom_differ(with_ladder, error):
    rng, careful, careless = np.random.default_rng(4), [], []
    for _ in range(SWEEPS):
        luck = rng.normal(0, 0.01, 3)
        timings = [Timing(0.1 * math.exp(rng.normal(0, error)), error, key) for key in "ab"]
        arms = [arm_at(rng, luck, round(20 / each.seconds), timing=each, budget="train.minutes") for each in timings]
        steps = arms[0].runs[0].result.steps
        rungs = {0.5: arm_at(rng, luck, steps // 2), 1: arms[0], 2: arm_at(rng, luck, 2 * steps)}
        ladder = Ladder(rungs) if with_ladder else None
        scores = {
            ArmId({TOGGLE.name: level}): ArmScores("text", arm.scores, timed_budget(arm, ladder))
            for level, arm in enumerate(arms)
        }
        careful.append(any_verdict(judge_fixed_design([TOGGLE], scores, None, margin=0)))
        careless.append(
            any_verdict(
                judge_fixed_design(
                    [TOGGLE], {cell: ArmScores("text", s.by_seed) for cell, s in scores.items()}, None, 0
                )
            )
        )
    assert tally(f"False verdicts at equal time, ladder={with_ladder}, error={error}", careful) <= 70
    assert tally("  and without the timing's error", careless) > 70


@pytest.mark.parametrize(("multiples", "worth"), [((0.5, 1, 2), 1.4), ((0.25, 1, 4), 0.6)])
def test_speed_up_intervals_cover_a_planted_value(multiples, worth):
    rng, in_flops, in_seconds = np.random.default_rng(5), [], []
    for _ in range(SWEEPS):
        luck = rng.normal(0, 0.01, 3)
        base, slow = (Timing(seconds * math.exp(rng.normal(0, 0.05)), 0.05, str(seconds)) for seconds in (0.1, 0.125))
        ladder = Ladder({multiple: arm_at(rng, luck, round(200 * multiple), timing=base) for multiple in multiples})
        found = speedup(arm_at(rng, luck, 200, timing=slow, worth=worth), ladder)
        in_flops.append((found.flops.low or 0) <= worth <= (found.flops.high or math.inf))
        in_seconds.append((found.seconds.low or 0) <= worth / 1.25 <= (found.seconds.high or math.inf))
    assert 925 <= tally(f"Speed-ups covered in FLOPs, ladder {multiples}", in_flops) <= 975
    assert 925 <= tally(f"Speed-ups covered in seconds, ladder {multiples}", in_seconds) <= 985


def test_looks_and_timing_enter_the_interval_by_the_plain_formula():
    differences, timing_error = [-0.031, -0.026, -0.035], 0.004

    def reach(alpha):
        return math.hypot(stats.t.isf(alpha / 2, 2) * stats.sem(differences), stats.norm.isf(alpha / 2) * timing_error)

    found = estimate(differences, timing_error, analyses=3)
    assert found.high - found.difference == pytest.approx(reach(0.05 / 3))
    assert found.p == pytest.approx(3 * optimize.brentq(lambda p: reach(p) + np.mean(differences), 1e-6, 1), rel=1e-4)
