"""Candidates that were judged one after another, by the same seeds and text. The best has a selection bias."""

from collections.abc import Mapping
from dataclasses import dataclass

from lm.keys import owner, within
from lm.reporting.collecting.arms import Arm
from lm.reporting.collecting.selection import Selection
from lm.schema import BUDGET_KEYS
from lm.storage.arm_id import ArmId


@dataclass(frozen=True)
class Tries:
    """What has been tried against the baseline."""

    count: int
    factors: list[str]  # those that tell the tries apart; none where one command asked for them all

    @property
    def in_turn(self) -> bool:
        return bool(self.factors)

    def baseline_of(self, arm: Arm, arms: Mapping[ArmId, Arm]) -> Arm:
        """Under the same conditions, such as the budget. It is the arm itself if that is a baseline."""
        conditions = arm.text, arm.levels.without(*self.factors)
        return next(each for each in arms.values() if (each.text, each.levels.without(*self.factors)) == conditions)


def count_tries(selection: Selection, arms: Mapping[ArmId, Arm], by: str | None) -> Tries:
    names = [factor.name for factor in selection.compared]
    extended = names if _began_apart(selection, arms) else selection.record.extended
    changed = [name for name in extended if name not in (by, *BUDGET_KEYS)]
    changed += [version.factor for version in selection.versions]
    ideas = [owner(name) for name in changed if within(name, "ideas")]  # each goes with its options
    tried = [name for name in names if name in changed or owner(name) in ideas]
    count = len({tuple(levels[name] for name in tried) for levels in arms}) - 1
    if tried and (count > 1 or selection.versions):
        return Tries(count, tried)
    return Tries(max(0, len(arms) - 1), [])


def _began_apart(selection: Selection, arms: Mapping[ArmId, Arm]) -> bool:
    """Whether commands that sweep.json does not know of brought some of the arms."""
    planned = {job.folder for job in selection.record.jobs}
    rivals = list(arms.values())[1:]
    commands = {min(arm.runs, key=lambda run: run.created).manifest.command for arm in rivals}
    return len(commands) > 1 and any(all(run.name not in planned for run in arm.runs) for arm in rivals)
