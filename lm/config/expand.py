"""Expanding a command into its sweep, with one run for each combination of an arm and the values of the axes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any

from lm.config.compose import Composer
from lm.config.groups import Conf
from lm.config.overrides import MOST_JOBS
from lm.config.request import Request
from lm.config.settings import (
    OPTIMIZER_OPTIONS,
    QUESTION_KEYS,
    TARGET_SECTIONS,
    Rank,
    Setting,
    canonical,
    is_key,
    is_switch,
    resolve,
    unknown_key,
    value_of,
)
from lm.config.sweep import RunSpec, Sweep, read_question
from lm.config.unused import check_unused, unused_keys
from lm.console import say_once, warn_once
from lm.errors import UserError, require
from lm.keys import AUTO, Kind, owner, within
from lm.schema import is_of, settings_of
from lm.storage.identity import first_difference
from lm.storage.records import ARM, ArmId, distinct
from lm.storage.sweep_record import Interval, Question

ABSENT: Any = object()  # This is the value of an option whose idea, optimizer or callback is not in the run.


class _Grid:
    """One arm of one experiment, with its axes."""

    def __init__(self, request: Request, experiment: str, arm: str) -> None:
        in_arm = request.arms.get(arm, [])
        settings = [*request.experiments[experiment], *in_arm, *request.command_line]
        self.intervals = []
        for key, setting in resolve(settings).items():
            if not setting.levels:
                raise UserError(f"The sweep over {key} has no values. Give at least one.")
            if key.startswith("run.") and setting.swept:
                raise UserError(
                    f"{key} cannot be swept, since a sweep has one folder. Give one value, and quote any comma in it."
                )
            if key in ("seed", "optim.lr") and setting.swept and AUTO in setting.levels:
                raise UserError(f"{key}=auto cannot be listed with numbers. Write {key}=auto alone, or only numbers.")
            is_of_sweep = key in (*QUESTION_KEYS, "run.extend") or (key == "seed" and setting.value == AUTO)
            if is_of_sweep and setting.source.rank == Rank.ARM:
                raise UserError(f"{key}{setting.source.where} applies to the whole sweep. Set it outside the arms.")
            if isinstance(setting.value, Interval):
                self.intervals.append(setting)
        # A search starts at the value that its key would have had, and replaces an earlier axis.
        searched = [setting.key for setting in self.intervals]
        settings = [s for s in settings if not (isinstance(s.value, Interval) or (s.swept and s.key in searched))]
        self.resolved = resolve(settings)
        self.auto_seed = value_of(self.resolved, "seed") == AUTO
        self.settings = [s for s in settings if s.key not in QUESTION_KEYS and not (self.auto_seed and s.key == "seed")]
        # An axis keeps its place when a later setting gives it other levels.
        keys = dict.fromkeys(setting.key for setting in self.settings if setting.source.rank >= Rank.AXIS)
        self.axes = [self.resolved[key] for key in keys if key in self.resolved and self.resolved[key].swept]
        self.own_keys = [setting.key for setting in (*self.axes, *in_arm) if setting.key in self.resolved]
        names = {"experiment": experiment} if len(request.experiments) > 1 else {}
        self.stored = next((stored for stored in request.stored_arms if stored.run == experiment), None)
        self.arm = ArmId(self.stored.levels if self.stored else names).at({ARM: arm} if arm else {})

    def points(self) -> Iterator[list[Setting]]:
        """Yield the settings of each run, with every axis pinned to one value."""
        for indices in itertools.product(*(range(len(axis.levels)) for axis in self.axes)):
            levels = dict(zip(self.axes, indices, strict=True))
            yield [replace(setting, pinned=levels.get(setting, 0)) for setting in self.settings]


def expand(
    overrides: Sequence[str],
    config_file: Path | None = None,
    *,
    config_dirs: Sequence[Path] = (),
    training: bool = True,
) -> Sweep:
    """Return the sweep that a command asks for. Without `training`, the plug-ins of a stored config are not run."""
    say_once.cache_clear()
    conf = Conf(config_dirs)
    request = Request(overrides, config_file, conf, training)

    grids = [_Grid(request, experiment, arm) for experiment in request.experiments for arm in request.arms or [""]]
    if sum(math.prod(len(axis.levels) for axis in grid.axes) for grid in grids) > MOST_JOBS:
        raise UserError(f"That is more than {MOST_JOBS:,} jobs. Sweep fewer values, or list the arms in ablation.arms.")

    composer = Composer(conf, training)
    placed = [
        (grid, _compose(composer, point, grid.intervals, request.n_trials)) for grid in grids for point in grid.points()
    ]

    runs = [run for _, run in placed]
    swept = distinct(axis.key for grid in grids for axis in grid.axes)
    check_unused(request, runs, swept, composer.defaults_seen)
    for run in runs:
        text = run.sources.get("data.path")
        if training and run.config.train.init_from and (not text or text.rank == Rank.DEFAULT_OPTION):
            raise UserError(
                "train.init_from needs a text to train on. Set data.path, or data=sotu for the built-in speeches."
            )

    # A run that lacks an option counts as having its first value. An option that every run lacks is left out.
    first = {}
    for key in distinct(key for grid in grids for key in grid.own_keys):
        if found := [level for run in runs if (level := _level(run, key)) is not ABSENT]:
            first[key] = found[0]
    names = {}  # These are the names of the axes, by the key that was swept.
    for key in swept:
        if key != "seed" and key in first:
            spellings = {_as_option(run, key) for run in runs}
            names[key] = spellings.pop() if len(spellings) == 1 else key
    specs = []
    for grid, run in placed:
        row = {key: _level(run, key, level) for key, level in first.items()}
        arm = grid.arm.at({name: row[key] for key, name in names.items()})
        varied = {names.get(key, key): row[key] for key in grid.own_keys if key in row}
        spec = replace(_holding_out_alike(run, runs), arm=arm, varied=varied, auto_seed=grid.auto_seed)
        specs.append(grid.stored.describe(spec) if grid.stored else spec)
    names = {key: key for key in grids[0].arm} | names
    question, *others = (read_question(grid.resolved, names) for grid in grids)
    if any(other != question for other in others):
        raise UserError("ablation.* and seed=auto must be the same for every job. Set them on the command line.")
    _check_search(request, grids, specs, swept, question)
    if request.n_trials and not specs[0].arm:
        defaults = [replace(spec, arm=ArmId({ARM: "defaults"}), intervals={}, n_trials=0) for spec in specs]
        specs = defaults + [replace(spec, arm=ArmId({ARM: "tuned"})) for spec in specs]
    if any(spec.config.run != specs[0].config.run for spec in specs):
        raise UserError("The arms set different run.* keys, but a sweep has one folder. Set those outside the arms.")

    # A repeated run counts once. Sorting by seed gives every arm its first seeds, even if the sweep is stopped early.
    seeds = distinct(spec.config.seed for spec in specs)
    once = {(spec.arm, spec.config.seed): spec for spec in specs}
    specs = sorted(once.values(), key=lambda spec: seeds.index(spec.config.seed))
    return Sweep(specs, _tuned(request, names), request.launcher, question, request.afresh)


def _holding_out_alike(run: RunSpec, runs: list[RunSpec]) -> RunSpec:
    """If model=auto holds out less of a text for one run, the others do too, so that all are scored on the same."""
    key = "data.val_fraction"
    recipes = [other.recipe.values for other in runs if other.recipe and other.config.data.path == run.config.data.path]
    shares = [values[key] for values in recipes if key in values]
    return run.with_values({key: min(shares)}) if shares and not run.gives(key) else run


def _compose(composer: Composer, settings: list[Setting], intervals: list[Setting], n_trials: int) -> RunSpec:
    """Return the run, with the intervals that apply to it. Each is checked by composing the run at both its ends."""
    run = composer.compose(settings)
    usable = {}
    for setting in intervals:
        key = setting.key
        # The trials of a search must be comparable, so they share their text, their budget and their seed.
        is_shared = key == "seed" or within(key, "data", "tokenizer", "hardware", "ablation")
        if is_shared or is_switch(key) or is_of(key, Kind.BUDGET | Kind.INCIDENTAL) or not (is_key(key) or "." in key):
            raise UserError(f"{key}{setting.source.where} cannot be searched. Sweep its values, as in {key}=A,B.")
        if not n_trials:
            raise UserError(f"The interval of {key} needs hydra/sweeper=optuna. Add that, or sweep as in {key}=1,2.")
        interval = setting.value
        for end in interval.low, interval.high:
            at_end = composer.compose([*settings, replace(setting, levels=[end])])
            key = _as_option(at_end, setting.key)
            value = _level(at_end, key)
            if value is ABSENT or key in unused_keys(at_end.config):
                continue
            require(type(value) in (int, float), key, "interval(...)", "a list of values, since it takes no number")
            if follower := first_difference(settings_of(run.config) | {key: value}, settings_of(at_end.config)):
                raise UserError(f"A search can vary only {key}, but {follower} would follow it. Give that key a value.")
            kind = int if isinstance(value, int) else type(end)
            usable[key] = Interval(kind(interval.low), kind(interval.high), interval.log)
    return replace(run, intervals=usable, n_trials=n_trials if usable else 0)


def _check_search(
    request: Request, grids: list[_Grid], specs: list[RunSpec], swept: list[str], asked: Question
) -> None:
    for key in distinct(key for spec in specs for key in spec.searched):
        if key in request.tuned:
            raise UserError(
                f"lm already searches for each arm's {key}, so it cannot also be in ablation.tuned. "
                "Take it out of that list, as with 'ablation.tuned=[]'."
            )
        if key in swept:
            raise UserError(f"{key} is searched or auto in one arm, and swept in another. Give the other one value.")
    for grid in grids:
        for setting in grid.intervals:
            if not any(_as_option(spec, setting.key) in spec.intervals for spec in specs):
                raise UserError(f"No arm makes use of {setting.key}, so it cannot be searched. Leave its interval out.")
    if not request.n_trials:
        return
    if not any(spec.intervals for spec in specs):
        raise UserError("hydra/sweeper=optuna has nothing to search. Give a key a range, as in 'KEY=interval(0,0.3)'.")
    if any(spec.auto_rate for spec in specs):
        raise UserError(
            "optim.lr=auto is a search of its own, and cannot be combined with hydra/sweeper=optuna. "
            "Give it an interval instead, such as 'optim.lr=tag(log,interval(3e-3,0.1))'."
        )
    if asked.minutes or specs[0].config.run.resume or specs[0].config.run.extend:
        raise UserError(
            "A search needs new runs at their full size. Leave out ablation.minutes, run.resume and run.extend."
        )


def _tuned(request: Request, axis_names: dict[str, str]) -> list[str]:
    """Return the axes in ablation.tuned. A key stops being tuned if the command line gives it one value."""
    tuned = []
    for key in map(canonical, request.tuned):
        if not is_key(key) and not request.conf.is_group(key):
            raise unknown_key(key, " in ablation.tuned")
        if (name := axis_names.get(key, key)) in axis_names.values():
            tuned.append(name)
        elif all(setting.key != key or setting.swept for setting in request.command_line):
            warn_once(f"ablation.tuned names {key}, which is not swept. Give it several values, as in {key}=A,B.")
    return tuned


def _level(run: RunSpec, key: str, absent: Any = ABSENT) -> Any:
    """Return the value that a key or a group has in that run, or `absent` if the run lacks that option."""
    if not is_key(key):
        return run.choices.get(key)
    if is_switch(key):
        return key.removeprefix("ideas.") in run.config.ideas
    value: Any = run.config
    for part in _as_option(run, key).split("."):
        value = vars(value) if is_dataclass(value) else value
        if not isinstance(value, dict) or part not in value:
            is_there = within(key, *TARGET_SECTIONS) and f"{owner(key)}._target_" in run.sources
            return None if is_there else absent  # None stands for the class's own default.
        value = value[part]
    return value


def _as_option(run: RunSpec, key: str) -> str:
    """If the user's optimizer has an option such as weight_decay, then optim.weight_decay means that option."""
    is_option = within(key, "optim") and key.removeprefix("optim.") in run.config.optim.options
    return key.replace("optim", OPTIMIZER_OPTIONS, 1) if is_option else key
