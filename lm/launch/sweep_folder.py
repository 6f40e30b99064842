"""One folder holds one question: the same axes, shared settings and text.

More seeds or arms add to it, and another question goes to a folder beside it.
"""

import glob
import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import filelock

from lm.config.settings import Rank
from lm.config.sweep import RunSpec
from lm.console import say
from lm.errors import UserError
from lm.files import make_output_folder
from lm.keys import AUTO, as_typed, hashable, is_option_of, owner
from lm.launch.confirmation import is_planned
from lm.launch.planning.plan import Plan
from lm.schema import BUDGET_KEYS, Settings, settings_of
from lm.storage.folder import DAMAGE, GROUPS, RunFolder
from lm.storage.identity import arm_settings, code_marks
from lm.storage.records import ARM, ArmId, Damaged, distinct
from lm.storage.runs import read_runs
from lm.storage.sweep_record import (
    INTERIM_SEEDS,
    Interval,
    PlannedJob,
    Question,
    SweepRecord,
    holds_proxies,
    read_sweep_record,
)
from lm.training.job import Job

LONGEST_SUFFIX = 40
LOCK = ".sweep.lock"  # held while a sweep runs
TEXT = "text"  # stands for the data.* and tokenizer.* keys, which count through the tokens that they give


def added_to(earlier: SweepRecord, plan: Plan) -> SweepRecord:
    """Merge the plan into the folder's record. What the new command does not say stays as it was."""
    record = replace(plan.record, extended=_extended(earlier, plan))
    kept = _kept_jobs(earlier, plan)
    if not kept or (record.question.auto_seeds and not any(job.edited for job in kept)):
        return record
    axes = {}
    for axis, levels in record.axes.items():
        used = [job.levels[axis] for job in kept]
        before = [level for level in earlier.axes[axis] if level in used]
        names_the_baseline = not before or before[0] in levels or before[0] != earlier.axes[axis][0]
        both = levels + before if names_the_baseline else before + levels
        axes[axis] = distinct(both)
    rates = {search.levels: search for search in earlier.rates + record.rates}
    jobs = kept + record.jobs
    jobs.sort(key=lambda job: ([axes[axis].index(job.levels[axis]) for axis in axes], job.seed))
    return replace(
        record,
        earlier_commands=[command for command in earlier.commands if command != record.command],
        axes=axes,
        tuned=record.tuned or earlier.tuned,
        jobs=jobs,
        question=earlier.question.updated(**record.question.given),
        rates=list(rates.values()),
    )


def _kept_jobs(earlier: SweepRecord, plan: Plan) -> list[PlannedJob]:
    """Return the jobs that have ended, and either are not planned again or ran another version of the code."""
    planned = {_place(job) for job in plan.planned}
    levels = {job.folder: job.levels for job in plan.planned if job.folder}
    arms = {job.levels for job in plan.planned}
    renamed = {job.levels: levels[job.folder] for job in earlier.jobs if job.folder in levels}
    code = {mark for job in plan.jobs for mark in code_marks(job.fingerprints, job.settings).items()}
    names = {name for name, _ in code}
    kept = []
    for job in earlier.jobs:
        if job.levels not in arms:
            job = replace(job, levels=renamed.get(job.levels, job.levels))
        if job.folder is None:
            continue
        run = RunFolder(plan.sweep.folder / job.folder)
        with suppress(*DAMAGE):
            stored = code_marks(run.manifest().definitions, settings_of(run.config()))
            if marks := {mark for mark in stored.items() if mark[0] in names}:
                job = replace(job, edited=not marks <= code)
            status = run.status()
            if job.edited and status == "failed" and not run.crashed():  # no repeat would finish it
                continue
            if status != "unfinished" and (job.edited or _place(job) not in planned):
                kept.append(job)
    return kept


