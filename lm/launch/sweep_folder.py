"""Choosing a sweep's folder. One folder holds one question, which is a set of axes, shared settings and a text.

A command with more seeds or arms adds to that folder. A command with another question gets a folder beside it.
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
from lm.keys import AUTO, as_typed, hashable, is_option_of, owner, within
from lm.launch.confirmation import is_planned
from lm.launch.planning.plan import Plan
from lm.schema import BUDGET_KEYS, Settings, overridden, settings_of
from lm.storage.folder import DAMAGE, GROUPS, RunFolder
from lm.storage.identity import arm_settings, code_marks
from lm.storage.records import ARM, ArmId, Damaged, Manifest, distinct
from lm.storage.runs import read_runs
from lm.storage.sweep_record import (
    INTERIM_SEEDS,
    Interval,
    PlannedJob,
    Search,
    SweepRecord,
    holds_proxies,
    read_sweep_record,
)
from lm.training.job import Job

LONGEST_SUFFIX = 40
LOCK = ".sweep.lock"  # A sweep holds this lock while it runs.
TEXT = "text"  # This stands for the data.* and tokenizer.* keys, which are compared by the tokens that they give.


def _merged(earlier: SweepRecord, record: SweepRecord, plan: Plan) -> SweepRecord:
    """Merge the plan's record into the folder's. Whatever the new command does not set stays as it was."""
    known = {job.folder for job in earlier.jobs}
    renamed = {job.levels for job in plan.planned if job.folder in known}  # A renamed arm is not a new one.
    new = {job.levels for job in plan.planned} - renamed
    gained = [axis for axis, levels in earlier.axes.items() if any(arm[axis] not in levels for arm in new)]
    record = replace(record, extended=distinct(earlier.extended + gained))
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
    planned = {(job.levels, job.seed, job.rung) for job in plan.planned}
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
            if status != "unfinished" and (job.edited or (job.levels, job.seed, job.rung) not in planned):
                kept.append(job)
    return kept


@dataclass(frozen=True)
class SweepFolder:
    """A sweep's folder, with the record that it had before this command."""

    folder: Path
    asked_name: str | None  # This is the run.name that the user gave, if the folder has another name.
    earlier: SweepRecord | None

    def write_record(self, plan: Plan) -> None:
        sweep = plan.sweep
        searches = list(plan.searches.values())
        record = SweepRecord(
            plan.planner.command, sweep.axes, sweep.tuned, plan.planned, sweep.question, searches, [], self.asked_name
        )
        (_merged(self.earlier, record, plan) if self.earlier else record).write(self.folder)


@contextmanager
def claim_folder(plan: Plan) -> Iterator[SweepFolder]:
    """Move the plan into the folder that holds its question, or else into a free one. A dry run writes nothing."""
    sweep = plan.sweep
    home = _find_folder(plan)
    if home.folder != sweep.folder:
        say(f"{sweep.folder} holds a different comparison, so this sweep has a folder of its own: {home.folder}")
    # If the command gives one level of the folder's axis, its arms get that axis too.
    axes = home.earlier.axes if home.earlier else sweep.axes
    if home.folder != sweep.folder or list(axes) != list(sweep.axes):
        specs = []
        for spec in sweep.specs:
            arm = _arm_on(spec, axes)
            config = overridden(spec.config, {"run.name": home.folder.name})
            specs.append(replace(spec, config=config, arm=arm, varied=spec.varied | arm.without(*spec.arm)))
        plan.sweep = replace(sweep, specs=specs)
        plan.update()
    if sweep.run.dry:
        yield home
        return
    make_output_folder(home.folder)
    lock = filelock.FileLock(home.folder / LOCK)
    with suppress(filelock.Timeout):  # Another sweep with the same question may hold it.
        lock.acquire(timeout=0)
    try:
        if not home.earlier:  # Timing and trials can take long, and another sweep may start in the meantime.
            home.write_record(plan)
        yield home
    finally:
        lock.release()


