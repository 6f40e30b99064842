"""The baseline at several budgets, and which of these ladders each arm is measured against."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from lm.reporting.arms import Arm, best
from lm.reporting.factors import Cell
from lm.reporting.runs import Run
from lm.reporting.selection import Selection


@dataclass(frozen=True, eq=False)
class Ladder:
    rungs: dict[float, Arm]  # by the multiple of the baseline's budget, the lowest first

    @property
    def baseline(self) -> Arm:
        return self.rungs[1]


def find_ladders(selection: Selection, arms: Mapping[Cell, Arm]) -> dict[Cell, Ladder]:
    """The ladder of each arm that has one."""
    ladders = _gather(selection, arms)
    if not ladders:
        return {}
    names = list(ladders[0].baseline.levels)
    splitting = [
        name
        for name in names
        if name == selection.record.question.by or len({ladder.baseline.levels[name] for ladder in ladders}) > 1
    ]

    def place(arm: Arm) -> tuple[object, ...]:
        return arm.text, *(arm.levels[name] for name in splitting)

    placed = {place(ladder.baseline): ladder for ladder in ladders}
    return {cell: placed[place(arm)] for cell, arm in arms.items() if place(arm) in placed}


def _gather(selection: Selection, arms: Mapping[Cell, Arm]) -> list[Ladder]:
    runs: dict[Cell, dict[float, dict[Cell, list[Run]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for rung in selection.rungs:
        cell = tuple(level for name, level in rung.levels.items() if name not in selection.tuned)
        runs[cell][rung.multiple][tuple(rung.levels[name] for name in selection.tuned)].append(rung.run)
    ladders = []
    for cell, baseline in arms.items():
        rungs = {1.0: baseline}
        for multiple, tried in runs.get(cell, {}).items():
            # A longer run may want another tuned level, and holding it to the short one's would flatter its rivals.
            rungs[multiple] = best(
                [
                    replace(baseline, tuned=dict(zip(selection.tuned, levels, strict=True)), runs=found)
                    for levels, found in tried.items()
                ]
            )
        if len(rungs) > 1:
            ladders.append(Ladder(dict(sorted(rungs.items()))))
    return ladders
