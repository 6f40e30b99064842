"""Working out what varies between runs, and each run's level of it."""

import os
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lm.errors import UserError
from lm.keys import hashable
from lm.reporting.collecting.stored_runs import StoredRun
from lm.runs.arm_id import ARM
from lm.runs.folder import GROUPS
from lm.runs.sweep_record import PlannedJob

NO_ARM = "(no arm)"
DEFAULT = "default"  # the level of a key that is left at what its group or named arm gives it

Cell = tuple[Any, ...]  # a level of each factor
Column = list[Any]  # one factor's level in each run


@dataclass(frozen=True)
class Factor:
    name: str  # a config key, a group or ARM
    levels: tuple[Any, ...]  # the baseline first


def is_bundle(name: str) -> bool:
    """Whether the factor sets several keys at once."""
    return name == ARM or "." not in name


def owner(key: str) -> str | None:
    """The idea or the callback that a key is an option of."""
    parts = key.split(".")
    return ".".join(parts[:2]) if len(parts) > 2 and parts[0] in ("ideas", "callbacks") else None


def applies(key: str, run: StoredRun) -> bool:
    """False for an option of an idea, a callback or an optimizer that the run does not use."""
    if name := owner(key):
        return bool(run.setting(name))
    return key in run.config or not key.startswith("optim.options.")


def find_factors(
    runs: Sequence[StoredRun],
    jobs: Mapping[StoredRun, PlannedJob],
    axes: Mapping[str, Sequence[Any]],
    tuned: Collection[str],
) -> tuple[list[Factor], dict[StoredRun, dict[str, Any]]]:
    """The declared axes, then whatever else tells the runs apart; and each run's levels."""
    runs = sorted(runs, key=lambda run: run not in jobs)
    planned = sum(run in jobs for run in runs)
    twins, fixed = defaultdict(list), {run: settings(run, axes) for run in runs}
    for run in runs:
        twins[fixed[run]].append(run)
    # The same settings are the same arm, however the command line spelled them.
    # So are a sweep's jobs of the same levels, even if one was first trained from a copy of the text elsewhere.
    first_seeds = {repr(jobs[run].levels): run for run in reversed(runs[:planned])}
    samples = [first_seeds[repr(jobs[run].levels)] if run in jobs else run for run in runs]
    originals = [twins[fixed[run]][0] for run in samples]
    rivals = defaultdict(list)
    for run in {(repr(jobs[run].levels), fixed[run]): run for run in runs[:planned]}.values():
        rivals[fixed[run]].append(run)
    nearest = [jobs.get(run) or _nearest_job(run, rivals.get(fixed[run], []), jobs) for run in runs]

    axes = {name: _used_levels(name, levels, originals) for name, levels in axes.items()}
    columns = {name: _seated(name, _declared_column(name, originals, nearest), originals, axes[name]) for name in axes}
    # An idea or a callback comes before its options.
    keys = sorted(dict.fromkeys(key for run in runs for key in run.identity), key=lambda key: bool(owner(key)))
    for name in dict.fromkeys([*tuned, ARM, *GROUPS, "callbacks", *keys]):
        column = _seated(name, [_read(run, name) for run in originals], originals, ())
        if name in columns or len(set(column)) < 2:
            continue
        if name in tuned:
            columns[name] = column
            continue
        # A key that the sweep holds constant cannot follow from a key that it varies.
        swept = len(set(column[:planned])) > 1
        leaders = [columns[other] for other in columns if is_bundle(other) or (swept and other in axes)]
        remainder = _beyond(column, leaders)
        if remainder and not any(_in_step(remainder, other) for other in columns.values()):
            columns[name] = remainder

    factors = [Factor(name, _order(column, axes.get(name) or column[:planned])) for name, column in columns.items()]
    factors = [factor for factor in factors if len(factor.levels) > 1]
    return factors, {run: {f.name: columns[f.name][row] for f in factors} for row, run in enumerate(runs)}


def with_baseline(factors: Sequence[Factor], choice: str) -> list[Factor]:
    """The same factors, with the level that `choice` names put first in its own."""
    choices = {level_name(factor.name, level): (factor, level) for factor in factors for level in factor.levels}
    if choice not in choices:
        cure = f"Choose from: {', '.join(choices)}." if choices else "Nothing varies between the runs."
        raise UserError(f"--baseline {choice} is not a level of any factor. {cure}")
    chosen, level = choices[choice]
    moved = Factor(chosen.name, tuple(dict.fromkeys([level, *chosen.levels])))
    return [moved if factor is chosen else factor for factor in factors]


def settings(run: StoredRun, axes: Collection[str]) -> frozenset[tuple[str, Any]]:
    """Equal for the runs of one arm. A key that is absent is at its default, like one that is None."""
    chosen = run.identity | {key: run.config[key] for key in axes if key in run.config}
    return frozenset((key, value) for key, value in chosen.items() if value is not None)


