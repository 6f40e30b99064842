"""Whether a sweep asks the question that a folder holds: the same axes, shared settings and text."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm.config.precedence import Rank
from lm.config.request import Cell
from lm.config.schema import BUDGET_KEYS, settings_of
from lm.launch.plan import Plan
from lm.reporting.factors import owner, show
from lm.reporting.runs import AUTO, DAMAGE, hashable
from lm.runs.folder import GROUPS, RunFolder
from lm.runs.identity import arm_settings
from lm.runs.sweep_record import ARM, SEED_LOOKS, Question, SweepRecord
from lm.training.job import Job

TEXT = "text"  # stands for the data.* and tokenizer.* keys, which count through the tokens that they give


def other_question(plan: Plan, folder: Path, record: SweepRecord) -> str:
    """What sets the plan's question apart from the folder's, in a word or two. Nothing if it is the same."""
    request = plan.request
    unswept = record.axes.keys() - request.axes.keys()
    is_named = all(_names(plan.planner.command, cell, axis) for cell in request.cells for axis in unswept)
    if request.axes.keys() - record.axes.keys() or not is_named:
        names = request.axes.get(ARM, []) + [axis.rpartition(".")[2] for axis in request.axes if axis != ARM]
        return "-".join(names) or "seeds"

    cells = {arm_key(cell.levels): cell for cell in request.cells}
    planned = [(cells[arm_key(job.origin.levels)], job) for job in plan.arms]
    asked = {arm_key(levels_on(cell, record.axes)): (cell, job) for cell, job in planned}
    stored = _stored_arms(folder, record)
    if not stored:  # its sweep is only starting
        return "" if plan.planner.command in record.commands else "other"
    if known := [arm for arm in asked if arm in stored]:
        differences = [_differences(stored[arm], *asked[arm]) for arm in known]
    else:
        differences = [_shared_differences(list(stored.values()), record, *arm) for arm in asked.values()]
    for difference in differences:
        for key, value in difference.items():
            name = key.rpartition(".")[2]
            return name if key == TEXT or value is None else f"{name}_{Path(show(value)).name}"
    return _other_design(request.question, record, list(asked))


def _other_design(question: Question, record: SweepRecord, arms: list[str]) -> str:
    """Some sweeps cannot be put together from parts."""
    earlier_arms = [arm_key(job.levels) for job in record.jobs]
    if question.auto_seeds:  # its verdicts hold only for the runs that it chooses, so it must choose all of them
        has_seeds = record.question.auto_seeds or all(job.seed < SEED_LOOKS[0] for job in record.jobs)
        return "" if has_seeds and set(earlier_arms) <= set(arms) else "auto_seeds"
    if record.question.auto_seeds:
        return "fixed_seeds"
    return "ladder" if question.ladder and earlier_arms and earlier_arms[0] not in arms else ""


@dataclass(frozen=True)
class _StoredArm:
    settings: dict[str, Any]
    automatic: list[str]
    definitions: dict[str, str]


def _stored_arms(folder: Path, record: SweepRecord) -> dict[str, _StoredArm]:
    """From one run of each arm that has begun."""
    searched = {arm_key(search.levels) for search in record.rates}
    arms = {}
    for job in record.jobs:
        arm = arm_key(job.levels)
        if job.folder is None or job.rung or arm in arms:
            continue
        run = RunFolder(folder / job.folder)
        with suppress(*DAMAGE):
            manifest = run.manifest()
            hardware = manifest.hardware["device"], manifest.precision
            settings = _compared(settings_of(run.config()), manifest.data_fingerprint, *hardware, arm in searched)
            arms[arm] = _StoredArm(settings, manifest.automatic, manifest.definitions)
    return arms


def _compared(settings: Mapping[str, Any], text: str, device: str, precision: str, auto_rate: bool) -> dict[str, Any]:
    """What the settings came to."""
    by_content = "data.", "tokenizer.", "seed"
    compared = {key: hashable(value) for key, value in arm_settings(settings).items() if not key.startswith(by_content)}
    compared |= {"hardware.device": device, "hardware.precision": precision, TEXT: text}
    return compared | {"optim.lr": AUTO} if auto_rate else compared


def _differences(stored: _StoredArm, cell: Cell, job: Job) -> dict[str, Any]:
    """The job's side of them."""
    hardware = job.hardware.device, job.hardware.precision
    settings = _compared(settings_of(job.config), job.data_fingerprint, *hardware, cell.auto_rate)
    # An edit of the code can change its options' defaults.
    edited = [name for name, mark in job.fingerprints.items() if stored.definitions.get(name, mark) != mark]
    options = tuple("optim.options." if name == "optim" else f"{name}." for name in edited)
    # What lm fits to a run's length is not known until the steps have been timed.
    fitted = {key for key in stored.automatic if key in cell.by_passes or not cell.gives(key)} - {"optim.lr"}
    keys = [key for key in settings | stored.settings if key not in fitted and not key.startswith(options)]
    keys.sort(key=lambda key: not _is_typed(cell, key))  # what the user typed names a folder best
    return {key: settings.get(key) for key in keys if settings.get(key) != stored.settings.get(key)}


def _shared_differences(stored: list[_StoredArm], record: SweepRecord, cell: Cell, job: Job) -> dict[str, Any]:
    """Those of a new arm that cannot be put down to its being another arm."""
    first = stored[0].settings
    own = {*record.axes, *cell.varied, *(key for key in job.origin.automatic if key != "optim.lr")}
    varying = {key for arm in stored for key in arm.settings | first if arm.settings.get(key) != first.get(key)}
    if own.intersection(BUDGET_KEYS):
        own.update(BUDGET_KEYS)
    if any(key.startswith(("data", "tokenizer", "train.init_from")) for key in own):
        own.add(TEXT)
    sections = {name.partition("/")[0] for name in own.intersection(GROUPS)}

    def is_its_own(key: str) -> bool:
        follows = key in varying or owner(key) in own or key.partition(".")[0] in sections
        return key in own or (follows and not _is_typed(cell, key))

    return {key: value for key, value in _differences(stored[0], cell, job).items() if not is_its_own(key)}


def _is_typed(cell: Cell, key: str) -> bool:
    return key in cell.sources and cell.sources[key].rank == Rank.COMMAND_LINE


def _names(command: str, cell: Cell, axis: str) -> bool:
    """Whether the command gives that axis a level, and does not merely leave it at its default."""
    return _is_typed(cell, axis) or (axis in cell.choices and f" {axis}=" in f" {command}")


def levels_on(cell: Cell, axes: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Also on those of the folder's axes where the command gives only one level."""
    known = settings_of(cell.config) | cell.choices | cell.levels
    # What is no setting is an idea that is off, or one of its options, which then sits at its first level.
    return {axis: known.get(axis, False if axis.count(".") == 1 else levels[0]) for axis, levels in axes.items()}


def arm_key(levels: Mapping[str, Any]) -> str:
    return repr(sorted((axis, hashable(level)) for axis, level in levels.items()))