def _extended(earlier: SweepRecord, plan: Plan) -> list[str]:
    """An arm that only has another name is no new level."""
    known = {job.folder for job in earlier.jobs}
    renamed = {job.levels for job in plan.planned if job.folder in known}
    new = [job.levels for job in plan.planned if job.levels not in renamed]
    gained = [axis for axis, levels in earlier.axes.items() if any(arm[axis] not in levels for arm in new)]
    return distinct([*earlier.extended, *gained])


def _place(job: PlannedJob) -> tuple[ArmId, int, float | None]:
    return job.levels, job.seed, job.rung


@dataclass(frozen=True)
class SweepFolder:
    """A sweep's folder, as it was found."""

    folder: Path
    asked_name: str | None  # the run.name that led here, if that is another
    earlier: SweepRecord | None

    def write_record(self, plan: Plan) -> None:
        record = added_to(self.earlier, plan) if self.earlier else plan.record
        replace(record, asked_name=self.asked_name).write(self.folder)


@contextmanager
def claim_folder(plan: Plan) -> Iterator[SweepFolder]:
    """Moves the plan into the folder that holds its question, or else into a free one. A dry run writes nothing."""
    asked = plan.sweep.folder
    home = _find_folder(plan)
    if home.folder != asked:
        say(f"{asked} holds another question, so this sweep has a folder of its own: {home.folder}")
    _move(plan, home)
    if plan.sweep.run.dry:
        yield home
        return
    make_output_folder(home.folder)
    lock = filelock.FileLock(home.folder / LOCK)
    with suppress(filelock.Timeout):  # another sweep of the same question has it
        lock.acquire(timeout=0)
    try:
        if not home.earlier:  # at once, since timing and trials can take long, and another sweep may start meanwhile
            home.write_record(plan)
        yield home
    finally:
        lock.release()


def _find_folder(plan: Plan) -> SweepFolder:
    asked = plan.sweep.folder
    held = _record_in(asked)
    folders = [(asked, held)] if held else []
    folders += _siblings(asked)
    folders.sort(key=lambda found: plan.planner.command not in found[1].commands)
    for folder, record in folders:
        if not other_question(plan, folder, record):
            return SweepFolder(folder, record.asked_name, record)
    if held:
        return SweepFolder(_free_sibling(asked, other_question(plan, asked, held)), asked.name, None)
    if holds_proxies(asked):
        return SweepFolder(_free_sibling(asked, "real"), asked.name, None)
    return SweepFolder(asked, None, None)


def _record_in(folder: Path) -> SweepRecord | None:
    """Return None where the folder is free: no sweep has begun a run in it, and none is about to."""
    with suppress(Damaged):  # the sweep writes it again
        record = read_sweep_record(folder)
        if record and (_is_in_use(folder) or any(job.folder and (folder / job.folder).exists() for job in record.jobs)):
            return record
    return None


def _is_in_use(folder: Path) -> bool:
    if not (folder / LOCK).exists():
        return False
    with suppress(filelock.Timeout), filelock.FileLock(folder / LOCK, timeout=0):
        return False
    return True


def _siblings(asked: Path) -> Iterator[tuple[Path, SweepRecord]]:
    for folder in sorted(asked.parent.glob(f"{glob.escape(asked.name)}-*")):
        with suppress(UserError, OSError):  # another folder's damage is no reason to stop
            if (record := _record_in(folder)) and record.asked_name == asked.name:
                yield folder, record


def folders_beside(asked: Path, difference: str) -> Iterator[Path]:
    suffix = re.sub(r"[^\w.+-]+", "_", difference)[:LONGEST_SUFFIX].strip("_.")
    for number in itertools.count(1):
        yield asked.with_name(f"{asked.name}-{suffix}" + (f"-{number}" if number > 1 else ""))


def _free_sibling(asked: Path, difference: str) -> Path:
    return next(
        folder for folder in folders_beside(asked, difference) if not (_record_in(folder) or holds_proxies(folder))
    )