def _find_folder(plan: Plan) -> SweepFolder:
    asked = plan.sweep.folder
    held = _record_in(asked)
    records = {asked: held} if held else {}
    for folder in sorted(asked.parent.glob(f"{glob.escape(asked.name)}-*")):
        with suppress(UserError, OSError):  # Damage in another sweep's folder should not stop this one.
            if (record := _record_in(folder)) and record.asked_name == asked.name:
                records[folder] = record
    for folder, record in sorted(records.items(), key=lambda item: plan.planner.command not in item[1].commands):
        if not _other_question(plan, folder, record):
            return SweepFolder(folder, record.asked_name, record)
    if not (held or holds_proxies(asked)):
        return SweepFolder(asked, None, None)
    beside = folders_beside(asked, _other_question(plan, asked, held) if held else "real")
    return SweepFolder(next(path for path in beside if not (_record_in(path) or holds_proxies(path))), asked.name, None)


def _record_in(folder: Path) -> SweepRecord | None:
    """Return None if the folder is free, which means that no sweep has begun a run in it or is about to."""
    with suppress(Damaged):  # The sweep will write a damaged record again.
        record = read_sweep_record(folder)
        if record and any(job.folder and (folder / job.folder).exists() for job in record.jobs):
            return record
        if record and (folder / LOCK).exists():
            with suppress(filelock.Timeout), filelock.FileLock(folder / LOCK, timeout=0):
                return None
            return record
    return None


def folders_beside(asked: Path, difference: str) -> Iterator[Path]:
    suffix = re.sub(r"[^\w.+-]+", "_", difference)[:LONGEST_SUFFIX].strip("_.")
    for number in itertools.count(1):
        yield asked.with_name(f"{asked.name}-{suffix}" + (f"-{number}" if number > 1 else ""))


def _arm_on(spec: RunSpec, axes: Mapping[str, list[Any]]) -> ArmId:
    """Return the spec's levels on the folder's axes, also where the command gives only one level."""
    known = settings_of(spec.config) | spec.choices | spec.arm
    # An axis without a setting is either an idea that is off, or one of its options, which then has its first level.
    return ArmId({axis: known.get(axis, False if axis.count(".") == 1 else levels[0]) for axis, levels in axes.items()})


def _other_question(plan: Plan, folder: Path, record: SweepRecord) -> str:
    """Return a short name for how the plan's question differs from the folder's, or "" if it does not."""
    sweep = plan.sweep
    if sweep.question.confirmation or record.question.confirmation:  # Nothing can be added to a confirmation.
        is_same = sweep.question.confirmation == record.question.confirmation
        return "" if is_same and all(is_planned(run, plan) for run in read_runs(folder)[0]) else "other"
    unswept = record.axes.keys() - sweep.axes.keys()
    # The command must give such an axis a level, and not merely leave it at its default.
    is_named = all(
        _is_typed(spec, axis) or (axis in spec.choices and f" {axis}=" in f" {plan.planner.command}")
        for spec in sweep.specs
        for axis in unswept
    )
    if sweep.axes.keys() - record.axes.keys() or not is_named:
        names = sweep.axes.get(ARM, []) + [axis.rpartition(".")[2] for axis in sweep.axes if axis != ARM]
        return "-".join(names) or "seeds"

    # Each arm that has begun is described by one run of its latest version.
    stored = {}
    for planned in sorted(record.jobs, key=lambda job: job.edited):
        if planned.folder and not planned.rung and planned.levels not in stored:
            with suppress(*DAMAGE):
                run = RunFolder(folder / planned.folder)
                manifest = run.manifest()
                came_to = manifest.data_fingerprint, manifest.hardware["device"], manifest.precision
                settings = _compared(settings_of(run.config()), *came_to, record.search_of(planned.folder))
                stored[planned.levels] = settings, manifest
    asked = {_arm_on(plan.spec_of(job), record.axes): job for job in plan.arms}
    if not stored:  # The folder's sweep is only starting.
        return "" if plan.planner.command in record.commands else "other"
    # If the folder has none of these arms, each is compared with the folder's baseline.
    for arm in [arm for arm in asked if arm in stored] or asked:
        job = asked[arm]
        spec = plan.spec_of(job)
        for key, value in _differences(*stored.get(arm, next(iter(stored.values()))), spec, job).items():
            if arm in stored or not _is_its_own(key, spec, job, [settings for settings, _ in stored.values()], record):
                name = key.rpartition(".")[2]
                return name if key == TEXT or value is None else f"{name}_{Path(as_typed(value)).name}"

    earlier_arms = [job.levels for job in record.jobs]
    if sweep.question.auto_seeds:  # The verdicts of seed=auto are valid only if it has chosen all of the runs.
        has_seeds = record.question.auto_seeds or all(job.seed < INTERIM_SEEDS[0] for job in record.jobs)
        return "" if has_seeds and set(earlier_arms) <= set(asked) else "auto_seeds"
    if record.question.auto_seeds:
        return "fixed_seeds"
    return "ladder" if sweep.question.ladder and earlier_arms[0] not in asked else ""


