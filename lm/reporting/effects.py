"""Main effects with their verdicts, and two-way interactions, from each arm's score on each seed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from statistics import fmean
from typing import Any, Literal

from lm.reporting.factors import Cell, Factor, level_name
from lm.reporting.statistics import ALPHA, MOST_SEEDS, Estimate, estimate, holm, seeds_needed

Verdict = Literal["helps", "hurts", "cannot tell"]


@dataclass(frozen=True)
class Scores:
    text: str  # the fingerprint of what they were scored on
    by_seed: Mapping[int, float]  # bits per byte; infinite where the run diverged


@dataclass(frozen=True)
class Contrast:
    """One level of a factor against its baseline."""

    factor: str
    baseline: Any
    level: Any
    pairs: list[tuple[Cell, Cell]]  # the arms that differ in nothing else, the baseline's first
    other_text: bool  # some such arms were scored on different text, and are not in `pairs`
    estimate: Estimate  # from the pairs of runs that both finished
    level_diverged: list[int]  # the seed of each run that diverged where its partner did not
    baseline_diverged: list[int]
    both_diverged: list[int]
    paired_seeds: set[int]  # diverged or not
    replicated: bool  # false if every seed gave the very same scores

    @property
    def name(self) -> str:
        return level_name(self.factor, self.level)


@dataclass(frozen=True)
class Effect(Contrast):
    p_adjusted: float | None
    verdict: Verdict
    seeds_needed: int | None
    note: str


@dataclass(frozen=True)
class Interaction:
    """How much one effect changes when the other is applied too."""

    first: Effect
    second: Effect
    estimate: Estimate


def main_effects(factors: Sequence[Factor], arms: Mapping[Cell, Scores]) -> list[Effect]:
    contrasts = [
        _contrast(factor, axis, level, arms) for axis, factor in enumerate(factors) for level in factor.levels[1:]
    ]
    tested = {index: c.estimate.p for index, c in enumerate(contrasts) if c.estimate.p is not None and c.replicated}
    adjusted = dict(zip(tested, holm(list(tested.values())), strict=True))
    return [_judge(contrast, adjusted.get(index), len(tested)) for index, contrast in enumerate(contrasts)]


def interactions(
    factors: Sequence[Factor], arms: Mapping[Cell, Scores], effects: Sequence[Effect]
) -> Iterator[Interaction]:
    axes = {factor.name: axis for axis, factor in enumerate(factors)}
    for first, second in combinations(effects, 2):
        if first.factor == second.factor:
            continue
        axis = axes[second.factor]
        squares = [
            (_at(base, axis, second.level), _at(changed, axis, second.level), base, changed)
            for base, changed in first.pairs
            if base[axis] == second.baseline
        ]
        whole = [square for square in squares if _comparable(square, arms)]
        found = _average_within_seeds(whole, (-1, 1, 1, -1), arms)
        if found.seeds:
            yield Interaction(first, second, found)


def _contrast(factor: Factor, axis: int, level: Any, arms: Mapping[Cell, Scores]) -> Contrast:
    baseline = factor.levels[0]
    matched = [(cell, _at(cell, axis, level)) for cell in arms if cell[axis] == baseline]
    matched = [pair for pair in matched if pair[1] in arms]
    pairs = [pair for pair in matched if _comparable(pair, arms)]
    scores = [(arms[base].by_seed, arms[changed].by_seed) for base, changed in pairs]
    diverged = [(_diverged(base), _diverged(changed)) for base, changed in scores]
    return Contrast(
        factor.name,
        baseline,
        level,
        pairs,
        other_text=len(pairs) < len(matched),
        estimate=_average_within_seeds(pairs, (-1, 1), arms),
        level_diverged=[seed for base, changed in diverged for seed in changed - base],
        baseline_diverged=[seed for base, changed in diverged for seed in base - changed],
        both_diverged=[seed for base, changed in diverged for seed in base & changed],
        paired_seeds={seed for base, changed in scores for seed in base.keys() & changed.keys()},
        replicated=any(len(set(side.values()) - {math.inf}) > 1 for pair in scores for side in pair),
    )


def _average_within_seeds(
    matches: Sequence[Sequence[Cell]], signs: Sequence[int], arms: Mapping[Cell, Scores]
) -> Estimate:
    """Runs of one seed share their starting weights and batches, so together they are one observation."""
    by_seed = defaultdict(list)
    seeds = {seed for cells in matches for seed in arms[cells[0]].by_seed}
    for cells, seed in product(matches, seeds):
        scores = [arms[cell].by_seed.get(seed, math.inf) for cell in cells]
        if math.inf not in scores:
            by_seed[seed].append(sum(sign * score for sign, score in zip(signs, scores, strict=True)))
    return estimate([fmean(by_seed[seed]) for seed in sorted(by_seed)])


def _judge(contrast: Contrast, p_adjusted: float | None, tests: int) -> Effect:
    # Each piece of evidence names a side. A verdict needs a decisive one, and none for the other side.
    decisive: set[Verdict] = set()
    if p_adjusted is not None and p_adjusted < ALPHA:
        decisive.add("helps" if (contrast.estimate.difference or 0) < 0 else "hurts")
    evidence = set(decisive)
    divergence: dict[Verdict, list[int]] = {"hurts": contrast.level_diverged, "helps": contrast.baseline_diverged}
    for side, seeds in divergence.items():
        if seeds:
            evidence.add(side)
        if len(contrast.paired_seeds) > 1 and contrast.paired_seeds <= set(seeds):
            decisive.add(side)
    verdict: Verdict = decisive.pop() if decisive and len(evidence) == 1 else "cannot tell"

    needed, notes = None, [_divergence_note(contrast)]
    if verdict == "cannot tell" and not evidence:
        needed = seeds_needed(contrast.estimate, tests) if p_adjusted is not None else None
        notes.append(_why_undecided(contrast, needed))
    note = "; ".join(filter(None, notes))
    return Effect(**vars(contrast), p_adjusted=p_adjusted, verdict=verdict, seeds_needed=needed, note=note)


def _divergence_note(contrast: Contrast) -> str:
    sides = {
        "it": contrast.level_diverged,
        "the baseline": contrast.baseline_diverged,
        "both": contrast.both_diverged,
    }
    total = len(contrast.paired_seeds.union(*sides.values()))
    parts = [f"{side} diverged on {len(set(seeds))} of {total} seeds" for side, seeds in sides.items() if seeds]
    if parts and contrast.estimate.seeds:
        parts.append("the difference covers only pairs that finished")
    return "; ".join(parts)


def _why_undecided(contrast: Contrast, needed: int | None) -> str:
    found = contrast.estimate
    if not contrast.pairs:
        return "scored on different text" if contrast.other_text else "no two arms with results differ in this alone"
    if found.seeds == 0:
        return "no seed finished on both sides"
    if found.seeds == 1:
        return "one seed never gives a verdict; run 3 or more"
    if not contrast.replicated:
        return "every seed gave the same scores, so they count as one"
    if found.spread == 0:
        return "no difference on any seed"
    return f"about {needed} seeds would tell" if needed else f"it would take over {MOST_SEEDS} seeds to tell"


def _at(cell: Cell, axis: int, level: Any) -> Cell:
    return (*cell[:axis], level, *cell[axis + 1 :])


def _comparable(cells: Sequence[Cell], arms: Mapping[Cell, Scores]) -> bool:
    return all(cell in arms for cell in cells) and len({arms[cell].text for cell in cells}) == 1


def _diverged(scores: Mapping[int, float]) -> set[int]:
    return {seed for seed, score in scores.items() if score == math.inf}
