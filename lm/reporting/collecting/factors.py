"""Working out what varies between runs, and each run's level of it. Each version of the user's code is a level too."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lm.console import one_line
from lm.errors import UserError
from lm.keys import as_typed, hashable, is_option_of, within
from lm.storage.folder import GROUPS
from lm.storage.records import ARM, FILE, ArmId, distinct
from lm.storage.runs import SWITCHES, StoredRun

Levels = Mapping[StoredRun, ArmId]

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

    keys = distinct(key for run in runs for key in run.identity)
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
        raise UserError(f"--baseline {choice} is not a level of anything that varies. {hint}")
    chosen, level = choices[choice]
    moved = Factor(chosen.name, tuple(dict.fromkeys([level, *chosen.levels])))
    return [moved if factor is chosen else factor for factor in factors]


def _used_levels(name: str, levels: list[Any], runs: Sequence[StoredRun]) -> list[Any]:
    """Leave null out of an option's levels if it only marks the runs that lack the option."""
    users = [run for run in runs if run.uses(name)]
    lacking = len(users) < len(runs) and all(run.setting(name) is not None for run in users)
    return [level for level in levels if level is not None] if lacking else levels


def _fill_inapplicable(name: str, column: PerRun, runs: Sequence[StoredRun], declared: Sequence[Any]) -> PerRun:
    """Give an option's first level to the runs that it does not apply to."""
    used = [run.uses(name) for run in runs]
    if all(used):
        return column
    levels = _order([level for level, uses in zip(column, used, strict=True) if uses], declared) or (None,)
    return [level if uses else levels[0] for level, uses in zip(column, used, strict=True)]


def _unexplained(column: PerRun, leaders: Sequence[PerRun]) -> PerRun | None:
    """Return what the `leaders` do not explain of a column, or None if it follows from those columns."""
    places = [tuple(leader[row] for leader in leaders) for row in range(len(column))]
    seen = defaultdict(list)
    for place, value in zip(places, column, strict=True):
        seen[place].append(value)
    if all(len(set(values)) == 1 for values in seen.values()):
        return None
    if set.intersection(*map(set, seen.values())):
        return column
    # Suppose that each preset has its own depth. A run that overrides it must not stop the presets being compared.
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


CODE = "code"  # the factor of versions, where every arm has the code that was edited


@dataclass(frozen=True)
class Version:
    """One level of a factor, as the code stood at one time."""

    factor: str
    level: Any  # such as "v2" in place of true, or "wide v2"
    number: int
    run: StoredRun  # its first, which keeps a copy of the code
    marks: dict[str, str]  # the fingerprints of what was edited
    is_latest: bool  # the one that was last asked for


def split_versions(
    factors: Sequence[Factor], levels: Levels, axes: Collection[str], earlier: Collection[StoredRun]
) -> tuple[list[Factor], dict[StoredRun, ArmId], list[Version]]:
    """Give each version of the user's code a level of its own.

    `earlier` has the runs whose code the sweep knows to have been edited since.
    """
    edited_at: dict[str, list[str]] = defaultdict(list)
    for name in _edited(levels):
        edited_at[_factor_with(name, factors, levels)].append(name)
    if CODE in edited_at:
        factors = [*factors, Factor(CODE, (True,))]
        levels = {run: arm.at({CODE: True}) for run, arm in levels.items()}

    split = []
    levels = dict(levels)
    versions: list[Version] = []
    for factor in factors:
        order = []
        for level in factor.levels:
            runs = sorted((run for run in levels if levels[run][factor.name] == level), key=lambda run: run.created)
            found = _versions_at(factor.name, level, runs, edited_at.get(factor.name, []), earlier)
            levels |= {run: levels[run].at({factor.name: version.level}) for run, version in found.items()}
            own = list({version.number: version for version in found.values()}.values())
            if level == factor.levels[0] and factor.name != CODE:  # the baseline is as it was last asked for
                own.sort(key=lambda version: not version.is_latest)
            order += [version.level for version in own] or [level]
            versions += sorted(own, key=lambda version: version.number)
        split.append(Factor(factor.name, tuple(order)))

    defaults = [factor.name for factor in split if factor.name not in axes and _is_default(factor, versions, levels)]
    kept = [factor for factor in split if factor.name not in defaults]
    return kept, {run: arm.without(*defaults) for run, arm in levels.items()}, versions