def show(level: Any) -> str:
    """A level as it would be typed."""
    if level is None or isinstance(level, bool):
        return {None: "null", False: "false", True: "true"}[level]
    if isinstance(level, tuple | list):
        return f"[{','.join(map(show, level))}]"
    return f"{level:.10g}" if isinstance(level, float) else printable(str(level))


def printable(text: str) -> str:
    """Keep line breaks and terminal escapes in a user's text from acting as such."""
    return "".join(char if char.isprintable() or char == "\u3000" else ascii(char)[1:-1] for char in text)


def shell_line(words: Iterable[str]) -> str:
    """A command that is safe to print and to paste. Plain quotes would leave a terminal's escapes live."""

    def quoted(word: str) -> str:
        if printable(word) == word:
            return shlex.quote(word)
        return "$'" + "".join(c if c.isalnum() or c in "/._-=" else _as_bytes(c) for c in word) + "'"

    return " ".join(map(quoted, words))


def _as_bytes(char: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))


def level_name(factor: str, level: Any) -> str:
    return show(level) if factor == ARM else f"{printable(factor)}={show(level)}"


def label(levels: Mapping[str, Any]) -> str:
    """Such as "wide lr=0.01": a key loses its section where that leaves no doubt."""
    short = {name: name.rpartition(".")[2] for name in levels}
    names = {name: last if list(short.values()).count(last) == 1 else name for name, last in short.items()}
    levels = {name: level for name, level in levels.items() if levels.get(owner(name) or "") is not False}
    return " ".join(show(level) if name == ARM else level_name(names[name], level) for name, level in levels.items())


def is_number(level: Any) -> bool:
    return isinstance(level, int | float) and not isinstance(level, bool)


def _read(run: StoredRun, name: str) -> Any:
    if name == ARM:
        return run.manifest.arm or NO_ARM
    return hashable(run.manifest.choices.get(name)) if is_bundle(name) else run.setting(name)


def _used_levels(name: str, levels: Sequence[Any], runs: Sequence[StoredRun]) -> Sequence[Any]:
    """Null is no level of an option if it only marks the runs that lack the option."""
    users = [run for run in runs if applies(name, run)]
    lacking = len(users) < len(runs) and all(run.setting(name) is not None for run in users)
    return [level for level in levels if level is not None] if lacking else levels


def _seated(name: str, column: Column, runs: Sequence[StoredRun], declared: Sequence[Any]) -> Column:
    """The runs that an option does not apply to sit at its first level."""
    used = [applies(name, run) for run in runs]
    if all(used):
        return column
    levels = _order([level for level, uses in zip(column, used, strict=True) if uses], declared) or (None,)
    return [level if uses else levels[0] for level, uses in zip(column, used, strict=True)]


def _nearest_job(run: StoredRun, twins: Sequence[StoredRun], jobs: Mapping[StoredRun, PlannedJob]) -> PlannedJob | None:
    """The job with this run's settings. Named arms can share them, differing only in how they are carried out."""

    def likeness(twin: StoredRun) -> tuple[bool, int]:
        return jobs[twin].levels.get(ARM) == run.manifest.arm, len(twin.config.items() & run.config.items())

    return jobs[max(twins, key=likeness)] if twins else None


def _declared_column(name: str, runs: Sequence[StoredRun], jobs: Sequence[PlannedJob | None]) -> Column:
    return [
        hashable(job.levels[name]) if job and name in job.levels else _read(run, name)
        for run, job in zip(runs, jobs, strict=True)
    ]


def _beyond(column: Column, leaders: Sequence[Column]) -> Column | None:
    """What is left of a column once the leaders are known; None if it merely follows from them."""
    cells = [tuple(leader[row] for leader in leaders) for row in range(len(column))]
    seen = defaultdict(list)
    for cell, value in zip(cells, column, strict=True):
        seen[cell].append(value)
    if all(len(set(values)) == 1 for values in seen.values()):
        return None
    if set.intersection(*map(set, seen.values())):
        return column
    # Each preset has a depth of its own, say. One run that overrides it must not stop the presets being compared.
    return [DEFAULT if value == seen[cell][0] else value for cell, value in zip(cells, column, strict=True)]


def _in_step(one: Column, other: Column) -> bool:
    return len(set(one)) == len(set(other)) == len(set(zip(one, other, strict=True)))


def _order(column: Column, declared: Sequence[Any]) -> tuple[Any, ...]:
    """The declared levels first; failing those, "off"; failing that, the oldest."""
    found = sorted(dict.fromkeys(column), key=lambda level: (level not in (None, 0, DEFAULT), level == NO_ARM))
    if all(map(is_number, found)):
        found[1:] = sorted(found[1:])
    return tuple(dict.fromkeys([*map(hashable, declared), *found]))
