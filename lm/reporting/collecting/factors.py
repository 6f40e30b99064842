"""Working out what varies between runs, and each run's level of it."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lm.console import one_line
from lm.errors import UserError
from lm.keys import as_typed, hashable, is_option_of
from lm.reporting.collecting.stored_runs import SWITCHES, StoredRun
from lm.storage.arm_id import ARM, ArmId
from lm.storage.folder import GROUPS

DEFAULT = "default"  # the level of a key that is left at what its group or named arm gives it

PerRun = list[Any]  # one factor's level in each run


@dataclass(frozen=True)
class Factor:
    """Something that varies between the runs."""

    name: str  # a config key, a group or ARM
    levels: tuple[Any, ...]  # the baseline first


def is_bundle(name: str) -> bool:
    """Whether the factor sets several keys at once, as a group or a named arm does."""
    return "." not in name


def is_number(level: Any) -> bool:
    return isinstance(level, int | float) and not isinstance(level, bool)


def level_name(factor: str, level: Any) -> str:
    """As --baseline takes it."""
    return one_line(as_typed(level) if factor == ARM else f"{factor}={as_typed(level)}")


def find_factors(
    runs: Sequence[StoredRun], plan: Mapping[StoredRun, ArmId], axes: Mapping[str, list[Any]], tuned: Collection[str]
) -> tuple[list[Factor], dict[StoredRun, ArmId]]:
    """The declared axes, then whatever else tells the runs apart; and each run's levels."""
    runs = sorted(runs, key=lambda run: run not in plan)
    originals, planned_as = _stand_ins(runs, plan, axes)
    names = _arm_names(runs, plan, axes)

    def read(run: StoredRun, name: str) -> Any:
        if name == ARM:
            return names.get(run)
        return hashable(run.manifest.choices.get(name)) if is_bundle(name) else run.setting(name)

    axes = {name: _used_levels(name, levels, originals) for name, levels in axes.items()}
    columns = {}
    for name, declared in axes.items():
        column = [hashable(arm.get(name, read(run, name))) for run, arm in zip(originals, planned_as, strict=True)]
        columns[name] = _seated(name, column, originals, declared)

    keys = list(dict.fromkeys(key for run in runs for key in run.identity))
    keys.sort(key=lambda key: is_option_of(key, *SWITCHES))  # an idea or a callback comes before its options
    for name in dict.fromkeys([*tuned, ARM, *GROUPS, "callbacks", *keys]):
        column = _seated(name, [read(run, name) for run in originals], originals, ())
        if name in columns or len(set(column)) < 2:
            continue
        if name in tuned:
            columns[name] = column
            continue
        # A key that the sweep holds constant cannot follow from a key that it varies.
        swept = len(set(column[: len(plan)])) > 1
        leaders = [columns[other] for other in columns if is_bundle(other) or (swept and other in axes)]
        remainder = _beyond(column, leaders)
        if remainder and not any(_in_step(remainder, other) for other in columns.values()):
            columns[name] = remainder

    factors = [Factor(name, _order(column, axes.get(name) or column[: len(plan)])) for name, column in columns.items()]
    factors = [factor for factor in factors if len(factor.levels) > 1]
    return factors, {run: ArmId({f.name: columns[f.name][row] for f in factors}) for row, run in enumerate(runs)}


def with_baseline(factors: Sequence[Factor], choice: str) -> list[Factor]:
    """The same factors, with the level that `choice` names put first in its own."""
    choices = {level_name(factor.name, level): (factor, level) for factor in factors for level in factor.levels}
    if choice not in choices:
        cure = f"Choose from: {', '.join(choices)}." if choices else "Nothing varies between the runs."
        raise UserError(f"--baseline {choice} is not a level of any factor. {cure}")
    chosen, level = choices[choice]
    moved = Factor(chosen.name, tuple(dict.fromkeys([level, *chosen.levels])))
    return [moved if factor is chosen else factor for factor in factors]


