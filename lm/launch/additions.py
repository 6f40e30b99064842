"""More seeds or arms for a question: the record of a sweep, together with what earlier commands have run."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from lm.config.schema import settings_of
from lm.launch.plan import Plan
from lm.launch.same_question import arm_key
from lm.reporting.runs import DAMAGE
from lm.runs.folder import RunFolder
from lm.runs.sweep_record import PlannedJob, Question, SweepRecord


def added_to(earlier: SweepRecord, plan: Plan) -> SweepRecord:
    """What the new command does not say stays as it was."""
    record = plan.record
    if record.question.auto_seeds or not (kept := _kept_jobs(earlier, plan)):
        return record
    axes = {}
    for axis, levels in record.axes.items():
        used = {repr(job.levels[axis]) for job in kept}
        before = [level for level in earlier.axes[axis] if repr(level) in used]
        names_the_baseline = not before or before[0] in levels or before[0] != earlier.axes[axis][0]
        both = levels + before if names_the_baseline else before + levels
        axes[axis] = list({repr(level): level for level in both}.values())
    given = {name: value for name, value in vars(record.question).items() if value != getattr(Question(), name)}
    rates = {arm_key(search.levels): search for search in earlier.rates + record.rates}
    jobs = kept + record.jobs
    jobs.sort(key=lambda job: ([axes[axis].index(job.levels[axis]) for axis in axes], job.seed))
    return replace(
        record,
        earlier_commands=[command for command in earlier.commands if command != record.command],
        axes=axes,
        tuned=record.tuned or earlier.tuned,
        jobs=jobs,
        question=replace(earlier.question, **given),
        rates=list(rates.values()),
    )


def _kept_jobs(earlier: SweepRecord, plan: Plan) -> list[PlannedJob]:
    """Those that have ended and are not planned again, unless their ideas have been edited since."""
    planned = {_place(job) for job in plan.planned}
    levels = {job.folder: job.levels for job in plan.planned if job.folder}
    arms = {arm_key(job.levels) for job in plan.planned}
    renamed = {arm_key(job.levels): levels[job.folder] for job in earlier.jobs if job.folder in levels}
    code = {mark for job in plan.jobs for mark in _definitions(job.fingerprints, job.config.optim.name).items()}
    edited = {name for name, _ in code}
    kept = []
    for job in earlier.jobs:
        if arm_key(job.levels) not in arms:
            job = replace(job, levels=renamed.get(arm_key(job.levels), job.levels))
        if job.folder is None or _place(job) in planned:
            continue
        run = RunFolder(plan.request.folder / job.folder)
        with suppress(*DAMAGE):
            marks = _definitions(run.manifest().definitions, settings_of(run.config())["optim.name"]).items()
            if run.status() != "unfinished" and all(mark in code for mark in marks if mark[0] in edited):
                kept.append(job)
    return kept


def _place(job: PlannedJob) -> tuple[str, int, float | None]:
    return arm_key(job.levels), job.seed, job.rung


def _definitions(fingerprints: Mapping[str, str], optimizer: str) -> dict[str, str]:
    """Two optimizers are not two versions of one."""
    return {f"optim={optimizer}" if name == "optim" else name: mark for name, mark in fingerprints.items()}