def _edited(levels: Levels) -> list[str]:
    marks: dict[tuple[str, Hashable], set[str]] = defaultdict(set)
    for run, arm in levels.items():
        for name, mark in run.code.items():
            marks[name, arm if name.startswith(FILE) else None].add(mark)  # two arms may read two files of one name
    return distinct(name for (name, _), found in marks.items() if len(found) > 1)


def _factor_with(name: str, factors: Sequence[Factor], levels: Levels) -> str:
    """Return the factor that best separates the runs that have the named code from those that do not."""

    def runs_covered(factor: Factor) -> int:
        with_it = {arm[factor.name] for run, arm in levels.items() if name in run.code}
        return sum(arm[factor.name] in with_it for arm in levels.values())

    factor = min(factors, key=runs_covered, default=None)
    return factor.name if factor and runs_covered(factor) < len(levels) else CODE


def _versions_at(
    factor: str, level: Any, runs: Sequence[StoredRun], names: Sequence[str], earlier: Collection[StoredRun]
) -> dict[StoredRun, Version]:
    """Return each run's version, or nothing unless there are several. `runs` has the oldest first."""
    alike = defaultdict(list)
    for run in runs:
        alike[tuple((name, run.code[name]) for name in names if name in run.code)].append(run)
    if len(alike) < 2:
        return {}
    latest = max(runs, key=lambda run: (run not in earlier, run.created))
    versions: dict[StoredRun, Version] = {}
    for number, (marks, own) in enumerate(alike.items(), start=1):
        name = f"v{number}" if level is True else f"{as_typed(level)} v{number}"
        versions |= dict.fromkeys(own, Version(factor, name, number, own[0], dict(marks), latest in own))
    return versions


def _is_default(factor: Factor, versions: Sequence[Version], levels: Levels) -> bool:
    """Whether it is an option that changed only with the code, and so is a part of the edit."""
    for version in versions:
        owners = ["optim.options" if within(name, "optim", "schedules") else name for name in version.marks]
        if within(factor.name, *owners):
            places = {(arm[version.factor], arm[factor.name]) for arm in levels.values()}
            return len(places) == len({place for place, _ in places})
    return False


def representatives(runs: Sequence[StoredRun], plan: Levels, axes: Collection[str]) -> list[tuple[StoredRun, ArmId]]:
    """For each run, return the first run of the same arm, and the levels that the sweep gives that arm, if any.

    The same settings are the same arm, however the command line spelled them. So are a sweep's jobs of the same
    levels, even if one was first trained from a copy of the text elsewhere.
    """
    signatures = {run: run.signature(axes) for run in runs}
    first_signed = {signatures[run]: run for run in reversed(runs)}
    first_planned = {plan[run]: run for run in reversed(runs) if run in plan}
    twins: dict[Hashable, dict[ArmId, StoredRun]] = defaultdict(dict)
    for run in runs[: len(plan)]:
        twins[signatures[run]][plan[run]] = run
    found = []
    for run in runs:
        if run in plan:
            found.append((first_signed[signatures[first_planned[plan[run]]]], plan[run]))
        else:
            found.append((first_signed[signatures[run]], _nearest(run, twins[signatures[run]])))
    return found


def _nearest(run: StoredRun, twins: Mapping[ArmId, StoredRun]) -> ArmId:
    """Named arms can share their settings, differing only in how they are carried out."""

    def likeness(arm: ArmId) -> tuple[bool, int]:
        return arm.get(ARM) == run.manifest.arm, len(twins[arm].config.items() & run.config.items())

    return max(twins, key=likeness, default=ArmId())


def arm_names(runs: Sequence[StoredRun], plan: Levels, axes: Collection[str]) -> dict[StoredRun, Any]:
    """Name each run's arm. A name holds only in its own sweep, so another sweep's run joins the most similar arm."""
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
