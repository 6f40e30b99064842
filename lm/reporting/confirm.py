"""confirm.yaml: an experiment that repeats a report's comparisons on seeds that played no part in them."""

import math
import re
import shlex
from typing import Any

import yaml

from lm.config.escaping import literal
from lm.files import write_text
from lm.reporting.analysis import Report
from lm.reporting.arms import Arm
from lm.reporting.factors import is_bundle, label, show
from lm.runs.folder import RunFolder
from lm.runs.identity import INCIDENTAL_KEYS

FILE_NAME = "confirm.yaml"
HEADER = "# Repeats the comparisons of the report beside this file on fresh seeds. Each report rewrites it.\n"
FEWEST_SEEDS = 3


def confirm_command(report: Report) -> str | None:
    """None where nothing was compared."""
    if not any(effect.pairs for effect in report.effects):
        return None
    return shlex.join(["python", "-m", "lm.train", "-m", f"experiment={report.folder / FILE_NAME}"])


def write_confirmation(report: Report) -> None:
    if confirm_command(report):
        text = yaml.safe_dump(literal(_experiment(report)), sort_keys=False, allow_unicode=True)
        write_text(report.folder / FILE_NAME, HEADER + text)


def _experiment(report: Report) -> dict[str, Any]:
    paired = {cell for effect in report.effects for pair in effect.pairs for cell in pair}
    arms = [arm for cell, arm in report.arms.items() if cell in paired]
    config = RunFolder(arms[0].runs[0].path).config()
    del config["seed"]
    run = {key: value for key, value in (config.get("run") or {}).items() if key not in ("resume", "dry")}
    config["run"] = run | {"name": f"{run.get('name') or report.name}_confirm"}

    params = {}
    if _is_plain_grid(report):
        params = {factor.name: ",".join(map(show, factor.levels)) for factor in report.factors}
    else:
        config["ablation"] = {"arms": _named_arms(arms)}
    first = 1 + max(entry.seed for entry in report.entries if entry.seed is not None)
    count = max(FEWEST_SEEDS, *(len(arm.runs) for arm in arms))
    params["seed"] = ",".join(map(str, range(first, first + count)))
    return config | {"hydra": {"sweeper": {"params": params}}}


def _is_plain_grid(report: Report) -> bool:
    """Whether a list of levels per key, which Hydra reads unquoted, gives exactly these arms."""
    levels = [level for factor in report.factors for level in factor.levels]
    return (
        not report.tuned
        and len(report.arms) == math.prod(len(factor.levels) for factor in report.factors)
        and all(re.fullmatch(r"[\w.+-]+", show(level), re.ASCII) for level in levels)
        and all(arm.levels.items() <= arm.runs[0].config.items() for arm in report.arms.values())
        and not any(is_bundle(effect.factor) or report.changes(effect) for effect in report.effects)
    )


def _named_arms(arms: list[Arm]) -> dict[str, dict[str, Any]]:
    baseline = arms[0].runs[0]
    named: dict[str, dict[str, Any]] = {}
    for arm in arms:
        run = arm.runs[0]
        keys = [*baseline.identity, *run.identity, *sorted(INCIDENTAL_KEYS), *arm.tuned]
        name = re.sub(r"[^\w-]+", "_", label(arm.levels)).strip("_") or "arm"
        while name in named:
            name += "_"
        named[name] = {
            key: run.config[key]
            for key in keys
            if key in run.config and (key in arm.tuned or run.config[key] != baseline.config.get(key))
        }
    return named
