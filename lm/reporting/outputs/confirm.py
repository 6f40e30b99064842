"""confirm.yaml: an experiment that replays a report's arms on seeds that played no part in it.

After several attempts, it compares only the best one with the baseline, and lm scores them on unused text.
"""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from lm.config.settings import literal
from lm.files import write_text
from lm.privacy import shareable, without_credentials
from lm.reporting.collecting.arms import Arm
from lm.reporting.pages.page import CONFIRMATION, confirm_command, from_here, plugins_of
from lm.reporting.report import Report
from lm.storage.records import ARM, ArmId
from lm.storage.sweep_record import CONFIRMING_SEEDS

HEADER = "# Confirms the report beside this file, with the settings of the runs below. Each report rewrites it.\n"
FEWEST_SEEDS = 3


def write_confirmation(report: Report, out: Path) -> None:
    if not confirm_command(report):
        (out / CONFIRMATION).unlink(missing_ok=True)  # An earlier report's file would pass for this one's.
        return
    question = replace(report.question, by=report.by, auto_seeds=False)
    if report.finalists:
        entries = [_entry(report, arm, _as_name(arm.levels), out) for arm in report.finalists]
        question = replace(question, by=None, ladder=[], confirms=[entry["run"] for entry in entries])
        seeds = CONFIRMING_SEEDS
    else:
        paired = {levels for effect in report.effects + report.effects_by for levels in effect.arms}
        arms = [arm for levels, arm in report.arms.items() if levels in paired]
        entries = [_entry(report, arm, arm.levels, out) for arm in arms]
        seeds = max(FEWEST_SEEDS, *(len(arm.runs) for arm in arms))
    first_seed = 1 + max(entry.seed or 0 for entry in report.statuses)
    experiment = {
        "run": {"name": f"{report.name}_confirm"},
        "ablation": question.given | {"runs": entries},
        "hydra": {"sweeper": {"params": {"seed": f"range({first_seed},{first_seed + seeds})"}}},
    }
    write_text(out / CONFIRMATION, HEADER + yaml.safe_dump(literal(experiment), sort_keys=False, allow_unicode=True))


def _entry(report: Report, arm: Arm, levels: ArmId, out: Path) -> dict[str, Any]:
    run = next(run for run in arm.runs if run.folder.exists())
    plugins = plugins_of(report, run)
    if measure := report.score.plugin:
        others = [plugin for plugin in plugins if Path(plugin).name != Path(measure).name]
        if others == plugins or not report.tried:  # An attempt needs its own copy of that file.
            plugins = [*others, from_here(measure)]
    folder = os.path.relpath(run.path.resolve(), out.resolve())
    # An earlier lm could put a credential in a folder's name. A pattern finds such a run by its id.
    folder = folder.replace(run.name, report.redact(run.name).replace("…", "*"))
    return {"run": folder, "levels": without_credentials(levels), "plugins": plugins}


def _as_name(levels: ArmId) -> ArmId:
    """Make the levels into one named arm, since a confirmation makes only one comparison."""
    name = re.sub(r"[^\w.-]+", "_", shareable(levels).label).strip("_")
    return levels if list(levels) == [ARM] else ArmId({ARM: name})
