"""From a command's words to the sweep that they ask for."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lm.config.checks import check_idle
from lm.config.composing.compose import Composed, Composer
from lm.config.composing.starting_model import require_text
from lm.config.keys import OPTIMIZER_OPTIONS, QUESTION_KEYS, TARGET_SECTIONS, canonical, is_key, unknown_key
from lm.config.precedence import Rank, Setting, Winners, pin, stack
from lm.config.question import check_grid, read_question
from lm.config.reading.groups import Conf
from lm.config.reading.layers import Layers, gather
from lm.config.reading.words import MOST_JOBS
from lm.config.sweep import RunSpec, Sweep
from lm.errors import UserError
from lm.keys import AUTO, owner, within
from lm.runs.arm_id import ARM, ArmId

ABSENT: Any = object()  # the level of an option whose idea, optimizer or callback the job does not have


def values_of(job: Composed, keys: list[str]) -> dict[str, Any]:
    nested = asdict(job.config)
    return {key: _value(job, nested, key) for key in keys}


def _value(job: Composed, nested: dict[str, Any], key: str) -> Any:
    if not is_key(key):
        return job.choices.get(key)
    if within(key, "ideas") and key == owner(key):
        return key.removeprefix("ideas.") in job.config.ideas
    value: Any = nested
    for part in _as_option(job, key).split("."):
        if not isinstance(value, dict) or part not in value:
            is_there = within(key, *TARGET_SECTIONS) and f"{owner(key)}._target_" in job.winners
            return None if is_there else ABSENT  # an argument that is left to its class is a level of its own
        value = value[part]
    return value


def _as_option(job: Composed, key: str) -> str:
    """A key such as optim.weight_decay is a plug-in optimizer's option, where that has one of the name."""
    option = key.replace("optim", OPTIMIZER_OPTIONS, 1)
    return option if within(key, "optim") and key.removeprefix("optim.") in job.config.optim.options else key


def axis_name(key: str, jobs: list[Composed]) -> str:
    names = {_as_option(job, key) for job in jobs}
    return names.pop() if len(names) == 1 else key


def at_first_level(values: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A job that lacks an option sits at its first level. An option that every job lacks is left out."""
    first: dict[str, Any] = {}
    for row in values:
        first = {key: value for key, value in row.items() if value is not ABSENT} | first
    return [{key: first[key] if row[key] is ABSENT else row[key] for key in row if key in first} for row in values]


@dataclass(frozen=True)
class _Grid:
    """One arm of one experiment, with its axes."""

    levels: dict[str, str]  # the experiment's name and the arm's, where those are axes
    settings: list[Setting]  # the weakest first
    winners: Winners
    axes: list[Setting]
    arm: list[Setting]

    def points(self) -> Iterator[list[Setting]]:
        """The settings of each job."""
        auto_seeds = "seed" in self.winners and self.winners["seed"].value == AUTO
        settings = [s for s in self.settings if s.key not in QUESTION_KEYS and not (auto_seeds and s.key == "seed")]
        for indices in itertools.product(*(range(len(axis.levels)) for axis in self.axes)):
            yield pin(settings, dict(zip(self.axes, indices, strict=True)))

    @property
    def own_keys(self) -> list[str]:
        return [setting.key for setting in (*self.axes, *self.arm) if setting.key in self.winners]


def expand(
    words: Sequence[str], config_file: Path | None = None, *, config_dirs: Sequence[Path] = (), training: bool = True
) -> Sweep:
    """Without `training`, no plug-in that a stored config names is run."""
    conf = Conf(config_dirs)
    layers = gather(words, config_file, conf)
    grids = [_grid(layers, experiment, arm) for experiment in layers.experiments for arm in layers.arms or [""]]
    if sum(math.prod(len(axis.levels) for axis in grid.axes) for grid in grids) > MOST_JOBS:
        raise UserError(f"That is more than {MOST_JOBS:,} jobs. Sweep fewer levels, or list ablation.arms.")
    swept = list(dict.fromkeys(axis.key for grid in grids for axis in grid.axes))

    composer = Composer(conf, training)
    placed = [(grid, composer.compose(point)) for grid in grids for point in grid.points()]
    jobs = [job for _, job in placed]
    check_idle(layers, jobs, composer.options_seen, conf.remarks)
    _check_auto_rate(jobs, swept, layers.tuned)
    for job in jobs if training else ():
        require_text(job.config, job.winners)

    keys = list(dict.fromkeys(key for grid in grids for key in grid.own_keys))
    rows = at_first_level([values_of(job, keys) for job in jobs])
    names = {key: axis_name(key, jobs) for key in swept if key != "seed" and key in rows[0]}
    specs = [_cell(grid, job, row, names) for (grid, job), row in zip(placed, rows, strict=True)]
    names = {key: key for key in grids[0].levels} | names
    question, *others = (read_question(grid.winners, names) for grid in grids)
    if any(other != question for other in others):
        raise UserError("ablation.* and seed=auto must be the same for every job. Set them on the command line.")
    sweep = Sweep.of(specs, _tuned(layers, names, conf), layers.launcher)
    return replace(sweep, question=question, afresh=layers.afresh)


def _grid(layers: Layers, experiment: str, arm: str) -> _Grid:
    in_experiment, in_arm = layers.experiments[experiment], layers.arms.get(arm, [])
    settings = [*in_experiment, *in_arm, *layers.typed]
    winners = stack(settings)
    check_grid(winners)
    # An axis keeps its place when a later setting gives it other levels.
    first_named = [s for s in stack(in_experiment).values() if s.source.rank == Rank.AXIS] + in_arm + layers.typed
    keys = dict.fromkeys(setting.key for setting in first_named if setting.key not in QUESTION_KEYS)
    axes = [winners[key] for key in keys if key in winners and winners[key].swept]
    levels = ({"experiment": experiment} if len(layers.experiments) > 1 else {}) | ({ARM: arm} if arm else {})
    return _Grid(levels, settings, winners, axes, in_arm)


def _cell(grid: _Grid, job: Composed, values: dict[str, Any], axis_names: dict[str, str]) -> RunSpec:
    arm = ArmId(grid.levels).at({name: values[key] for key, name in axis_names.items()})
    varied = {axis_names.get(key, key): values[key] for key in grid.own_keys if key in values}
    sources = {key: setting.source for key, setting in job.winners.items()}
    return RunSpec(job.config, job.choices, arm, varied, job.auto_rate, sources, job.withheld_plugins, job.by_passes)


def _check_auto_rate(jobs: list[Composed], swept: list[str], tuned: list[str]) -> None:
    if not any(job.auto_rate for job in jobs):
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
