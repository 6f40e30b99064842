"""From a command's words to its sweep: read, stack, cross the axes, compose each run, check."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lm.config.checks import check_idle
from lm.config.composing.compose import Composed, Composer
from lm.config.composing.starting_model import require_text
from lm.config.keys import OPTIMIZER_OPTIONS, QUESTION_KEYS, TARGET_SECTIONS, canonical, is_key, unknown_key
from lm.config.precedence import Rank, Setting, Winners, pin, stack
from lm.config.reading.groups import Conf
from lm.config.reading.layers import Layers, gather
from lm.config.reading.words import MOST_JOBS
from lm.config.sweep import RunSpec, Sweep, check_grid, read_question
from lm.errors import UserError
from lm.keys import AUTO, owner, within
from lm.schema import Settings
from lm.storage.arm_id import ARM, ArmId, distinct

ABSENT: Any = object()  # the level of an option whose idea, optimizer or callback the run does not have


@dataclass(frozen=True)
class _Grid:
    """One arm of one experiment, with its axes."""

    arm: ArmId  # the experiment's name and the arm's, where those are axes
    settings: list[Setting]  # the weakest first
    winners: Winners
    axes: list[Setting]
    in_arm: list[Setting]

    def points(self) -> Iterator[list[Setting]]:
        """The settings of each run."""
        settings = [s for s in self.settings if s.key not in QUESTION_KEYS and not (self.auto_seed and s.key == "seed")]
        for indices in itertools.product(*(range(len(axis.levels)) for axis in self.axes)):
            yield pin(settings, dict(zip(self.axes, indices, strict=True)))

    @property
    def auto_seed(self) -> bool:
        return "seed" in self.winners and self.winners["seed"].value == AUTO

    @property
    def own_keys(self) -> list[str]:
        return [setting.key for setting in (*self.axes, *self.in_arm) if setting.key in self.winners]


def expand(
    words: Sequence[str], config_file: Path | None = None, *, config_dirs: Sequence[Path] = (), training: bool = True
) -> Sweep:
    """Without `training`, no plug-in that a stored config names is run."""
    conf = Conf(config_dirs)
    layers = gather(words, config_file, conf)

    grids = [_grid(layers, experiment, arm) for experiment in layers.experiments for arm in layers.arms or [""]]
    if sum(math.prod(len(axis.levels) for axis in grid.axes) for grid in grids) > MOST_JOBS:
        raise UserError(f"That is more than {MOST_JOBS:,} jobs. Sweep fewer levels, or list ablation.arms.")

    composer = Composer(conf, training)
    placed = [(grid, composer.compose(point)) for grid in grids for point in grid.points()]

    runs = [run for _, run in placed]
    swept = list(dict.fromkeys(axis.key for grid in grids for axis in grid.axes))
    check_idle(layers, runs, composer.options_seen, conf)
    _check_auto_rate(runs, swept, layers.tuned)
    if training:
        for run in runs:
            require_text(run.config, run.winners)

    keys = list(dict.fromkeys(key for grid in grids for key in grid.own_keys))
    rows = _at_first_level([_values_of(run, keys) for run in runs])
    names = {key: _axis_name(key, runs) for key in swept if key != "seed" and key in rows[0]}
    specs = [_spec(grid, run, row, names) for (grid, run), row in zip(placed, rows, strict=True)]
    names = {key: key for key in grids[0].arm} | names
    question, *others = (read_question(grid.winners, names) for grid in grids)
    if any(other != question for other in others):
        raise UserError("ablation.* and seed=auto must be the same for every job. Set them on the command line.")
    return Sweep(_in_order(specs), _tuned(layers, names, conf), layers.launcher, question, layers.afresh)


def _grid(layers: Layers, experiment: str, arm: str) -> _Grid:
    in_arm = layers.arms.get(arm, [])
    settings = [*layers.experiments[experiment], *in_arm, *layers.typed]
    winners = stack(settings)
    check_grid(winners)
    # An axis keeps its place when a later setting gives it other levels.
    keys = dict.fromkeys(s.key for s in settings if s.source.rank >= Rank.AXIS and s.key not in QUESTION_KEYS)
    axes = [winners[key] for key in keys if key in winners and winners[key].swept]
    names = {"experiment": experiment} if len(layers.experiments) > 1 else {}
    return _Grid(ArmId(names).at({ARM: arm} if arm else {}), settings, winners, axes, in_arm)


def _spec(grid: _Grid, run: Composed, values: Settings, axis_names: dict[str, str]) -> RunSpec:
    return RunSpec(
        config=run.config,
        choices=run.choices,
        arm=grid.arm.at({name: values[key] for key, name in axis_names.items()}),
        varied={axis_names.get(key, key): values[key] for key in grid.own_keys if key in values},
        auto_rate=run.auto_rate,
        auto_seed=grid.auto_seed,
        sources={key: setting.source for key, setting in run.winners.items()},
        withheld_plugins=run.withheld_plugins,
        by_passes=run.by_passes,
        recipe=run.recipe,
    )


def _in_order(specs: list[RunSpec]) -> list[RunSpec]:
    """A level given twice counts once. Seeds go in turn, so that a sweep cut short still has whole pairs."""
    if any(spec.config.run != specs[0].config.run for spec in specs):
        raise UserError("The arms set different run.* keys, but a sweep has one folder. Set those outside the arms.")
    seeds = distinct(spec.config.seed for spec in specs)
    once = {(spec.arm, spec.config.seed): spec for spec in specs}
    return sorted(once.values(), key=lambda spec: seeds.index(spec.config.seed))


def _check_auto_rate(runs: list[Composed], swept: list[str], tuned: list[str]) -> None:
    if not any(run.auto_rate for run in runs):
        return
    if "optim.lr" in tuned:
        raise UserError(
            "optim.lr=auto finds each arm's rate itself, so optim.lr cannot also be in ablation.tuned. "
            "Take it out of that list, as with 'ablation.tuned=[]'."
        )
    if "optim.lr" in swept:
        raise UserError("optim.lr is auto in one arm and swept in another. Give each arm auto or one rate.")


def _tuned(layers: Layers, axis_names: dict[str, str], conf: Conf) -> list[str]:
    """A tuned key lapses when the command line gives it one value."""
    tuned = []
    for key in map(canonical, layers.tuned):
        if not is_key(key) and not conf.is_group(key):
            raise unknown_key(key, " in ablation.tuned")
        if (name := axis_names.get(key, key)) in axis_names.values():
            tuned.append(name)
        elif all(setting.key != key or setting.swept for setting in layers.typed):
            conf.remarks.warn(f"ablation.tuned names {key}, which is not an axis. Give it levels, as in {key}=A,B.")
    return tuned


def _values_of(run: Composed, keys: list[str]) -> Settings:
    nested = asdict(run.config)
    return {key: _value(run, nested, key) for key in keys}


def _value(run: Composed, nested: dict[str, Any], key: str) -> Any:
    if not is_key(key):
        return run.choices.get(key)
    if within(key, "ideas") and key == owner(key):
        return key.removeprefix("ideas.") in run.config.ideas
    value: Any = nested
    for part in _as_option(run, key).split("."):
        if not isinstance(value, dict) or part not in value:
            is_there = within(key, *TARGET_SECTIONS) and f"{owner(key)}._target_" in run.winners
            return None if is_there else ABSENT  # an argument that is left to its class is a level of its own
        value = value[part]
    return value


def _as_option(run: Composed, key: str) -> str:
    """A key such as optim.weight_decay is a plug-in optimizer's option, where that has one of the name."""
    option = key.replace("optim", OPTIMIZER_OPTIONS, 1)
    return option if within(key, "optim") and key.removeprefix("optim.") in run.config.optim.options else key


def _axis_name(key: str, runs: list[Composed]) -> str:
    names = {_as_option(run, key) for run in runs}
    return names.pop() if len(names) == 1 else key


def _at_first_level(values: list[Settings]) -> list[Settings]:
    """A run that lacks an option sits at its first level. An option that every job lacks is left out."""
    first: Settings = {}
    for row in values:
        first = {key: value for key, value in row.items() if value is not ABSENT} | first
    return [{key: first[key] if row[key] is ABSENT else row[key] for key in row if key in first} for row in values]
