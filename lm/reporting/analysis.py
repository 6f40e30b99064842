"""The Report: everything that was found, from which every output is drawn."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lm.reporting.arms import Arm, best, gather_trials
from lm.reporting.effects import Effect, Interaction, Scores, interactions, main_effects
from lm.reporting.factors import Cell, Factor
from lm.reporting.runs import DAMAGE, Run
from lm.reporting.selection import Entry, select_runs
from lm.reporting.statistics import Estimate, estimate

Curve = list[tuple[float, float, float]]


@dataclass(frozen=True)
class Report:
    folder: Path
    factors: list[Factor]  # tuned ones included
    tuned: list[str]
    entries: list[Entry]
    trials: dict[Cell, list[Arm]]  # each arm at every tuned level
    arms: dict[Cell, Arm]  # each arm at its best one
    effects: list[Effect]
    interactions: list[Interaction]

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @cached_property
    def texts(self) -> list[str]:
        """The validation texts, the one with the most runs first."""
        runs = Counter(run.text for arm in self.arms.values() for run in arm.runs)
        return [text for text, _ in runs.most_common()]

    @cached_property
    def best_arm(self) -> Arm | None:
        """On the main text. An arm that diverged on any seed cannot win."""
        rivals = [arm for arm in self.arms.values() if arm.text == self.texts[0] and not arm.diverged]
        return best(rivals) if rivals else None

    @property
    def winner(self) -> Run | None:
        return min(self.best_arm.runs, key=lambda run: run.score) if self.best_arm else None

    @cached_property
    def curves(self) -> dict[Run, Curve | None]:
        """None where the metrics cannot be read."""
        return {run: _curve(run) for arm in self.arms.values() for run in arm.runs}

    def paired_runs(self, effect: Effect) -> list[tuple[Run, Run]]:
        return [
            (base, changed)
            for base_cell, changed_cell in effect.pairs
            for base in self.arms[base_cell].runs
            for changed in self.arms[changed_cell].runs
            if base.seed == changed.seed
        ]

    def changes(self, effect: Effect) -> dict[str, tuple[Any, Any]]:
        """The keys, other than the factor itself and the tuned ones, that differ between its paired runs."""
        return {
            key: (base.config.get(key), changed.config.get(key))
            for base, changed in reversed(self.paired_runs(effect))
            for key in base.identity | changed.identity
            if base.config.get(key) != changed.config.get(key) and key not in (effect.factor, *self.tuned)
        }

    def price(self, effect: Effect, measure: str) -> Estimate:
        """The relative change in one field of the result, over the paired runs."""
        pairs = [[getattr(run.result, measure, 0) for run in pair] for pair in self.paired_runs(effect)]
        return estimate([changed / base - 1 for base, changed in pairs if 0 < base * changed < math.inf])


def analyse(
    folder: Path, *, planned_only: bool = False, tuned: Sequence[str] = (), baselines: Sequence[str] = ()
) -> Report:
    """Read the runs and compare them. Writes nothing."""
    selection = select_runs(folder, planned_only, tuned, baselines)
    trials = gather_trials(selection)
    arms = {cell: best(tried) for cell, tried in trials.items()}
    compared = [factor for factor in selection.factors if factor.name not in selection.tuned]
    scores = {cell: Scores(arm.text, {run.seed: run.score for run in arm.runs}) for cell, arm in arms.items()}
    effects = main_effects(compared, scores)
    crossed = list(interactions(compared, scores, effects))
    return Report(folder, selection.factors, selection.tuned, selection.entries, trials, arms, effects, crossed)


def _curve(run: Run) -> Curve | None:
    try:
        return run.curve()
    except DAMAGE:
        return None
