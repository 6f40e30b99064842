"""Versions of the user's code. Each becomes a level of its own, so that an edit never erases what came before it."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from lm.keys import as_typed, within
from lm.reporting.collecting.factors import Factor
from lm.reporting.collecting.inferring import Levels
from lm.reporting.collecting.stored_runs import StoredRun
from lm.storage.arm_id import ArmId
from lm.storage.records import FILE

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
    """`earlier` has the runs whose code the sweep knows to have been edited since."""
    hosted: dict[str, list[str]] = defaultdict(list)
    for name in _edited(levels):
        hosted[_host(name, factors, levels)].append(name)
    if CODE in hosted:
        factors = [*factors, Factor(CODE, (True,))]
        levels = {run: arm.at({CODE: True}) for run, arm in levels.items()}

    split = []
    levels = dict(levels)
    versions: list[Version] = []
    for factor in factors:
        order = []
        for level in factor.levels:
            runs = sorted((run for run in levels if levels[run][factor.name] == level), key=lambda run: run.created)
            found = _versions_at(factor.name, level, runs, hosted.get(factor.name, []), earlier)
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
    return list(dict.fromkeys(name for (name, _), found in marks.items() if len(found) > 1))


def _host(name: str, factors: Sequence[Factor], levels: Levels) -> str:
    """Return the factor that best tells the runs which have that code from those which do not."""

    def runs_covered(factor: Factor) -> int:
        with_it = {arm[factor.name] for run, arm in levels.items() if name in run.code}
        return sum(arm[factor.name] in with_it for arm in levels.values())

    host = min(factors, key=runs_covered, default=None)
    return host.name if host and runs_covered(host) < len(levels) else CODE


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
