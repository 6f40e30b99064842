"""From a command's words to the config of every job that they ask for."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm.config.compose import Composed, Composer
from lm.config.groups import Conf
from lm.config.keys import AUTO, QUESTION_KEYS, canonical, is_key, unknown_key
from lm.config.layers import Layers, gather
from lm.config.levels import at_first_level, axis_name, check_unused, values_of
from lm.config.overrides import MOST_JOBS
from lm.config.precedence import Rank, Setting, Winners, pin, stack
from lm.config.question import check_grid, read_question
from lm.config.request import Cell, Request
from lm.errors import UserError
from lm.runs.sweep_record import ARM


def expand(
    words: Sequence[str], config_file: Path | None = None, *, config_dirs: Sequence[Path] = (), training: bool = True
) -> Request:
    """Without `training`, no plug-in that a stored config names is run."""
    conf = Conf(config_dirs)
    layers = gather(words, config_file, conf)
    variants = list(itertools.product(layers.experiments, layers.arms or [""]))
    stacks = {variant: layers.settings(*variant) for variant in variants}
    grids = {variant: stack(settings) for variant, settings in stacks.items()}
    for grid in grids.values():
        check_grid(grid)
    if sum(math.prod(len(setting.levels) for setting in grid.values()) for grid in grids.values()) > MOST_JOBS:
        raise UserError(f"That is more than {MOST_JOBS:,} jobs. Sweep fewer levels, or list ablation.arms.")
    swept = {variant: _swept(layers, variant, grids[variant]) for variant in variants}
    keys = list(dict.fromkeys(setting.key for settings in swept.values() for setting in settings))

    composer, jobs = Composer(conf, training), []
    for variant in variants:
        settings = [setting for setting in stacks[variant] if setting.key not in QUESTION_KEYS]
        if "seed" in grids[variant] and grids[variant]["seed"].value == AUTO:
            settings = [setting for setting in settings if setting.key != "seed"]
        for indices in itertools.product(*(range(len(setting.levels)) for setting in swept[variant])):
            jobs.append((variant, composer.compose(pin(settings, dict(zip(swept[variant], indices, strict=True))))))
    composed = [job for _, job in jobs]
    check_unused(composed, conf.remarks)
    _check_auto_rate(composed, keys, layers.tuned)

    in_arms = [setting.key for arm in layers.arms.values() for setting in arm if not setting.removes]
    rows = at_first_level([values_of(job, list(dict.fromkeys([*keys, *in_arms]))) for job in composed])
    axes = {key: axis_name(key, composed) for key in keys if key != "seed" and key in rows[0]}
    cells = []
    for (variant, job), row in zip(jobs, rows, strict=True):
        name, arm = variant
        levels: dict[str, Any] = ({"experiment": name} if len(layers.experiments) > 1 else {}) | (
            {ARM: arm} if arm else {}
        )
        levels |= {axis: row[key] for key, axis in axes.items()}
        own = {setting.key for setting in [*swept[variant], *layers.arms.get(arm, [])] if setting.key in grids[variant]}
        varied = {axes.get(key, key): value for key, value in row.items() if key in own}
        sources = {key: setting.source.name for key, setting in job.winners.items()}
        cells.append(Cell(job.config, job.choices, levels, varied, job.auto_rate, sources, job.withheld_plugins))

    axes = {key: key for key in ("experiment", ARM) if key in cells[0].levels} | axes
    question, *others = (read_question(grid, axes) for grid in grids.values())
    if any(other != question for other in others):
        raise UserError("The experiments differ in ablation.* or seed=auto. Set those on the command line.")
    request = Request.of(cells, _tuned(layers, keys, axes, conf), layers.launcher)
    return replace(request, question=question, afresh=layers.afresh)


def _swept(layers: Layers, variant: tuple[str, str], grid: Winners) -> list[Setting]:
    """In the order in which the axes were first named."""
    name, arm = variant
    in_experiment = [s for s in stack(layers.experiments[name]).values() if s.source.rank == Rank.AXIS]
    order = dict.fromkeys(setting.key for setting in [*in_experiment, *layers.arms.get(arm, []), *layers.typed])
    return [grid[key] for key in order if key in grid and grid[key].swept and key not in QUESTION_KEYS]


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


def _tuned(layers: Layers, swept: list[str], axes: dict[str, str], conf: Conf) -> list[str]:
    """An experiment's tuned key lapses when the command line gives it one value."""
    tuned = []
    for key in map(canonical, layers.tuned):
        if not is_key(key) and not conf.is_group(key):
            raise unknown_key(key, " in ablation.tuned")
        if key in swept or key in axes.values():
            tuned.append(axes.get(key, key))
        elif all(setting.key != key for setting in layers.typed):
            conf.remarks.warn(f"ablation.tuned names {key}, which is not swept. Give it levels, as in {key}=A,B.")
    return tuned
