"""The verdicts on all of a report's comparisons, tested together so that the family-wise error rate stays at 5%."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from lm.reporting.collecting.factors import Factor
from lm.reporting.statistics.contrasts import ArmScores, Contrast, ScoreGrid, with_moderated_variances
from lm.reporting.statistics.t_test import ALPHA, holm, seeds_needed
from lm.storage.records import ArmId
from lm.storage.sweep_record import INTERIM_SEEDS

# In bits per byte: about twice the standard deviation of a paired difference between seeds on model=tiny.
DEFAULT_MARGIN = 0.005

Verdict = Literal["helps", "hurts", "cannot tell"]
NEGLIGIBLE = "too small to matter"
DEPENDS = "depends"
UNSCORED = "some runs lack a score on the tokens that all arms train on"
OTHER_TEXT = "the arms were scored on different text; give them all the same data.val_path"
NO_DIFFERENCE = "there was no difference on any seed"


@dataclass(frozen=True)
class Effect(Contrast):
    """A contrast with its verdict."""

    note: str
    p_adjusted: float | None = None
    verdict: Verdict = "cannot tell"
    negligible: bool = False  # the whole interval lies within the margin
    seeds_needed: int | None = None
    settled: bool = False  # more seeds would not change the answer
    parts: Sequence["Effect"] = ()  # the effect at each level of the report's `by`
    # By each factor at whose levels it both helps and hurts: the effect at each level.
    flips: dict[str, list["Effect"]] = field(default_factory=dict)
    may_flip: tuple[str, ...] = ()  # factors across which the sign seems to differ, short of a verdict

    @property
    def outcome(self) -> str:
        """What a reader is told: the verdict, unless that alone would mislead."""
        if self.flips:
            return DEPENDS
        return NEGLIGIBLE if self.negligible else self.verdict


def judge(contrast: Contrast, p_adjusted: float | None, comparisons: float, margin: float) -> Effect:
    """Give a verdict by the t-test, and call the effect negligible by an equivalence test against the margin.

    The interval allows for that many `comparisons`, so it leaves out zero exactly where `p_adjusted` is below ALPHA.
    """
    found = replace(contrast.estimate, comparisons=comparisons)
    contrast = replace(contrast, estimate=found)
    if p_adjusted is not None:
        p_adjusted = max(p_adjusted, found.p_alone or 0)

    # Each piece of evidence names a side. A verdict needs a decisive one, and none for the other side.
    lost: dict[Verdict, set[int]] = {"hurts": contrast.level_lost, "helps": contrast.baseline_lost}
    decisive = {side for side in lost if len(contrast.paired_seeds) > 1 and contrast.paired_seeds <= lost[side]}
    if p_adjusted is not None and p_adjusted < ALPHA:
        decisive.add("helps" if contrast.sign * (found.difference or 0) < 0 else "hurts")
    evidence = decisive | {side for side in lost if lost[side]}
    verdict: Verdict = decisive.pop() if decisive and len(evidence) == 1 else "cannot tell"

    measured = p_adjusted is not None and not any(lost.values())
    negligible = measured and max(abs(found.low or 0), abs(found.high or 0)) < margin
    futile = measured and _is_futile(contrast, margin)
    needed = None
    notes = [_losses_note(contrast)]
    if verdict == "cannot tell" and not evidence and not negligible:
        needed = seeds_needed(found, margin) if p_adjusted is not None and not futile else None
        notes.append(_why_undecided(contrast, needed, margin))
    if negligible:
        real = "" if verdict == "cannot tell" else f"it {verdict}, but "
        notes.append(NO_DIFFERENCE if found.low == found.high == 0 else f"{real}the difference is under {margin:g}")
    # Where each seed lost a run on both sides, or there is no pair, more seeds cannot help.
    no_pairs = not found.seeds and not any(lost.values())
    crashed = any(loss.ending == "crashed" for loss in contrast.losses)
    settled = verdict != "cannot tell" or negligible or futile or no_pairs or crashed or bool(contrast.flaw)
    return Effect(
        **vars(contrast),
        p_adjusted=p_adjusted,
        verdict=verdict,
        negligible=negligible,
        seeds_needed=needed,
        note="; ".join(filter(None, notes)),
        settled=settled,
    )


def _is_futile(contrast: Contrast, margin: float) -> bool:
    """A futility rule: whether the timing and the text alone would hide the effect, wherever more seeds put it."""
    found = contrast.estimate
    from_seeds = found.sample.half_width(ALPHA) / math.sqrt(found.seeds) if found.sample else 0
    return found.systematic_half_width(ALPHA) > max(margin, abs(found.difference or 0) + from_seeds)


def _losses_note(contrast: Contrast) -> str:
    sides = defaultdict(list)
    for loss in contrast.losses:
        sides["both" if loss.shared else "it" if loss.side == "level" else "the baseline"].append(loss)
    total = len(contrast.paired_seeds | {loss.seed for loss in contrast.losses})
    parts = []
    for side, losses in sides.items():
        _, seeds, endings, _ = map(set, zip(*losses, strict=True))
        parts.append(f"{side} {' or '.join(sorted(endings))} on {len(seeds)} of {total} seeds")
    if parts and contrast.estimate.seeds:
        parts.append("the difference covers only pairs that finished")
    return "; ".join(parts)


def _why_undecided(contrast: Contrast, needed: int | None, margin: float) -> str:
    found = contrast.estimate
    if not contrast.pairs:
        return OTHER_TEXT if contrast.other_text else "no two arms with results differ in this alone"
    if contrast.unscored and found.seeds < 2:
        return contrast.flaw or UNSCORED
    if found.seeds == 0:
        return "no seed finished on both sides"
    if found.seeds == 1:
        return "one seed never gives a verdict; run 3 or more"
    if not contrast.replicated:
        return "every seed gave the same scores, so they count as one"
    if contrast.flaw:
        return contrast.flaw
    if found.half_width == 0:
        return NO_DIFFERENCE
    if needed:
        return f"about {needed} seeds would show a difference of {margin:g}"
    if found.systematic_half_width(ALPHA / found.analyses / found.comparisons) > max(
        margin, abs(found.difference or 0)
    ):
        cause = "the choice of validation text or examples"
        if found.timing_error > found.text_error.sd:
            cause = "an error in the timing or the search"
        return f"{cause} could explain it, and more seeds would not change that"
    seeds = max(INTERIM_SEEDS[-1], 2 * found.seeds)
    return f"about {seeds} seeds would show a difference of {found.with_seeds(seeds).detectable_effect:.2g} or more"


WAITING = f"seed=auto gives no verdict until the first {INTERIM_SEEDS[0]} seeds have finished"


@dataclass(frozen=True)
class Answers:
    """A verdict on each of a report's questions."""

    effects: list[Effect]  # each an average over the other factors
    open_arms: set[ArmId]  # the arms that seed=auto needs more seeds of


