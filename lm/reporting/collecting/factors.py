"""Working out what varies between runs, and each run's level of it."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lm.console import one_line
from lm.errors import UserError
from lm.keys import as_typed, hashable, is_option_of
from lm.reporting.collecting.inferring import Levels, arm_names, representatives
from lm.reporting.collecting.stored_runs import SWITCHES, StoredRun
from lm.storage.arm_id import ARM, ArmId
from lm.storage.folder import GROUPS

DEFAULT = "default"  # the level of a key that is left at what its group or named arm gives it

PerRun = list[Any]  # one factor's level in each run


@dataclass(frozen=True)
class Factor:
    """A factor is something that varies between the runs, as in a factorial experiment."""

    name: str  # a config key, a group or ARM
    levels: tuple[Any, ...]  # the baseline first


def is_bundle(name: str) -> bool:
    """Whether the factor sets several keys at once, as a group or a named arm does."""
    return "." not in name


def is_number(level: Any) -> bool:
    return isinstance(level, int | float) and not isinstance(level, bool)


def level_name(factor: str, level: Any) -> str:
    """Return the name of a level, as --baseline takes it."""
    return one_line(as_typed(level) if factor == ARM else f"{factor}={as_typed(level)}")


def find_factors(
    runs: Sequence[StoredRun], plan: Levels, axes: Mapping[str, list[Any]], tuned: Collection[str]
) -> tuple[list[Factor], dict[StoredRun, ArmId]]:
    """Return the factors and each run's levels. The declared axes come first, then whatever else tells runs apart."""
    runs = sorted(runs, key=lambda run: run not in plan)
    placed = representatives(runs, plan, axes)
    originals = [run for run, _ in placed]
    names = arm_names(runs, plan, axes)

    def read(run: StoredRun, name: str) -> Any:
        if name == ARM:
            return names.get(run)
        return hashable(run.manifest.choices.get(name)) if is_bundle(name) else run.setting(name)

    axes = {name: _used_levels(name, levels, originals) for name, levels in axes.items()}
    columns = {}
    for name, declared in axes.items():
        column = [hashable(arm.get(name, read(run, name))) for run, arm in placed]
        columns[name] = _fill_inapplicable(name, column, originals, declared)

    keys = list(dict.fromkeys(key for run in runs for key in run.identity))
    keys.sort(key=lambda key: is_option_of(key, *SWITCHES))  # an idea or a callback comes before its options
    for name in dict.fromkeys([*tuned, ARM, *GROUPS, "callbacks", *keys]):
        column = _fill_inapplicable(name, [read(run, name) for run in originals], originals, ())
        if name in columns or len(set(column)) < 2:
            continue
        if name in tuned:
            columns[name] = column
            continue
        # A key that the sweep holds constant cannot follow from a key that it varies.
        swept = len(set(column[: len(plan)])) > 1
        leaders = [columns[other] for other in columns if is_bundle(other) or (swept and other in axes)]
        remainder = _unexplained(column, leaders)
        if remainder and not any(_aliased(remainder, other) for other in columns.values()):
            columns[name] = remainder

    factors = [Factor(name, _order(column, axes.get(name) or column[: len(plan)])) for name, column in columns.items()]
    factors = [factor for factor in factors if len(factor.levels) > 1]
    return factors, {run: ArmId({f.name: columns[f.name][row] for f in factors}) for row, run in enumerate(runs)}


def with_baseline(factors: Sequence[Factor], choice: str) -> list[Factor]:
    """Return the same factors, with the level that `choice` names put first in its own."""
    choices = {level_name(factor.name, level): (factor, level) for factor in factors for level in factor.levels}
    if choice not in choices:
        hint = f"Choose from: {', '.join(choices)}." if choices else "Nothing varies between the runs."
        raise UserError(f"--baseline {choice} is not a level of any factor. {hint}")
    chosen, level = choices[choice]
    moved = Factor(chosen.name, tuple(dict.fromkeys([level, *chosen.levels])))
    return [moved if factor is chosen else factor for factor in factors]


def _used_levels(name: str, levels: list[Any], runs: Sequence[StoredRun]) -> list[Any]:
    """Null is no level of an option if it only marks the runs that lack the option."""
    users = [run for run in runs if run.uses(name)]
    lacking = len(users) < len(runs) and all(run.setting(name) is not None for run in users)
    return [level for level in levels if level is not None] if lacking else levels


def _fill_inapplicable(name: str, column: PerRun, runs: Sequence[StoredRun], declared: Sequence[Any]) -> PerRun:
    """The runs that an option does not apply to sit at its first level."""
    used = [run.uses(name) for run in runs]
    if all(used):
        return column
    levels = _order([level for level, uses in zip(column, used, strict=True) if uses], declared) or (None,)
    return [level if uses else levels[0] for level, uses in zip(column, used, strict=True)]


def _unexplained(column: PerRun, leaders: Sequence[PerRun]) -> PerRun | None:
    """Return what is left of a column once the leaders are known, or None if it merely follows from them."""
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


def _aliased(one: PerRun, other: PerRun) -> bool:
    """Whether the two columns divide the runs into the same groups."""
    return len(set(one)) == len(set(other)) == len(set(zip(one, other, strict=True)))


def _order(column: PerRun, declared: Sequence[Any]) -> tuple[Any, ...]:
    """The baseline is the first declared level, or else the one that means "off", or else the oldest."""
    found = sorted(dict.fromkeys(column), key=lambda level: level not in (None, 0, DEFAULT))
    if all(map(is_number, found)):
        found[1:] = sorted(found[1:])
    return tuple(dict.fromkeys([*map(hashable, declared), *found]))
