"""From a command line to the config of every job that it asks for."""

import itertools
import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm.config.compose import check_key, compose_config
from lm.config.escaping import typed
from lm.config.experiment import Experiment, load_experiment, read_arms, stored_run
from lm.config.overrides import MOST_JOBS, Overrides, from_command_line
from lm.config.request import Cell, Request
from lm.config.schema import BUDGET_KEYS
from lm.console import warn
from lm.errors import UserError
from lm.files import user_path
from lm.runs.folder import GROUPS, flatten
from lm.runs.sweep_record import ARM


def expand(arguments: list[str], config_file: Path | None = None) -> Request:
    """Later beats earlier: the experiment's settings, its axes, an arm, the command line."""
    arguments = [re.sub(r"^\+*hydra\.sweeper\.params\.", "", text) for text in arguments]
    launcher = [text for text in arguments if text.lstrip("+").startswith(("hydra.", "hydra/"))]
    given = from_command_line([text for text in arguments if text not in launcher])
    if "optim.name" in given:
        raise UserError("optim.name alone would keep another optimizer's learning rate. Write optim=NAME.")
    experiments = _experiments(given, config_file)
    first = next(iter(experiments.values()))
    arms, tuned = _arms(first, given), [key for keys in given.pop("ablation.tuned", [first.tuned]) for key in keys]
    for key in given:
        if beaten := [arm for arm, settings in arms.items() if key in settings]:
            warn(f"The command line replaces {key} in the arms {', '.join(beaten)}: their names may mislead.")

    grids = {arm: _layered(first.axes, settings, given) for arm, settings in (arms or {"": {}}).items()}
    for key in [*tuned, *(key for grid in grids.values() for key in grid)]:
        check_key(key)
    if len(experiments) * sum(math.prod(map(len, grid.values())) for grid in grids.values()) > MOST_JOBS:
        raise UserError(f"That is more than {MOST_JOBS:,} jobs. Sweep fewer levels, or list ablation.arms.")
    axes = list(dict.fromkeys(key for grid in grids.values() for key, levels in grid.items() if len(levels) > 1))
    _check_axes(axes, grids)

    cells: list[Cell] = []
    for (name, experiment), (arm, grid) in itertools.product(experiments.items(), grids.items()):
        for values in itertools.product(*grid.values()):
            chosen = dict(zip(grid, values, strict=True))
            config, choices = compose_config(experiment.settings, chosen)
            levels: dict[str, Any] = ({"experiment": name} if len(experiments) > 1 else {}) | (
                {ARM: arm} if arm else {}
            )
            found = flatten(asdict(config)) | dict.fromkeys(GROUPS) | choices
            levels |= {key: found[key] for key in axes if key != "seed"}
            varied = {key: found[key] for key in grid if len(grid[key]) > 1 or key in arms.get(arm, ())}
            cells.append(Cell(config, choices, levels, varied))
    return Request.of(cells, [key for key in tuned if key in axes], [*first.hydra, *launcher])


def _experiments(given: Overrides, config_file: Path | None) -> dict[str, Experiment]:
    names = [typed(str(name)) for name in given.pop("experiment", []) if name]
    if resumed := given.get("run.resume", [None])[0]:
        return {"": stored_run(user_path(typed(str(resumed))) / "config.yaml")}
    if config_file:
        if names:
            raise UserError("--config gives every setting, so experiment= has nothing to add. Leave one of them out.")
        return {"": stored_run(config_file)}
    experiments = {name: load_experiment(name) for name in names}
    if len(experiments) > 1:
        for name, experiment in experiments.items():
            if experiment.axes or experiment.arms:
                raise UserError(f"experiment={name} is a sweep of its own, and cannot be a level of one. Run it alone.")
            del experiment.settings["run.name"]
    return experiments or {"": Experiment()}


def _arms(experiment: Experiment, given: Overrides) -> dict[str, Overrides]:
    """Takes them out of `given`: `ablation.arms=` replaces the experiment's, and `ablation.arms.NAME=` adds one."""
    arms = experiment.arms
    if "ablation.arms" in given:
        replacement = given.pop("ablation.arms")[0] or {}
        if not isinstance(replacement, dict):
            raise UserError("ablation.arms maps names to settings. Write one as 'ablation.arms.NAME=[key=value]'.")
        arms = read_arms(replacement)
    added = [key for key in given if key.startswith("ablation.arms.")]
    return arms | read_arms({key.removeprefix("ablation.arms."): given.pop(key)[0] for key in added})


def _layered(*layers: Overrides) -> Overrides:
    grid: Overrides = {}
    for layer in layers:
        if layer.keys() & BUDGET_KEYS:
            grid = {key: levels for key, levels in grid.items() if key not in BUDGET_KEYS or key in layer}
        grid |= layer
    return grid


def _check_axes(axes: list[str], grids: dict[str, Overrides]) -> None:
    for key in axes:
        if key.startswith("run."):
            raise UserError(
                f"{key} cannot be swept, since a sweep has one folder. Give one value; quote any comma in it."
            )
    for grid in grids.values():
        for key, levels in grid.items():
            if not levels:
                raise UserError(f"The sweep over {key} has no levels. Give at least one.")