def _compared(settings: Settings, text: str, device: str, precision: str, search: Search | None) -> Settings:
    """Return the settings that tell arms apart, with the text and the hardware that were really used."""
    by_content = "data.", "tokenizer.", "seed"
    compared = {key: hashable(value) for key, value in arm_settings(settings).items() if not key.startswith(by_content)}
    if search:
        compared |= _searched(search.intervals, len(search.trials))
    return compared | {"hardware.device": device, "hardware.precision": precision, TEXT: text}


def _searched(intervals: Mapping[str, Interval], trials: int) -> Settings:
    """A searched key is compared by how it is searched, so that all the arms in a folder are tuned alike."""
    described = {key: f"{own.low:g}-{own.high:g}{'_log' * own.log}_{trials}_trials" for key, own in intervals.items()}
    return described or {"optim.lr": AUTO}


def _differences(stored: Settings, manifest: Manifest, spec: RunSpec, job: Job) -> Settings:
    """Return the job's value of each key in which it differs from the stored arm."""
    settings = _compared(job.settings, job.data_fingerprint, job.device, job.hardware.precision, spec.search)
    if spec.searched:
        settings |= _searched(spec.intervals, spec.n_trials)
    # An edit of the code can change its options' defaults.
    edited = [name for name, mark in job.fingerprints.items() if manifest.definitions.get(name, mark) != mark]
    options = tuple("optim.options." if name.startswith(("optim", "schedules.")) else f"{name}." for name in edited)
    if "optim" in edited and not _is_typed(spec, "optim.lr"):
        options += ("optim.lr",)
    # What lm fits to a run's length is not known until the steps have been timed.
    may_be_fitted = [*spec.by_passes] if spec.gives("optim.warmup") else [*spec.by_passes, "optim.warmup"]
    fitted = set(manifest.automatic).intersection(may_be_fitted).difference(spec.searched)
    keys = [key for key in settings | stored if key not in fitted and not key.startswith(options)]
    keys.sort(key=lambda key: not _is_typed(spec, key))  # A key that the user typed makes the best folder name.
    return {key: settings.get(key) for key in keys if settings.get(key) != stored.get(key)}


def _is_its_own(key: str, spec: RunSpec, job: Job, stored: list[Settings], record: SweepRecord) -> bool:
    """Whether a new arm may differ from the baseline in that key, because its own settings lead to that."""
    own = {*record.axes, *spec.varied, *job.origin.automatic}.difference(spec.searched)
    if own.intersection(BUDGET_KEYS):
        own.update(BUDGET_KEYS)
    if any(name.startswith(("data", "tokenizer", "train.init_from")) for name in own):
        own.add(TEXT)
    follows = (
        len({settings.get(key) for settings in stored}) > 1
        or (is_option_of(key, "ideas", "callbacks") and owner(key) in own)
        or within(key, *(group.partition("/")[0] for group in own.intersection(GROUPS)))
    )
    return key in own or (follows and not _is_typed(spec, key))


def _is_typed(spec: RunSpec, key: str) -> bool:
    return key in spec.sources and spec.sources[key].rank == Rank.COMMAND_LINE
