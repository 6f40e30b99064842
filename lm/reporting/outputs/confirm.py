"""confirm.yaml: an experiment that repeats a report's comparisons on seeds that played no part in them."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from lm.config.keys import literal
from lm.files import write_text
from lm.keys import AUTO, Kind, hashable
from lm.privacy import shareable, without_credentials
from lm.reporting.collecting.arms import Arm
from lm.reporting.collecting.factors import Cell, Factor, applies, is_bundle, label, owner, shell_line, show
from lm.reporting.pages.sharing import from_here, typed_path
from lm.reporting.report import Report
from lm.runs.arm_id import ARM
from lm.runs.folder import RunFolder
from lm.schema import BUDGET_KEYS, OPTIMIZERS, keys_of, settings_of

FILE_NAME = "confirm.yaml"
HEADER = "# Repeats the comparisons of the report beside this file on fresh seeds. Each report rewrites it.\n"
FEWEST_SEEDS = 3

Settings = dict[str, Any]  # by dotted key
Levels = tuple[tuple[str, Any], ...]  # of the factors that become named arms


def confirm_command(report: Report) -> str | None:
    """None where nothing was compared, or the file could not be written."""
    if report.out is None or not any(effect.pairs for effect in report.effects):
        return None
    return shell_line(["python", "-m", "lm.train", "-m", f"experiment={typed_path(report, report.out) / FILE_NAME}"])


def write_confirmation(report: Report, out: Path) -> None:
    if confirm_command(report):
        experiment = from_here(without_credentials(_experiment(report)))
        lost = report.by and "by" not in experiment.get("ablation", {})
        remark = "# No one grid gives these arms, so each is compared with the first, not level by level.\n"
        text = yaml.safe_dump(literal(experiment), sort_keys=False, allow_unicode=True)
        write_text(out / FILE_NAME, HEADER + remark * bool(lost) + text)


def _experiment(report: Report) -> dict[str, Any]:
    paired = {cell for effect in report.effects + report.effects_by for cell in effect.cells}
    arms = [arm for cell, arm in report.arms.items() if cell in paired]
    axes, shared, named = _layout(report, arms)

    config = _base_config(report, arms, shared)
    question = report.record.question
    keeps_by = report.by in (*(axis.name for axis in axes), ARM if len(axes) + 1 == len(report.compared) else "")
    ablation = {
        "arms": named,
        "by": report.by if keeps_by else None,
        "metric": report.metric if report.metric != "final" else None,
        "margin": question.margin,
        "ladder": question.ladder or None,
    }
    if ablation := {key: value for key, value in ablation.items() if value is not None}:
        config["ablation"] = ablation
    params = {axis.name: ",".join(map(_typed, from_here(axis.levels))) for axis in axes}
    first = 1 + max(entry.seed for entry in report.entries if entry.seed is not None)
    count = max(FEWEST_SEEDS, *(len(arm.runs) for arm in arms))
    params["seed"] = ",".join(map(str, range(first, first + count)))
    return config | {"hydra": {"sweeper": {"params": params}}}


def _base_config(report: Report, arms: Sequence[Arm], shared: Settings) -> dict[str, Any]:
    """The first arm's stored config, with `shared` in place of what makes it that arm."""
    config = next(folder for run in arms[0].runs if (folder := RunFolder(run.path)).exists()).config()
    del config["seed"]
    for key in _settings(arms[0], pin_rate=True).keys() - shared.keys():
        *sections, last = key.split(".")
        table = config
        for section in sections:
            table = table.get(section) or {}
        table.pop(last, None)
    config["ideas"] = {}
    config["optim"] = config.get("optim", {}) | ({"lr": shared["optim.lr"]} if "optim.lr" in shared else {})
    config = _without_empty_tables(config) | {key: value for key, value in shared.items() if key.startswith("ideas.")}
    if plugins := list(dict.fromkeys(plugin for arm in arms for plugin in arm.runs[0].config["plugins"])):
        config["plugins"] = plugins
    run = {key: value for key, value in (config.get("run") or {}).items() if key not in ("resume", "dry")}
    return config | {"run": run | {"name": f"{report.name}_confirm"}}


def _without_empty_tables(config: dict[str, Any]) -> dict[str, Any]:
    tables = {key: _without_empty_tables(value) for key, value in config.items() if isinstance(value, dict)}
    return {key: tables.get(key, value) for key, value in config.items() if tables.get(key) != {}}


def _layout(report: Report, arms: Sequence[Arm]) -> tuple[list[Factor], Settings, dict[str, Settings] | None]:
    """As many factors as can stay axes, the settings that all arms share, and named arms for the rest."""
    by = [factor for factor in report.compared if factor.name == report.by != ARM]
    plain = [factor for factor in report.compared if factor in by or _is_plain(report, factor)]
    tries: list[tuple[list[Factor], bool]] = []
    if report.by or (len(plain) == len(report.compared) and not report.tuned):
        tries += [(plain, True)] + [(by, True)] * bool(by)
        # Rates that differ along an axis cannot be pinned, but the search gives them again.
        tries += [(axes, False) for axes, _ in tries if len(report.compared) > 1]
    layouts = ((axes, _around(report, arms, axes, pin_rate)) for axes, pin_rate in [*tries, ([], True)])
    return next((axes, *found) for axes, found in layouts if found)


