"""The contrasts of a factorial design that is blocked by seed, from each arm's score on each seed."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from lm.keys import owner
from lm.reporting.collecting.factors import Factor, level_name
from lm.reporting.statistics.t_test import NO_ERROR, Estimate, StandardDeviation, estimate, moderate, text_error
from lm.storage.records import ArmId

UNRECORDED_ERROR = 0.1  # of a timing that no sweep.json holds, or that was not taken in turns with its rival's
Pair = tuple[ArmId, ArmId]  # two arms that differ in one factor alone, the baseline's first


@dataclass(frozen=True)
class TimedBudget:
    """An arm whose steps came from a timing trained a little too long or too short, on every seed alike."""

    key: str | ArmId  # arms with the same key share the timing
    error: float  # the standard error of log(steps)
    slope: float  # the bits per byte that one unit of log(steps) is worth
    scale: str | None = None  # that of its Timing


@dataclass(frozen=True)
class ArmScores:
    """All that the statistics know of an arm."""

    text: str  # the fingerprint of what they were scored on
    by_seed: Mapping[int, float]  # infinite where the run diverged or crashed
    timed: TimedBudget | None = None
    search_error: float = 0.0  # the standard error that its search adds
    crashed: Collection[int] = ()  # the seeds whose runs crashed
    unscored: bool = False  # some runs are missing, for want of a score on the tokens that all arms train on
    edited: bool = False  # its code has been edited since, so the sweep can give it no more seeds
    sign: int = 1  # -1 where a higher score is better
    runs_differ: bool = False  # as models, even if a coarse measure gives them all one score
    flaw: str = ""  # why no comparison with it can have a verdict
    unequal_text: Collection[ArmId] = ()  # the arms whose tokenizers gave them more text or less
    block_bytes: Sequence[int] = ()  # of the text
    by_block: Mapping[int, Sequence[float]] = field(default_factory=dict)  # by seed: what each adds to the score

    @cached_property
    def finished(self) -> set[int]:
        """The seeds that have a finite score."""
        return {seed for seed, score in self.by_seed.items() if score < math.inf}

    @property
    def is_replicated(self) -> bool:
        return self.runs_differ or len({self.by_seed[seed] for seed in self.finished}) > 1


Sides = Sequence[ArmScores]  # the two arms of a difference, or the four of an interaction
Matches = Sequence[tuple[Sides, set[int]]]  # each with the seeds that finished on all of its sides


class LostRun(NamedTuple):
    """A run that diverged or crashed."""

    side: str  # "level" or "baseline"
    seed: int
    ending: str  # "diverged" or "crashed"
    shared: bool  # its partner has no score either


@dataclass(frozen=True)
class Contrast:
    """One level of a factor against its baseline: over all other factors, or where `by` is `at`."""

    factor: str
    baseline: Any
    level: Any
    by: str | None
    at: Any
    pairs: list[Pair]
    other_text: bool  # some such arms were scored on different text, and are not in `pairs`
    estimate: Estimate  # from the pairs of runs that both finished
    unscored: bool
    losses: list[LostRun]
    paired_seeds: set[int]  # lost or not
    replicated: bool  # false if every seed gave the very same scores
    flaw: str  # why it can have no verdict, however the scores fall
    covers_text: bool  # the interval allows for the sample of validation text
    sign: int  # It helps where the difference times this is negative.

    @property
    def name(self) -> str:
        return level_name(self.factor, self.level)

    @property
    def where(self) -> str:
        """What follows its name, such as " at train.epochs=8"."""
        return f" at {level_name(self.by, self.at)}" if self.by else ""

    @property
    def p(self) -> float | None:
        """The p-value before the correction for multiple comparisons, or None if there can be no test."""
        return self.estimate.p if self.replicated and not self.flaw else None

    @property
    def arms(self) -> set[ArmId]:
        return {arm for pair in self.pairs for arm in pair}

    @property
    def level_lost(self) -> set[int]:
        """The seeds on which a run diverged or crashed, and its partner did not."""
        return {loss.seed for loss in self.losses if loss.side == "level" and not loss.shared}

    @property
    def baseline_lost(self) -> set[int]:
        return {loss.seed for loss in self.losses if loss.side == "baseline" and not loss.shared}


class Interaction(NamedTuple):
    """How much one effect changes when the other is applied too."""

    first: Contrast
    second: Contrast
    estimate: Estimate


@dataclass(frozen=True)
class ScoreGrid:
    """The scores at one interim analysis, and the comparisons that they allow."""

    factors: Sequence[Factor]
    arms: Mapping[ArmId, ArmScores]
    analyses: int = 1  # how many the intervals and p-values allow for

    def contrasts(self) -> list[Contrast]:
        found = []
        for factor in self.factors:
            baseline, *levels = factor.levels
            for level in levels:
                pairs = [(arm.at({factor.name: baseline}), arm) for arm in self.arms if arm[factor.name] == level]
                found.append(self._contrast(factor.name, baseline, level, pairs))
        return found

    def split(self, whole: Contrast, by: Factor) -> list[Contrast]:
        """Return the same comparison at each level of another factor."""
        matched = defaultdict(list)
        for base, changed in whole.pairs:
            if owner(by.name) != whole.factor:
                matched[base[by.name]].append((base, changed))
                continue
            for level in by.levels:  # an idea that is off stands in at every level of its option
                there = {by.name: level}
                matched[level].append((base, changed.at(there)) if whole.level else (base.at(there), changed))
        return [self._contrast(whole.factor, whole.baseline, whole.level, matched[at], by.name, at) for at in by.levels]

    def interactions(self, contrasts: Sequence[Contrast]) -> Iterator[Interaction]:
        for first, second in combinations(contrasts, 2):
            without = {second.factor: second.baseline}
            squares = [
                self._scores([base, changed, base.at(without), changed.at(without)])
                for base, changed in first.pairs
                if base[second.factor] == second.level
            ]
            on_one_text = [sides for sides in squares if len({side.text for side in sides}) == 1]
            found, _ = self._estimate(on_one_text, (-1, 1, 1, -1))
            if found.seeds:
                yield Interaction(first, second, found)

    def _scores(self, arms: Iterable[ArmId]) -> list[ArmScores]:
        """Return the arms' scores, or an empty list unless all of them have run."""
        try:
            return [self.arms[arm] for arm in arms]
        except KeyError:
            return []

    def _contrast(
        self, factor: str, baseline: Any, level: Any, wanted: list[Pair], by: str | None = None, at: Any = None
    ) -> Contrast:
        matched = list(filter(self._scores, wanted))
        pairs = [(base, changed) for base, changed in matched if self.arms[base].text == self.arms[changed].text]
        sides = list(map(self._scores, pairs))
        found, covers_text = self._estimate(sides, (-1, 1))
        return Contrast(
            factor=factor,
            baseline=baseline,
            level=level,
            by=by,
            at=at,
            pairs=pairs,
            other_text=len(sides) < len(matched),
            estimate=found,
            unscored=any(side.unscored for pair in sides for side in pair),
            losses=[loss for pair in sides for loss in _losses(*pair)],
            paired_seeds={seed for base, changed in sides for seed in base.by_seed.keys() & changed.by_seed.keys()},
            replicated=any(side.is_replicated for pair in sides for side in pair),
            flaw=self._flaw(pairs, found),
            covers_text=covers_text,
            sign=sides[0][0].sign if sides else 1,
        )

    def _flaw(self, pairs: Sequence[Pair], found: Estimate) -> str:
        if found.seeds == 2 and found.difference and not found.half_width:
            return "both seeds gave the very same difference, which a coarse score can do by chance; run 3 or more"
        if any(base in self.arms[changed].unequal_text for base, changed in pairs):
            return "with its tokenizer it read another amount of text; repeat the sweep, with one budget for both"
        return next(filter(None, (self.arms[arm].flaw for pair in pairs for arm in pair)), "")

    def _estimate(self, compared: Sequence[Sides], signs: Sequence[int]) -> tuple[Estimate, bool]:
        """Estimate the signed sum of the sides, and say whether the interval allows for the validation text.

        Runs of one seed share their starting weights and batches, so together they are one observation.
        """
        matches = [(sides, seeds) for sides in compared if (seeds := set.intersection(*(s.finished for s in sides)))]
        by_seed = defaultdict(list)
        block_counts = set()
        for sides, seeds in matches:
            for seed in seeds:
                by_seed[seed].append(sum(sign * side.by_seed[seed] for sign, side in zip(signs, sides, strict=True)))
                block_counts |= {len(side.by_block.get(seed, ())) for side in sides}
        differences = [fmean(by_seed[seed]) for seed in sorted(by_seed)]
        covers_text = len(block_counts) == 1 and block_counts != {0}
        of_text = _text_error(matches, signs) if covers_text else NO_ERROR
        of_setup = math.hypot(_timing_error(matches, signs), _search_error(matches))
        return estimate(differences, of_setup, self.analyses, of_text), covers_text