def _move(plan: Plan, home: SweepFolder) -> None:
    """A command that names one level of an axis gets that axis too."""
    axes = home.earlier.axes if home.earlier else plan.sweep.axes
    if home.folder == plan.sweep.folder and list(axes) == list(plan.sweep.axes):
        return

    def moved(spec: RunSpec) -> RunSpec:
        config = replace(spec.config, run=replace(spec.config.run, name=home.folder.name))
        arm = arm_on(spec, axes)
        varied = spec.varied | {axis: level for axis, level in arm.items() if axis not in spec.arm}
        return replace(spec, config=config, arm=arm, varied=varied)

    plan.sweep = replace(plan.sweep, specs=list(map(moved, plan.sweep.specs)))
    plan.specs = list(map(moved, plan.specs))
    plan.update()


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
        has_seeds = record.question.auto_seeds or all(job.seed < INTERIM_SEEDS[0] for job in record.jobs)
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
    searched = {search.levels: _searched(search.intervals, len(search.trials)) for search in record.rates}
    arms = {}
    for job in sorted(record.jobs, key=lambda job: job.edited):
        arm = job.levels
        if job.folder is None or job.rung or arm in arms:
            continue
        run = RunFolder(folder / job.folder)
        with suppress(*DAMAGE):
            manifest = run.manifest()
            hardware = manifest.hardware["device"], manifest.precision
            settings = _compared(settings_of(run.config()), manifest.data_fingerprint, *hardware) | searched.get(
                arm, {}
            )
            fitted = [key for key in manifest.automatic if key not in ("optim.lr", *searched.get(arm, {}))]
            arms[arm] = _StoredArm(settings, fitted, manifest.definitions)
    return arms


def _compared(settings: Settings, text: str, device: str, precision: str) -> Settings:
    """Return the settings that tell arms apart, with what the text and the hardware came to."""
    by_content = "data.", "tokenizer.", "seed"
    compared = {key: hashable(value) for key, value in arm_settings(settings).items() if not key.startswith(by_content)}
    return compared | {"hardware.device": device, "hardware.precision": precision, TEXT: text}


def _searched(intervals: Mapping[str, Interval], trials: int) -> Settings:
    """The keys of a search count by how they are searched, so that a folder's arms are all tuned alike."""
    described = {
        key: f"{each.low:g}-{each.high:g}{'_log' * each.log}_{trials}_trials" for key, each in intervals.items()
    }
    return described or {"optim.lr": AUTO}


def _differences(stored: _StoredArm, spec: RunSpec, job: Job) -> Settings:
    """Return the job's value of each key in which it differs from the stored arm."""
    hardware = job.hardware.device, job.hardware.precision
    settings = _compared(job.settings, job.data_fingerprint, *hardware)
    searched = _searched(spec.intervals, spec.n_trials) if spec.searched else {}
    if spec.search:
        searched = _searched(spec.search.intervals, len(spec.search.trials))
    settings |= searched
    # An edit of the code can change its options' defaults.
    edited = [name for name, mark in job.fingerprints.items() if stored.definitions.get(name, mark) != mark]
    options = tuple("optim.options." if name.startswith(("optim", "schedules.")) else f"{name}." for name in edited)
    # What lm fits to a run's length is not known until the steps have been timed.
    fitted = {key for key in stored.automatic if key in spec.by_passes or not spec.gives(key)} - searched.keys()
    if "optim" in edited and not _is_typed(spec, "optim.lr"):
        options += ("optim.lr",)
    keys = [key for key in settings | stored.settings if key not in fitted and not key.startswith(options)]
    keys.sort(key=lambda key: not _is_typed(spec, key))  # what the user typed names a folder best
    return {key: settings.get(key) for key in keys if settings.get(key) != stored.settings.get(key)}


def _shared_differences(stored: list[_StoredArm], record: SweepRecord, spec: RunSpec, job: Job) -> Settings:
    """Return the differences of a new arm that cannot be put down to its being another arm."""
    first = stored[0].settings
    own = {*record.axes, *spec.varied, *(key for key in job.origin.automatic if key not in spec.searched)}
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