def _is_plain(report: Report, factor: Factor) -> bool:
    """Whether it is a config key, with levels that Hydra reads unquoted."""
    firsts = [(arm.levels[factor.name], arm.runs[0]) for arm in report.arms.values()]
    return (
        not is_bundle(factor.name)
        and not factor.name.startswith("callbacks.")
        and all(re.fullmatch(r"[\w.+-]+", show(level), re.ASCII) for level in factor.levels)
        and all(run.setting(factor.name) == level for level, run in firsts if applies(factor.name, run))
    )


def _around(
    report: Report, arms: Sequence[Arm], axes: Sequence[Factor], pin_rate: bool
) -> tuple[Settings, dict[str, Settings] | None] | None:
    """What is left to set beside these axes; None if no settings would give exactly these arms."""
    names = [axis.name for axis in axes]
    groups = [effect for effect in report.effects if effect.factor in names and is_bundle(effect.factor)]
    given = {*names, *(key for effect in groups for key in report.changes(effect) if key != "optim.lr")}
    if "optim" in names and not report.tuned and not any(arm.runs[0].config["optim.lr"] == AUTO for arm in arms):
        given.add("optim.lr")
    if "optim" in names and any(arm.runs[0].config["optim.name"] not in OPTIMIZERS for arm in arms):
        # A plug-in's optimizer refuses the keys that it would ignore, even at their defaults.
        defaults = {key: hashable(value) for key, value in settings_of({}).items() if key.startswith("optim.")}
        given.update(key for key in defaults.keys() - {"optim.lr"} if arms[0].runs[0].config[key] == defaults[key])
    if given.intersection(BUDGET_KEYS):
        given.update(BUDGET_KEYS)

    rest: dict[Levels, Settings] = {}
    members: dict[Levels, list[Settings]] = {}
    from_axes: dict[Cell, Settings] = {}
    for arm in arms:
        settings, others = _settings(arm, pin_rate), tuple(item for item in arm.levels.items() if item[0] not in names)
        members.setdefault(others, []).append(settings)
        own = {key: value for key, value in settings.items() if key in given}
        if from_axes.setdefault(tuple(arm.levels[name] for name in names), own) != own:
            return None
        for key in (key for key in settings if key not in given):
            agrees = rest.setdefault(others, {}).setdefault(key, settings[key]) == settings[key]
            if not agrees and key in arm.runs[0].identity:
                return None
    for others, group in members.items():
        everywhere = all(key in settings or owner(key) in names for settings in group for key in rest[others])
        if not everywhere or len(group) != _grid_size(axes):
            return None

    first, *later = rest.values()
    shared = {key: value for key, value in first.items() if all(key in settings for settings in later)}
    return shared, _named(rest, shared, report.tuned) if later else None


def _grid_size(axes: Sequence[Factor]) -> int:
    """An idea that is off makes one arm, however many levels its options have."""
    names = {axis.name for axis in axes}
    options = {
        name: math.prod(len(axis.levels) for axis in axes if owner(axis.name) == name)
        for name in names
        if name.startswith("ideas.") and not owner(name)
    }
    rest = [axis for axis in axes if axis.name not in options and owner(axis.name) not in options]
    return math.prod(len(axis.levels) for axis in rest) * math.prod(1 + size for size in options.values())


def _named(rest: dict[Levels, Settings], shared: Settings, tuned: Sequence[str]) -> dict[str, Settings]:
    named: dict[str, Settings] = {}
    for levels, settings in rest.items():
        name = re.sub(r"[^\w-]+", "_", label(shareable(dict(levels)))).strip("_") or "arm"
        if [factor for factor, _ in levels] == [ARM]:
            name = levels[0][1]
        while name in named:
            name += "_"
        own = {key: value for key, value in settings.items() if key in tuned or shared.get(key, ...) != value}
        # Setting one budget replaces the others.
        named[name] = {key: value for key, value in own.items() if key not in BUDGET_KEYS or value is not None}
    return named


def _settings(arm: Arm, pin_rate: bool) -> Settings:
    run = arm.runs[0]
    keys = [*(key for key in run.identity if key in run.config), *keys_of(Kind.SPEED | Kind.RECORDING)]
    return {key: run.config[key] for key in keys} | run.fitted | ({"optim.lr": run.rate} if pin_rate else {})


def _typed(level: Any) -> str:
    """As Hydra reads it."""
    if isinstance(level, tuple):
        return f"[{','.join(map(_typed, level))}]"
    if not isinstance(level, str) or re.fullmatch(r"[\w./+-]+", level, re.ASCII):
        return show(level)
    return "'" + re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + "\\'" * bool(found[2]), level) + "'"