def _stand_ins(
    runs: Sequence[StoredRun], plan: Mapping[StoredRun, ArmId], axes: Collection[str]
) -> tuple[list[StoredRun], list[ArmId]]:
    """For each run, the first run of the same arm, and the levels that the sweep gives that arm, if any.

    The same settings are the same arm, however the command line spelled them. So are a sweep's jobs of the same
    levels, even if one was first trained from a copy of the text elsewhere.
    """
    signatures = {run: run.signature(axes) for run in runs}
    first_signed = {signatures[run]: run for run in reversed(runs)}
    first_planned = {plan[run]: run for run in reversed(runs) if run in plan}
    twins: dict[Hashable, dict[ArmId, StoredRun]] = defaultdict(dict)
    for run in runs[: len(plan)]:
        twins[signatures[run]][plan[run]] = run
    originals = [first_signed[signatures[first_planned[plan[run]] if run in plan else run]] for run in runs]
    return originals, [plan[run] if run in plan else _nearest(run, twins[signatures[run]]) for run in runs]


def _nearest(run: StoredRun, twins: Mapping[ArmId, StoredRun]) -> ArmId:
    """Named arms can share their settings, differing only in how they are carried out."""

    def likeness(arm: ArmId) -> tuple[bool, int]:
        return arm.get(ARM) == run.manifest.arm, len(twins[arm].config.items() & run.config.items())

    return max(twins, key=likeness, default=ArmId())


def _arm_names(
    runs: Sequence[StoredRun], plan: Mapping[StoredRun, ArmId], axes: Collection[str]
) -> dict[StoredRun, Any]:
    """A name means something only in its own sweep. Another's run joins the nearest arm, and its keys tell the rest."""
    named = [run for run in runs if run.manifest.arm and run not in plan]
    if (plan and axes and ARM not in axes) or not (named or ARM in axes):
        return {}
    names = {run: arm[ARM] for run, arm in plan.items() if ARM in arm}
    commands = defaultdict(list)
    for run in named:
        commands[run.manifest.command].append(run)
    signatures = {run: run.signature() for run in runs}
    for own in commands.values():
        arms = {signatures[run] for run in own}
        if not names or len(arms) == 1 or not arms.isdisjoint(map(signatures.get, names)):  # it only adds arms
            names |= {run: run.manifest.arm for run in own}
    known = {signatures[run]: name for run, name in names.items()}
    for run in (run for run in runs if known and run not in names):
        names[run] = known[min(known, key=lambda settings: len(dict(settings ^ signatures[run])))]
    return names


def _used_levels(name: str, levels: list[Any], runs: Sequence[StoredRun]) -> list[Any]:
    """Null is no level of an option if it only marks the runs that lack the option."""
    users = [run for run in runs if run.uses(name)]
    lacking = len(users) < len(runs) and all(run.setting(name) is not None for run in users)
    return [level for level in levels if level is not None] if lacking else levels


def _seated(name: str, column: PerRun, runs: Sequence[StoredRun], declared: Sequence[Any]) -> PerRun:
    """The runs that an option does not apply to sit at its first level."""
    used = [run.uses(name) for run in runs]
    if all(used):
        return column
    levels = _order([level for level, uses in zip(column, used, strict=True) if uses], declared) or (None,)
    return [level if uses else levels[0] for level, uses in zip(column, used, strict=True)]


def _beyond(column: PerRun, leaders: Sequence[PerRun]) -> PerRun | None:
    """What is left of a column once the leaders are known; None if it merely follows from them."""
    places = [tuple(leader[row] for leader in leaders) for row in range(len(column))]
    seen = defaultdict(list)
    for place, value in zip(places, column, strict=True):
        seen[place].append(value)
    if all(len(set(values)) == 1 for values in seen.values()):
        return None
    if set.intersection(*map(set, seen.values())):
        return column
    # Each preset has a depth of its own, say. One run that overrides it must not stop the presets being compared.
    return [DEFAULT if value == seen[place][0] else value for place, value in zip(places, column, strict=True)]


def _in_step(one: PerRun, other: PerRun) -> bool:
    return len(set(one)) == len(set(other)) == len(set(zip(one, other, strict=True)))


def _order(column: PerRun, declared: Sequence[Any]) -> tuple[Any, ...]:
    """The declared levels first; failing those, "off"; failing that, the oldest."""
    found = sorted(dict.fromkeys(column), key=lambda level: level not in (None, 0, DEFAULT))
    if all(map(is_number, found)):
        found[1:] = sorted(found[1:])
    return tuple(dict.fromkeys([*map(hashable, declared), *found]))