def judge_fixed_design(
    factors: Sequence[Factor], arms: Mapping[ArmId, ArmScores], by: str | None, margin: float, analyses: int = 1
) -> Answers:
    """Test the comparisons once, with Holm's correction, on seeds that were fixed in advance."""
    grid = ScoreGrid(factors, arms, analyses)
    contrasts = _questions(grid, by)
    return Answers(_with_parts(_judge_all(grid, contrasts, [each.p for each in contrasts], by, margin), by), set())


def judge_sequentially(
    factors: Sequence[Factor], analyses: Sequence[Mapping[ArmId, ArmScores]], by: str | None, margin: float
) -> Answers:
    """The group sequential test of seed=auto. `analyses` has the scores at each interim analysis so far.

    A question is judged only at an analysis for which all its runs are there, and keeps the answer that settled it.
    """
    standing: dict[int, Effect] = {}
    judged_at: dict[int, int] = {}  # the seeds of each question's last analysis
    for seeds, arms in zip(INTERIM_SEEDS, analyses, strict=False):
        grid = ScoreGrid(factors, arms, len(INTERIM_SEEDS))
        contrasts = _questions(grid, by)
        for index, contrast in enumerate(contrasts):
            standing.setdefault(
                index, Effect(**vars(contrast), note=(contrast.flaw or UNSCORED) if contrast.unscored else WAITING)
            )
        whole = [all(len(arms[arm].by_seed) == seeds for arm in each.arms) for each in contrasts]
        judged_now = [index for index, effect in standing.items() if whole[index] and not effect.settled]
        # A comparison that has had no analysis yet still counts among those that are corrected for.
        p_values = [1.0 if each.p_adjusted is None and not each.settled else each.p for each in standing.values()]
        for index in judged_now:
            p_values[index] = contrasts[index].p
        effects = _judge_all(grid, contrasts, p_values, by, margin)
        standing |= {index: effects[index] for index in judged_now}
        judged_at |= dict.fromkeys(judged_now, seeds)

    # With `by`, the averages are not what was asked, and no seeds are spent on them.
    by_level = any(effect.by for effect in standing.values())
    unsettled = [standing[i] for i, seeds in judged_at.items() if seeds < INTERIM_SEEDS[-1] and not standing[i].settled]
    still_open = [effect for effect in unsettled if not any(analyses[-1][arm].edited for arm in effect.arms)]
    open_arms = {arm for effect in still_open if effect.by or not by_level for arm in effect.arms}
    return Answers(_with_parts(standing.values(), by), open_arms)