def with_moderated_variances(contrasts: Sequence[Contrast]) -> list[Contrast]:
    """Variances are pooled only where they should be alike: at one level of `by`, and averaged over as many pairs."""
    groups = defaultdict(list)
    for index, contrast in enumerate(contrasts):
        groups[ArmId({contrast.by or "": contrast.at}), len(contrast.pairs)].append(index)
    moderated = list(contrasts)
    for group in groups.values():
        for index, found in zip(group, moderate([contrasts[i].estimate for i in group]), strict=True):
            moderated[index] = replace(contrasts[index], estimate=found)
    return moderated


def _text_error(matches: Matches, signs: Sequence[int]) -> StandardDeviation:
    """An average over several texts gets the error of each, and the fewest degrees of freedom."""
    errors = []
    for text in {sides[0].text for sides, _ in matches}:
        on_text = [(sides, seeds) for sides, seeds in matches if sides[0].text == text]
        by_seed = defaultdict(list)
        for sides, seeds in on_text:
            for seed in sorted(seeds):
                by_seed[seed].append(np.dot(signs, [side.by_block[seed] for side in sides]))
        differences = np.array([np.mean(rows, axis=0) for rows in by_seed.values()]) * len(on_text) / len(matches)
        sizes = next(sides[0].block_bytes for sides, _ in on_text)
        errors.append(text_error(differences, np.array(sizes)))
    return StandardDeviation(math.hypot(*(error.sd for error in errors)), min(error.df for error in errors))


