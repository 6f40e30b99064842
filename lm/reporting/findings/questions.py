"""All of a report's comparisons, tested together so that the family-wise error rate stays at 5%."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lm.reporting.collecting.factors import Factor
from lm.reporting.findings.effects import UNSCORED, Effect, judge
from lm.reporting.statistics.contrasts import ArmScores, Contrast, ScoreGrid, with_moderated_variances
from lm.reporting.statistics.t_test import ALPHA, holm
from lm.storage.arm_id import ArmId
from lm.storage.sweep_record import SEED_LOOKS

WAITING = f"seed=auto gives no verdict until the first {SEED_LOOKS[0]} seeds have finished"


@dataclass(frozen=True)
class Answers:
    """A verdict on each of a report's questions."""

    effects: list[Effect]  # each an average over the other factors
    effects_by: list[Effect]
    open_arms: set[ArmId]  # the arms that seed=auto needs more seeds of


def judge_fixed_design(
    factors: Sequence[Factor], arms: Mapping[ArmId, ArmScores], by: str | None, margin: float, analyses: int = 1
) -> Answers:
    """Tests the comparisons once, with Holm's correction, on seeds that were fixed in advance."""
    grid = ScoreGrid(factors, arms, analyses)
    contrasts = _questions(grid, by)
    return _answers(_judge_all(grid, contrasts, [_p_value(each) for each in contrasts], by, margin), by, set())


def judge_sequentially(
    factors: Sequence[Factor], analyses: Sequence[Mapping[ArmId, ArmScores]], by: str | None, margin: float
) -> Answers:
    """The group sequential test of seed=auto. `analyses` has the scores at each interim analysis so far.

    A question is judged only at an analysis for which all its runs are there, and keeps the answer that settled it.
    """
    standing: dict[int, Effect] = {}
    judged_at: dict[int, int] = {}  # the seeds of each question's last analysis
    for seeds, arms in zip(SEED_LOOKS, analyses, strict=False):
        grid = ScoreGrid(factors, arms, len(SEED_LOOKS))
        contrasts = _questions(grid, by)
        for index, contrast in enumerate(contrasts):
            standing.setdefault(index, Effect(**vars(contrast), note=UNSCORED if contrast.unscored else WAITING))
        whole = [all(len(arms[arm].by_seed) == seeds for arm in each.arms) for each in contrasts]
        judged_now = [index for index, effect in standing.items() if whole[index] and not effect.settled]
        p_values = [_standing_p_value(effect) for effect in standing.values()]
        for index in judged_now:
            p_values[index] = _p_value(contrasts[index])
        effects = _judge_all(grid, contrasts, p_values, by, margin)
        standing |= {index: effects[index] for index in judged_now}
        judged_at |= dict.fromkeys(judged_now, seeds)

    # With `by`, the averages are not what was asked, and no seeds are spent on them.
    by_level = any(effect.by for effect in standing.values())
    unsettled = [standing[i] for i, seeds in judged_at.items() if seeds < SEED_LOOKS[-1] and not standing[i].settled]
    still_open = [effect for effect in unsettled if not any(analyses[-1][arm].edited for arm in effect.arms)]
    open_arms = {arm for effect in still_open if effect.by or not by_level for arm in effect.arms}
    return _answers(list(standing.values()), by, open_arms)


def _questions(grid: ScoreGrid, by: str | None) -> list[Contrast]:
    averages = grid.contrasts()
    splitting = [factor for factor in grid.factors if factor.name == by]
    parts = [part for key in splitting for whole in averages if whole.factor != by for part in grid.split(whole, key)]
    return with_moderated_variances(averages + parts)


def _p_value(contrast: Contrast) -> float | None:
    return contrast.estimate.p if contrast.replicated and not contrast.flaw else None


def _standing_p_value(effect: Effect) -> float | None:
    """A question that has had no analysis yet still counts among those that are corrected for."""
    return 1.0 if effect.p_adjusted is None and not effect.settled else _p_value(effect)


def _judge_all(
    grid: ScoreGrid, contrasts: Sequence[Contrast], p_values: Sequence[float | None], by: str | None, margin: float
) -> list[Effect]:
    tested = {index: p for index, p in enumerate(p_values) if p is not None}
    adjusted = dict(zip(tested, holm(list(tested.values())), strict=True))
    undecided = max(1, sum(p >= ALPHA for p in adjusted.values()))  # the step at which Holm's method stopped
    effects = [
        judge(contrast, adjusted.get(index) if _p_value(contrast) is not None else None, undecided, margin)
        for index, contrast in enumerate(contrasts)
    ]
    chances = sum(not effect.by for effect in effects) * (len(grid.factors) - 1)
    for index, effect in enumerate(effects):
        if not effect.by and (candidates := _sign_flips(grid, effect, by, chances)):
            effects[index] = _with_flips(replace(effect, may_flip=tuple(candidates)), candidates)
    return effects


def _sign_flips(grid: ScoreGrid, whole: Effect, by: str | None, chances: int) -> dict[str, list[Effect]]:
    """Looks for a qualitative interaction with each other factor, with Bonferroni's correction for the `chances`."""
    flips = {}
    for other in grid.factors:
        if other.name in (whole.factor, by):
            continue
        contrasts = grid.split(whole, other)
        if not all(any(_leans(part, side) for part in contrasts) for side in (-1, 1)):
            continue
        # Given one side, a false flip takes an error in one direction at one of the other levels.
        tests = max(1, chances * (len(other.levels) - 1) / 2)
        parts = []
        for part in contrasts:
            p = _p_value(part)
            parts.append(judge(part, None if p is None else min(1.0, p * tests), tests, margin=0))
        flips[other.name] = parts
    return flips


def _leans(part: Contrast, side: int) -> bool:
    """Whether its interval, or a lost run, points that way before any correction. Side 1 is worse."""
    near_end = None if part.flaw else part.estimate.low if side > 0 else part.estimate.high
    lost = part.level_lost if side > 0 else part.baseline_lost
    return bool(lost) or (near_end is not None and side * near_end > 0)


def _with_flips(effect: Effect, candidates: Mapping[str, list[Effect]]) -> Effect:
    found = {by: parts for by, parts in candidates.items() if {"helps", "hurts"} <= {part.verdict for part in parts}}
    if not found:
        return effect
    flips = effect.flips | found
    note = f"this is an average, and the sign depends on {' and '.join(flips)}"
    return replace(effect, flips=flips, negligible=False, seeds_needed=None, note=note, settled=True)


def _answers(effects: Sequence[Effect], by: str | None, open_arms: set[ArmId]) -> Answers:
    by_level = [effect for effect in effects if effect.by]
    averages = []
    for whole in (effect for effect in effects if not effect.by):
        parts = [part for part in by_level if (part.factor, part.level) == (whole.factor, whole.level)]
        averages.append(_with_flips(whole, {by: parts} if by else {}))
    return Answers(averages, by_level, open_arms)
