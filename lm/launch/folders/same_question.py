"""Whether a sweep asks the question that a folder holds: the same axes, shared settings and text."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm.config.precedence import Rank
from lm.config.sweep import RunSpec
from lm.keys import AUTO, as_typed, hashable, is_option_of, owner
from lm.launch.folders.confirmation import is_planned
from lm.launch.planning.plan import Plan
from lm.reporting.collecting.stored_runs import read_runs
from lm.schema import BUDGET_KEYS, Settings, settings_of
from lm.storage.arm_id import ARM, ArmId
from lm.storage.folder import DAMAGE, GROUPS, RunFolder
from lm.storage.identity import arm_settings
from lm.storage.sweep_record import SEED_LOOKS, Question, SweepRecord
from lm.training.job import Job

TEXT = "text"  # stands for the data.* and tokenizer.* keys, which count through the tokens that they give


def other_question(plan: Plan, folder: Path, record: SweepRecord) -> str:
    """Name what sets the plan's question apart from the folder's. The name is empty if nothing does."""
    sweep = plan.sweep
    if sweep.question.confirmation or record.question.confirmation:  # nothing can be added to one
        is_same = sweep.question.confirmation == record.question.confirmation
        return "" if is_same and all(is_planned(run, plan) for run in read_runs(folder)[0]) else "other"
    unswept = record.axes.keys() - sweep.axes.keys()
    is_named = all(_names(plan.planner.command, spec, axis) for spec in sweep.specs for axis in unswept)
    if sweep.axes.keys() - record.axes.keys() or not is_named:
        names = sweep.axes.get(ARM, []) + [axis.rpartition(".")[2] for axis in sweep.axes if axis != ARM]
        return "-".join(names) or "seeds"

    planned = [(plan.spec_of(job), job) for job in plan.arms]
    asked = {arm_on(spec, record.axes): (spec, job) for spec, job in planned}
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
            return name if key == TEXT or value is None else f"{name}_{Path(as_typed(value)).name}"
    return _other_design(sweep.question, record, list(asked))


def _other_design(question: Question, record: SweepRecord, arms: list[ArmId]) -> str:
    """Some sweeps cannot be put together from parts."""
    earlier_arms = [job.levels for job in record.jobs]
    if question.auto_seeds:  # its verdicts hold only for the runs that it chooses, so it must choose all of them
        has_seeds = record.question.auto_seeds or all(job.seed < SEED_LOOKS[0] for job in record.jobs)
        return "" if has_seeds and set(earlier_arms) <= set(arms) else "auto_seeds"
    if record.question.auto_seeds:
        return "fixed_seeds"
    return "ladder" if question.ladder and earlier_arms and earlier_arms[0] not in arms else ""


@dataclass(frozen=True)
class _StoredArm:
    settings: Settings
    automatic: list[str]
    definitions: dict[str, str]


def _stored_arms(folder: Path, record: SweepRecord) -> dict[ArmId, _StoredArm]:
    """Describe each arm that has begun, from one run of its latest version."""
    searched = {search.levels for search in record.rates}
    arms = {}
    for job in sorted(record.jobs, key=lambda job: job.edited):
        arm = job.levels
        if job.folder is None or job.rung or arm in arms:
            continue
        run = RunFolder(folder / job.folder)
        with suppress(*DAMAGE):
            manifest = run.manifest()
            hardware = manifest.hardware["device"], manifest.precision
            settings = _compared(settings_of(run.config()), manifest.data_fingerprint, *hardware, arm in searched)
            arms[arm] = _StoredArm(settings, manifest.automatic, manifest.definitions)
    return arms


def _compared(settings: Settings, text: str, device: str, precision: str, auto_rate: bool) -> Settings:
    """Return the settings that tell arms apart, with what the text and the hardware came to."""
    by_content = "data.", "tokenizer.", "seed"
    compared = {key: hashable(value) for key, value in arm_settings(settings).items() if not key.startswith(by_content)}
    compared |= {"hardware.device": device, "hardware.precision": precision, TEXT: text}
    return compared | {"optim.lr": AUTO} if auto_rate else compared


def _differences(stored: _StoredArm, spec: RunSpec, job: Job) -> Settings:
    """Return the job's value of each key in which it differs from the stored arm."""
    hardware = job.hardware.device, job.hardware.precision
    settings = _compared(job.settings, job.data_fingerprint, *hardware, spec.auto_rate)
    # An edit of the code can change its options' defaults.
    edited = [name for name, mark in job.fingerprints.items() if stored.definitions.get(name, mark) != mark]
    options = tuple("optim.options." if name.startswith(("optim", "schedules.")) else f"{name}." for name in edited)
    # What lm fits to a run's length is not known until the steps have been timed.
    fitted = {key for key in stored.automatic if key in spec.by_passes or not spec.gives(key)} - {"optim.lr"}
    if "optim" in edited and not _is_typed(spec, "optim.lr"):
        options += ("optim.lr",)
    keys = [key for key in settings | stored.settings if key not in fitted and not key.startswith(options)]
    keys.sort(key=lambda key: not _is_typed(spec, key))  # what the user typed names a folder best
    return {key: settings.get(key) for key in keys if settings.get(key) != stored.settings.get(key)}


def _shared_differences(stored: list[_StoredArm], record: SweepRecord, spec: RunSpec, job: Job) -> Settings:
    """Return the differences of a new arm that cannot be put down to its being another arm."""
    first = stored[0].settings
    own = {*record.axes, *spec.varied, *(key for key in job.origin.automatic if key != "optim.lr")}
    varying = {key for arm in stored for key in arm.settings | first if arm.settings.get(key) != first.get(key)}
    if own.intersection(BUDGET_KEYS):
        own.update(BUDGET_KEYS)
    if any(key.startswith(("data", "tokenizer", "train.init_from")) for key in own):
        own.add(TEXT)
    sections = {name.partition("/")[0] for name in own.intersection(GROUPS)}

    def is_its_own(key: str) -> bool:
        follows = (
            key in varying
            or (is_option_of(key, "ideas", "callbacks") and owner(key) in own)
            or key.partition(".")[0] in sections
        )
        return key in own or (follows and not _is_typed(spec, key))

    return {key: value for key, value in _differences(stored[0], spec, job).items() if not is_its_own(key)}


def _is_typed(spec: RunSpec, key: str) -> bool:
    return key in spec.sources and spec.sources[key].rank == Rank.COMMAND_LINE


def _names(command: str, spec: RunSpec, axis: str) -> bool:
    """Whether the command gives that axis a level, and does not merely leave it at its default."""
    return _is_typed(spec, axis) or (axis in spec.choices and f" {axis}=" in f" {command}")


def arm_on(spec: RunSpec, axes: Mapping[str, list[Any]]) -> ArmId:
    """Return the spec's levels on the folder's axes, also where the command gives only one level."""
    known = settings_of(spec.config) | spec.choices | spec.arm
    # What is no setting is an idea that is off, or one of its options, which then sits at its first level.
    return ArmId({axis: known.get(axis, False if axis.count(".") == 1 else levels[0]) for axis, levels in axes.items()})
