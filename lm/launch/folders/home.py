"""One folder holds one question. More seeds or arms add to it, and another question goes to a folder beside it."""

import glob
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import filelock

from lm.config.sweep import RunSpec
from lm.console import say
from lm.errors import UserError
from lm.files import make_output_folder
from lm.launch.folders.same_question import arm_on, other_question
from lm.launch.planning.plan import Plan
from lm.schema import settings_of
from lm.storage.arm_id import ArmId, distinct
from lm.storage.folder import DAMAGE, RunFolder
from lm.storage.identity import code_marks
from lm.storage.records import Damaged
from lm.storage.scales_record import holds_copies
from lm.storage.sweep_record import PlannedJob, SweepRecord, read_sweep_record

LONGEST_SUFFIX = 40
LOCK = ".sweep.lock"  # held while a sweep runs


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
        question=replace(earlier.question, **record.question.given),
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
    if holds_copies(asked):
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
        folder for folder in folders_beside(asked, difference) if not (_record_in(folder) or holds_copies(folder))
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
