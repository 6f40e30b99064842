"""Which setting beats which. This is decided here and nowhere else.

A later setting beats an earlier one, and they come in the order of `Rank`. An experiment comes after those that it
builds on. A group's option stands below every plain value, except that an option chosen by an axis, an arm or the
command line beats an experiment's plain values for the keys that it sets.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import Any

from lm.config.keys import OPEN_SECTIONS, OPTIMIZER_OPTIONS, TARGET_SECTIONS
from lm.keys import AUTO, is_option_of, owner, within
from lm.plugins.decorators import BUILT_IN_SCHEDULES
from lm.schema import BUDGET_KEYS


class Rank(IntEnum):
    DEFAULT_OPTION = 0
    STARTING_MODEL = 1  # train.init_from
    CHOSEN_OPTION = 2
    EXPERIMENT = 3  # or a stored config
    AXIS = 4
    ARM = 5
    COMMAND_LINE = 6


@dataclass(frozen=True, eq=False)
class Source:
    """Where a setting comes from."""

    name: str
    rank: Rank
    file: Path | None = None
    stored: bool = False  # it came with a run or a model, so its plug-ins run only in order to train
    complete: bool = False  # it lists every key, whether or not anyone set it
    is_default: bool = False  # its values are lm's, and not the user's

    @property
    def is_option(self) -> bool:
        return self.rank in (Rank.DEFAULT_OPTION, Rank.CHOSEN_OPTION)

    @property
    def where(self) -> str:
        """For the middle of a message."""
        return "" if self.rank == Rank.COMMAND_LINE else f" in {self.name}"


REMOVE: Any = type("Remove", (), {"__repr__": lambda self: "~"})()  # the value of `~key`


@dataclass(frozen=True, eq=False)
class Setting:
    """One `key=value`, or `key=a,b`, from the command line or a file."""

    key: str
    levels: list[Any]  # more than one makes the key an axis of a sweep
    source: Source
    pinned: int | None = None  # the level that one job has

    @property
    def value(self) -> Any:
        return self.levels[self.pinned or 0] if self.levels else None

    @property
    def swept(self) -> bool:
        return len(self.levels) > 1

    @property
    def removes(self) -> bool:
        is_entry = within(self.key, *TARGET_SECTIONS) and self.key == owner(self.key)
        return self.value is REMOVE or (is_entry and not self.swept and self.value in (None, False))

    @property
    def is_budget(self) -> bool:
        return self.key in BUDGET_KEYS and bool(any(self.levels) if self.pinned is None else self.value)


Winners = dict[str, Setting]  # by key, the weakest first


def is_given(winners: Winners, key: str) -> bool:
    return key in winners and not winners[key].source.is_default


def settings_from(values: Mapping[str, Any], source: Source) -> list[Setting]:
    return [Setting(key, [value], source) for key, value in values.items()]


def latest(settings: Sequence[Setting], key: str) -> Setting | None:
    """For the few keys that say what else there is to read, before there is anything to stack."""
    for setting in reversed(settings):
        if setting.key == key or (setting.removes and within(key, setting.key)):
            return None if setting.removes else setting
    return None


def stack(settings: Iterable[Setting]) -> Winners:
    winners: Winners = {}
    for setting in settings:
        for key in displaced_by(setting, winners):
            del winners[key]
        if setting.removes:
            continue
        winners.pop(setting.key, None)
        winners[setting.key] = setting
        if is_option_of(setting.key, "ideas") and _turns_on(setting, winners.get(idea := owner(setting.key))):
            winners[idea] = Setting(idea, [True], setting.source)
    return winners


def displaced_by(setting: Setting, winners: Winners) -> list[str]:
    """The keys that go when this setting comes."""
    if setting.removes:
        gone = [key for key, earlier in winners.items() if _is_removed(earlier, setting.key)]
        lost_budget = any(winners[key].is_budget for key in gone)
        return [key for key in winners if key in gone or (lost_budget and key in BUDGET_KEYS)]
    if setting.is_budget:
        return [key for key in BUDGET_KEYS if key in winners and winners[key].source is not setting.source]
    if setting.key in TARGET_SECTIONS:  # a stored config does not say which of its entries came from the group
        return [key for key, earlier in winners.items() if within(key, setting.key) and earlier.source.complete]
    return []


def _is_removed(earlier: Setting, key: str) -> bool:
    """A preset's value is the default that `~key` goes back to, but an idea or a callback in one can be removed."""
    if earlier.source.is_option and not within(earlier.key, *OPEN_SECTIONS):
        return False
    return earlier.key == key or within(earlier.key, key)


def _turns_on(option: Setting, switch: Setting | None) -> bool:
    """An option turns its idea on, unless the idea is being swept, or is switched off right beside it."""
    return switch is None or not (switch.swept or switch.source is option.source)


def pin(settings: Iterable[Setting], indices: Mapping[Setting, int]) -> list[Setting]:
    """As one job of a sweep sees them."""
    return [replace(setting, pinned=indices.get(setting, 0)) if setting.swept else setting for setting in settings]


def without_auto(settings: Iterable[Setting], key: str) -> list[Setting]:
    """Leaves the key at the value that it would have had."""
    return [s for s in settings if s.key != key or not (s.swept or s.value == AUTO)]


def over_options(given: list[Setting], below: list[Setting], claimed: set[str]) -> Winners:
    """`below` is what the options and the starting model set; `claimed`, the keys where they beat an experiment."""
    if claimed.intersection(BUDGET_KEYS):
        claimed = claimed.union(BUDGET_KEYS)
    beaten = {key for key in claimed if (last := latest(given, key)) and last.source.rank == Rank.EXPERIMENT}
    winners = stack([*sorted(below, key=lambda s: s.source.rank), *(s for s in given if s.key not in beaten)])
    # An optimizer's options go with it when another one is chosen.
    final = {key: winners[key].value for key in ("optim", "optim.name") if key in winners}
    outvoted = {s.source for s in given if s.key in final and s.value != final[s.key] and not s.removes}
    outvoted -= {winners[key].source for key in final}
    if (schedule := winners.get("optim.schedule")) and schedule.value not in BUILT_IN_SCHEDULES:  # they may be its own
        outvoted.discard(schedule.source)
    return {key: s for key, s in winners.items() if not (within(key, OPTIMIZER_OPTIONS) and s.source in outvoted)}
