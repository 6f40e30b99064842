"""confirm.yaml: an experiment that repeats a report's comparisons on seeds that played no part in them.

After a loop of tries it has only the best against the baseline, and lm gives it unused text too.
Named arms give no averages and no verdicts by level. So plain keys and `by` stay axes, and all else is named arms.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from lm.config.settings import literal
from lm.files import write_text
from lm.keys import AUTO, Kind, as_typed, hashable, owner, within
from lm.privacy import shareable, without_credentials
from lm.reporting.collecting.arms import Arm
from lm.reporting.collecting.factors import Factor, is_bundle
from lm.reporting.pages.page import CONFIRMATION, confirm_command, plugins_of
from lm.reporting.pages.sharing import from_here
from lm.reporting.report import Report
from lm.schema import BUDGET_KEYS, OPTIMIZERS, Settings, keys_of, settings_of
from lm.storage.folder import RunFolder
from lm.storage.records import ARM, ArmId
from lm.storage.sweep_record import CONFIRMING_SEEDS, Question

HEADER = "# Repeats the comparisons of the report beside this file on fresh seeds. Each report rewrites it.\n"
OF_TRIES = "# Compares the best try with the baseline, on fresh seeds and unused text. Each report rewrites it.\n"
WITHOUT_BY = "# No one grid gives these arms, so each is compared with the first, not level by level.\n"
FEWEST_SEEDS = 3


def write_confirmation(report: Report, out: Path) -> None:
    if not confirm_command(report):
        (out / CONFIRMATION).unlink(missing_ok=True)  # an earlier report's would pass for this one's
        return
    finalists = report.finalists
    paired = {levels for effect in report.effects + report.effects_by for levels in effect.arms}
    arms = finalists or [arm for levels, arm in report.arms.items() if levels in paired]
    ablation: dict[str, Any] = Question(metric=report.metric, margin=report.record.question.margin).given
    if finalists:
        header = OF_TRIES
        axes: list[Factor] = []
        named = {arm.levels: _settings(arm) | {"plugins": plugins_of(report, arm.runs[0])} for arm in arms}
        seeds = CONFIRMING_SEEDS
        ablation["confirms"] = [str(arm.runs[0].path.absolute()) for arm in arms]
    else:
        header = HEADER
        axes, named = _layout(report, arms)
        seeds = max(FEWEST_SEEDS, *(len(arm.runs) for arm in arms))
        if any(axis.name == report.by for axis in axes) or (report.by == ARM and len(axes) + 1 == len(report.compared)):
            ablation["by"] = report.by
        elif report.by:
            header += WITHOUT_BY
        if ladder := report.record.question.ladder:
            ablation["ladder"] = ladder

    first, *later = named.values()
    shared = {key: value for key, value in first.items() if all(key in settings for settings in later)}
    if later:
        ablation["arms"] = _named_arms(named, shared, [] if finalists else report.tuned)
    first_seed = 1 + max(entry.seed or 0 for entry in report.statuses)
    params = {axis.name: ",".join(as_typed(_quoted(level)) for level in from_here(axis.levels)) for axis in axes}
    params["seed"] = ",".join(map(str, range(first_seed, first_seed + seeds)))
    experiment = _base_config(report, arms, shared)
    if ablation:
        experiment["ablation"] = ablation
    experiment["hydra"] = {"sweeper": {"params": params}}
    text = yaml.safe_dump(literal(from_here(without_credentials(experiment))), sort_keys=False, allow_unicode=True)
    write_text(out / CONFIRMATION, header + text)


def _layout(report: Report, arms: Sequence[Arm]) -> tuple[list[Factor], dict[ArmId, Settings]]:
    """Return the factors that stay axes, and the settings at each combination of the others."""
    by = [factor for factor in report.compared if factor.name == report.by != ARM]
    plain = [factor for factor in report.compared if factor in by or _is_plain(factor, arms)]
    for axes in filter(None, [plain, by]):
        if named := _beside(report, arms, axes, pin_rate=True):
            return axes, named
        # Rates that differ across a grid cannot be pinned, but the search gives them again.
        if len(report.compared) > 1 and (named := _beside(report, arms, axes, pin_rate=False)):
            return axes, named
    return [], {arm.levels: _settings(arm) for arm in arms}


def _is_plain(factor: Factor, arms: Sequence[Arm]) -> bool:
    """Whether it is a config key, and its levels are that key's values, which Hydra reads unquoted."""
    users = [arm for arm in arms if arm.runs[0].uses(factor.name)]
    is_bare = all(re.fullmatch(r"[\w.+-]+", as_typed(level), re.ASCII) for level in factor.levels)
    is_key = not is_bundle(factor.name) and not within(factor.name, "callbacks")
    return is_key and is_bare and all(arm.runs[0].setting(factor.name) == arm.levels[factor.name] for arm in users)