def _questions(grid: ScoreGrid, by: str | None) -> list[Contrast]:
    averages = grid.contrasts()
    splitting = [factor for factor in grid.factors if factor.name == by]
    parts = [part for key in splitting for whole in averages if whole.factor != by for part in grid.split(whole, key)]
    return with_moderated_variances(averages + parts)


def _judge_all(
    grid: ScoreGrid, contrasts: Sequence[Contrast], p_values: Sequence[float | None], by: str | None, margin: float
) -> list[Effect]:
    tested = {index: p for index, p in enumerate(p_values) if p is not None}
    adjusted = dict(zip(tested, holm(list(tested.values())), strict=True))
    undecided = max(1, sum(p >= ALPHA for p in adjusted.values()))  # the step at which Holm's method stopped
    effects = [
        judge(contrast, adjusted.get(index) if contrast.p is not None else None, undecided, margin)
        for index, contrast in enumerate(contrasts)
    ]
    chances = sum(not effect.by for effect in effects) * (len(grid.factors) - 1)
    for index, effect in enumerate(effects):
        if not effect.by and (candidates := _sign_flips(grid, effect, by, chances)):
            effects[index] = _with_flips(replace(effect, may_flip=tuple(candidates)), candidates)
    return effects


def _sign_flips(grid: ScoreGrid, whole: Effect, by: str | None, chances: int) -> dict[str, list[Effect]]:
    """Look for a qualitative interaction with each other factor, with Bonferroni's correction for the `chances`."""
    flips = {}
    for other in grid.factors:
        if other.name in (whole.factor, by):
            continue
        contrasts = grid.split(whole, other)
        if not all(any(_leans(part, side) for part in contrasts) for side in (-1, 1)):
            continue
        # Given one side, a false flip takes an error in one direction at one of the other levels.
        tests = max(1, chances * (len(other.levels) - 1) / 2)
        flips[other.name] = [judge(part, part.p and min(1.0, part.p * tests), tests, margin=0) for part in contrasts]
    return flips


def _leans(part: Contrast, side: int) -> bool:
    """Whether its interval, or a lost run, points that way before any correction. Side 1 is worse."""
    near_end = None if part.flaw else part.estimate.low if side == part.sign else part.estimate.high
    lost = part.level_lost if side > 0 else part.baseline_lost
    return bool(lost) or (near_end is not None and side * part.sign * near_end > 0)


def _with_flips(effect: Effect, candidates: Mapping[str, list[Effect]]) -> Effect:
    found = {by: parts for by, parts in candidates.items() if {"helps", "hurts"} <= {part.verdict for part in parts}}
    if not found:
        return effect
    flips = effect.flips | found
    note = f"this is an average, and whether it helps depends on {' and '.join(flips)}"
    return replace(effect, flips=flips, negligible=False, seeds_needed=None, note=note, settled=True)


def _with_parts(effects: Collection[Effect], by: str | None) -> list[Effect]:
    """Return the averages, each with its effects at the levels of `by`."""
    averages = []
    for whole in (effect for effect in effects if not effect.by):
        parts = [part for part in effects if part.by and (part.factor, part.level) == (whole.factor, whole.level)]
        averages.append(_with_flips(replace(whole, parts=parts), {by: parts} if by else {}))
    return averages