def _timing_error(matches: Matches, signs: Sequence[int]) -> float:
    """Return the standard error that timed budgets add, in bits per byte, by the delta method.

    A timing that both sides share cancels, and one that several pairs share does not shrink.
    """
    weights: dict[tuple[str | ArmId, str | None], float] = defaultdict(float)
    for sides, _ in matches:
        timed = [(sign, side.timed) for sign, side in zip(signs, sides, strict=True) if side.timed]
        apart = len({budget.scale for _, budget in timed if budget.scale}) > 1
        for sign, budget in timed:
            error = max(budget.error, UNRECORDED_ERROR) if apart else budget.error
            weights[budget.key, budget.scale] += sign * error * max(each.slope for _, each in timed) / len(matches)
    return math.hypot(*weights.values())


def _search_error(matches: Matches) -> float:
    """By chance, one tuned arm had the better search, on every seed alike. Against an untuned arm, that is a gain."""
    errors = [side.search_error for sides, _ in matches if all(s.search_error for s in sides) for side in sides]
    return math.hypot(*errors) / max(1, len(matches))


def _losses(base: ArmScores, changed: ArmScores) -> Iterator[LostRun]:
    for side, arm, partner in ("level", changed, base), ("baseline", base, changed):
        for seed in sorted(arm.by_seed.keys() - arm.finished):
            ending = "crashed" if seed in arm.crashed else "diverged"
            yield LostRun(side, seed, ending, partner.by_seed.get(seed) == math.inf)