def _beside(report: Report, arms: Sequence[Arm], axes: Sequence[Factor], pin_rate: bool) -> dict[ArmId, Settings]:
    """Return what is left to set beside these axes, or nothing if no settings would give exactly these arms."""
    names = [axis.name for axis in axes]
    given = _set_by(report, arms, names)
    named: dict[ArmId, Settings] = defaultdict(dict)
    members: dict[ArmId, list[Settings]] = defaultdict(list)
    points: dict[ArmId, Settings] = {}
    for arm in arms:
        settings = _settings(arm, pin_rate)
        others = arm.levels.without(*names)
        members[others].append(settings)
        from_axes = {key: value for key, value in settings.items() if key in given}
        if points.setdefault(arm.levels.without(*others), from_axes) != from_axes:
            return {}
        for key, value in settings.items():
            if key not in given and named[others].setdefault(key, value) != value and key in arm.runs[0].identity:
                return {}
    for others, grid in members.items():
        everywhere = all(key in settings or owner(key) in names for settings in grid for key in named[others])
        if not everywhere or len(grid) != _grid_size(axes):
            return {}
    return named


def _set_by(report: Report, arms: Sequence[Arm], axes: Sequence[str]) -> set[str]:
    """Return the keys that are left to these axes: their own, and those that a group among them sets."""
    groups = [effect for effect in report.effects if effect.factor in axes and is_bundle(effect.factor)]
    given = {*axes, *(key for effect in groups for key in report.changes(effect) if key != "optim.lr")}
    configs = [arm.runs[0].config for arm in arms]
    if "optim" in axes and not report.tuned and all(config["optim.lr"] != AUTO for config in configs):
        given.add("optim.lr")
    if "optim" in axes and any(config["optim.name"] not in OPTIMIZERS for config in configs):
        # A plug-in's optimizer refuses the keys that it would ignore, even at their defaults.
        defaults = {key: hashable(value) for key, value in settings_of({}).items() if within(key, "optim")}
        given.update(key for key in defaults.keys() - {"optim.lr"} if configs[0][key] == defaults[key])
    return given.union(BUDGET_KEYS) if given.intersection(BUDGET_KEYS) else given


def _grid_size(axes: Sequence[Factor]) -> int:
    """An idea that is off makes one arm, however many levels its options have."""
    sizes = {axis.name: len(axis.levels) for axis in axes}
    for idea in [name for name in sizes if within(name, "ideas") and name == owner(name)]:
        sizes[idea] = 1 + math.prod(sizes.pop(name) for name in list(sizes) if within(name, idea))
    return math.prod(sizes.values())


def _settings(arm: Arm, pin_rate: bool = True) -> Settings:
    run = arm.runs[0]
    keys = [*(key for key in run.identity if key in run.config), *keys_of(Kind.SPEED | Kind.RECORDING)]
    return {key: run.config[key] for key in keys} | run.fitted | ({"optim.lr": run.rate} if pin_rate else {})


def _base_config(report: Report, arms: Sequence[Arm], shared: Settings) -> dict[str, Any]:
    """Return the first arm's stored config, with `shared` in place of what makes it that arm."""
    config = next(folder for run in arms[0].runs if (folder := RunFolder(run.path)).exists()).config()
    own = _settings(arms[0]).keys() - shared.keys()
    config = _without(config, own | {"seed", "ideas", "run.resume", "run.dry"})
    if "optim.lr" in shared:
        config.setdefault("optim", {})["lr"] = shared["optim.lr"]
    config |= {key: value for key, value in shared.items() if within(key, "ideas")}
    every_plugin = dict.fromkeys(plugin for arm in arms for plugin in arm.runs[0].config["plugins"])
    config["plugins"] = list(shared.get("plugins", every_plugin))
    config.setdefault("run", {})["name"] = f"{report.name}_confirm"
    return config


def _without(config: dict[str, Any], keys: set[str], prefix: str = "") -> dict[str, Any]:
    """Return the config without these keys, and without the tables that this leaves empty."""
    kept = {name: value for name, value in config.items() if f"{prefix}{name}" not in keys}
    kept |= {name: _without(value, keys, f"{prefix}{name}.") for name, value in kept.items() if isinstance(value, dict)}
    return {name: value for name, value in kept.items() if value != {}}


def _named_arms(arms: dict[ArmId, Settings], shared: Settings, tuned: Sequence[str]) -> dict[str, Settings]:
    named: dict[str, Settings] = {}
    for levels, settings in arms.items():
        name = re.sub(r"[^\w-]+", "_", shareable(levels).label).strip("_") or "arm"
        if list(levels) == [ARM]:
            name = levels[ARM]
        while name in named:
            name += "_"
        own = {key: value for key, value in settings.items() if key in tuned or shared.get(key, ...) != value}
        # Setting one budget replaces the others.
        named[name] = {key: value for key, value in own.items() if key not in BUDGET_KEYS or value is not None}
    return named


def _quoted(level: Any) -> Any:
    """Put text in quotes where Hydra would read it as something else."""
    if isinstance(level, tuple):
        return tuple(map(_quoted, level))
    if not isinstance(level, str) or re.fullmatch(r"[\w./+-]+", level, re.ASCII):
        return level
    return "'" + re.sub(r"(?<!\\)(\\*+)('|$)", lambda found: found[1] * 2 + found[2].replace("'", r"\'"), level) + "'"
