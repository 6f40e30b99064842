"""Paired differences between arms, from each arm's score on each seed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from lm.reporting.collecting.factors import Cell, Factor, level_name, owner
from lm.reporting.statistics.t_test import Estimate, estimate

Pair = tuple[Cell, Cell]  # two arms that differ in one factor alone, the baseline's first


@dataclass(frozen=True)
class TimedBudget:
    """An arm whose steps came from a timing trained a little too long or too short, on every seed alike."""

    key: str  # arms with the same key share the timing
    error: float  # the standard error of log(steps)
    slope: float  # the bits per byte that one unit of log(steps) is worth


@dataclass(frozen=True)
class Scores:
    text: str  # the fingerprint of what they were scored on
    by_seed: Mapping[int, float]  # bits per byte; infinite where the run diverged or crashed
    timed: TimedBudget | None = None
    crashes: Mapping[int, str] = field(default_factory=dict)  # by seed: the message
    unscored: bool = False  # some runs are missing, for want of a score on the tokens that all arms train on


@dataclass(frozen=True)
class Loss:
    """A run that has no score."""

    seed: int
    crash: str | None  # the message; None where it diverged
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
    level_losses: list[Loss]
    baseline_losses: list[Loss]
    paired_seeds: set[int]  # lost or not
    replicated: bool  # false if every seed gave the very same scores

    @property
    def name(self) -> str:
        return level_name(self.factor, self.level)

    @property
    def cells(self) -> set[Cell]:
        return {cell for pair in self.pairs for cell in pair}

    @property
    def level_lost(self) -> set[int]:
        """The seeds on which a run diverged or crashed, and its partner did not."""
        return {loss.seed for loss in self.level_losses if not loss.shared}

    @property
    def baseline_lost(self) -> set[int]:
        return {loss.seed for loss in self.baseline_losses if not loss.shared}


@dataclass(frozen=True)
class Interaction:
    """How much one effect changes when the other is applied too."""

    first: Contrast
    second: Contrast
    estimate: Estimate


@dataclass(frozen=True)
class Grid:
    """The scores at one look, and the comparisons that they allow."""

    factors: Sequence[Factor]
    arms: Mapping[Cell, Scores]
    looks: int = 1  # how many the intervals and p-values pay for

    def contrasts(self) -> list[Contrast]:
        found = []
        for axis, factor in enumerate(self.factors):
            matched = defaultdict(list)
            for cell in self.arms:
                if (base := _at(cell, axis, factor.levels[0])) in self.arms:
                    matched[cell[axis]].append((base, cell))
            found += [
                self._contrast(factor.name, factor.levels[0], level, matched[level]) for level in factor.levels[1:]
            ]
        return found

    def split(self, whole: Contrast, by: Factor) -> list[Contrast]:
        """The same comparison at each level of another factor."""
        axis, matched = self.factors.index(by), defaultdict(list)
        for pair in whole.pairs:
            if owner(by.name) != whole.factor:
                matched[pair[0][axis]].append(pair)
                continue
            # An idea that is off stands in at every level of its option.
            for level in by.levels:
                base, changed = (_at(cell, axis, level) for cell in pair)
                moved = (pair[0], changed) if whole.level else (base, pair[1])
                matched[level] += [moved] * all(cell in self.arms for cell in moved)
        return [self._contrast(whole.factor, whole.baseline, whole.level, matched[at], by.name, at) for at in by.levels]

    def interactions(self, contrasts: Sequence[Contrast]) -> Iterator[Interaction]:
        of = {factor.name: [each for each in contrasts if each.factor == factor.name] for factor in self.factors}
        for (_, one), (axis, other) in combinations(enumerate(self.factors), 2):
            for first in of[one.name]:
                squares: dict[Any, list[Sequence[Cell]]] = defaultdict(list)
                for base, changed in first.pairs:
                    square = base, changed, _at(base, axis, other.levels[0]), _at(changed, axis, other.levels[0])
                    squares[base[axis]] += [square] * self._comparable(square)
                for second in of[other.name]:
                    found = self._average_within_seeds(squares[second.level], (-1, 1, 1, -1))
                    if found.seeds:
                        yield Interaction(first, second, found)

    def _contrast(
        self, factor: str, baseline: Any, level: Any, matched: list[Pair], by: str | None = None, at: Any = None
    ) -> Contrast:
        pairs = [pair for pair in matched if self._comparable(pair)]
        scores = [(self.arms[base].by_seed, self.arms[changed].by_seed) for base, changed in pairs]
        sides = [(self.arms[base], self.arms[changed]) for base, changed in pairs]
        return Contrast(
            *(factor, baseline, level, by, at, pairs),
            other_text=len(pairs) < len(matched),
            estimate=self._average_within_seeds(pairs, (-1, 1)),
            unscored=any(side.unscored for pair in sides for side in pair),
            level_losses=[loss for base, changed in sides for loss in _losses(changed, base)],
            baseline_losses=[loss for base, changed in sides for loss in _losses(base, changed)],
            paired_seeds={seed for base, changed in scores for seed in base.keys() & changed.keys()},
            replicated=any(len(set(side.values()) - {math.inf}) > 1 for pair in scores for side in pair),
        )

    def _average_within_seeds(self, matches: Sequence[Sequence[Cell]], signs: Sequence[int]) -> Estimate:
        """Runs of one seed share their starting weights and batches, so together they are one observation."""
        by_seed, counted = defaultdict(list), []
        for cells in matches:
            sides, finished = [self.arms[cell] for cell in cells], False
            for seed in sides[0].by_seed:
                scores = [side.by_seed.get(seed, math.inf) for side in sides]
                if math.inf not in scores:
                    by_seed[seed].append(sum(sign * score for sign, score in zip(signs, scores, strict=True)))
                    finished = True
            counted += [sides] * finished
        differences = [sum(by_seed[seed]) / len(by_seed[seed]) for seed in sorted(by_seed)]
        return estimate(differences, _timing_error(counted, signs), self.looks)

    def _comparable(self, cells: Sequence[Cell]) -> bool:
        return all(cell in self.arms for cell in cells) and len({self.arms[cell].text for cell in cells}) == 1


def _timing_error(matches: Sequence[Sequence[Scores]], signs: Sequence[int]) -> float:
    """In bits per byte. A timing that both sides share cancels, and one that several pairs share does not shrink."""
    weights: dict[str, float] = defaultdict(float)
    for sides in matches:
        timed = [(sign, side.timed) for sign, side in zip(signs, sides, strict=True) if side.timed]
        for sign, budget in timed:
            weights[budget.key] += sign * budget.error * max(each.slope for _, each in timed) / len(matches)
    return math.hypot(*weights.values())


def _at(cell: Cell, axis: int, level: Any) -> Cell:
    return (*cell[:axis], level, *cell[axis + 1 :])


def _losses(side: Scores, partner: Scores) -> list[Loss]:
    seeds = [seed for seed, score in side.by_seed.items() if score == math.inf]
    return [Loss(seed, side.crashes.get(seed), partner.by_seed.get(seed) == math.inf) for seed in seeds]
