"""Deciding which runs count: one per arm and seed. Every other run is listed with the reason."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lm.errors import UserError
from lm.reporting.factors import Factor, find_factors, label, settings, with_baseline
from lm.reporting.runs import DAMAGE, Run, read_runs
from lm.runs.folder import Failure, RunFolder
from lm.runs.sweep_record import PlannedJob, SweepRecord, read_sweep_record

Status = Literal[
    "finished", "diverged", "missing", "skipped", "superseded", "other text", "not in sweep", "incomplete", "damaged"
]


@dataclass(frozen=True)
class Entry:
    """What became of one run folder or planned job."""

    name: str | None  # its folder; None where the job was skipped
    levels: dict[str, Any]
    seed: int | None
    status: Status
    detail: str = ""
    run: Run | None = None

    @property
    def counts(self) -> bool:
        return self.status in ("finished", "diverged")


@dataclass(frozen=True)
class Selection:
    factors: list[Factor]
    tuned: list[str]
    entries: list[Entry]


def select_runs(folder: Path, planned_only: bool, tuned: Sequence[str], baselines: Sequence[str]) -> Selection:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that holds the runs, such as runs/default.")
    runs, damaged = read_runs(folder)
    record = read_sweep_record(folder)
    if not (runs or damaged or record):
        raise UserError(f"{folder} holds no runs. Give the folder that holds them, such as runs/default.")
    planned_only = planned_only and record is not None
    record = record or SweepRecord(command="", axes={}, tuned=[], jobs=[])

    by_name = {run.name: run for run in runs}
    jobs = {by_name[job.folder]: job for job in record.jobs if job.folder in by_name}
    placed = [run for run in runs if run in jobs or (run.scored and not planned_only)]
    named = [*record.axes, *(name for job in record.jobs for name in job.levels)]
    axes = {name: record.axes.get(name, []) for name in named}
    factors, levels = find_factors(placed, jobs, axes, [*record.tuned, *tuned])
    for choice in baselines:
        factors = with_baseline(factors, choice)
    names = [factor.name for factor in factors]
    for key in tuned:
        if key not in names and key not in record.tuned:
            cure = f"Choose from: {', '.join(names)}." if names else "Sweep over it first."
            raise UserError(f"{key} cannot be tuned: it does not vary between the runs in {folder}. {cure}")
    tuned = [name for name in names if name in record.tuned or name in tuned]

    entries = _newest([run for run in placed if run.scored], levels, tuned)
    for job in record.jobs:
        run = by_name.get(job.folder or "")
        if job.folder not in damaged and not (run and run.scored):
            entries.append(_missing(job, run, folder))
    counted = {(settings(e.run, axes), e.seed): e for e in entries if e.run and e.counts}
    for run in runs:
        if run not in levels:
            entries.append(_outsider(run, counted.get((settings(run, axes), run.seed)), folder))
    entries += [Entry(name, {}, None, "damaged", problem) for name, problem in damaged.items()]
    return Selection(factors, tuned, entries)


def _newest(runs: Sequence[Run], levels: dict[Run, dict[str, Any]], tuned: Sequence[str]) -> list[Entry]:
    newest: dict[tuple[Any, ...], Run] = {}
    texts: dict[tuple[Any, ...], str] = {}
    entries = []
    for run in reversed(runs):
        arm = tuple(level for name, level in levels[run].items() if name not in tuned)
        rival = newest.setdefault((*levels[run].values(), run.seed), run)
        status: Status = "diverged" if run.diverged else "finished"
        detail = _what_happened(run.failure) if run.diverged else ""
        if rival is not run:
            status, detail = "superseded", f"by {rival.name}"
        elif texts.setdefault(arm, run.text) != run.text:
            status, detail = "other text", "scored on other text than the newest run of its arm"
        entries.append(Entry(run.name, levels[run], run.seed, status, detail, run))
    return entries[::-1]


def _missing(job: PlannedJob, run: Run | None, folder: Path) -> Entry:
    if job.folder is None:
        return Entry(None, job.levels, job.seed, "skipped", job.skipped or "")
    failure = None
    with suppress(*DAMAGE):  # a job can fail before it writes the files that make it a run
        failure = RunFolder(folder / job.folder).failure()
    detail = _what_happened(failure) if run or failure else "not started"
    return Entry(job.folder, job.levels, job.seed, "missing", detail, run)


def _outsider(run: Run, rival: Entry | None, folder: Path) -> Entry:
    if not run.scored:
        return Entry(run.name, {}, run.seed, "incomplete", _what_happened(run.failure), run)
    if rival:
        return Entry(run.name, rival.levels, run.seed, "superseded", f"by {rival.name}", run)
    detail = f"not part of this sweep; to include it: lm report {shlex.quote(str(folder))}"
    return Entry(run.name, {}, run.seed, "not in sweep", detail, run)


def _what_happened(failure: Failure | None) -> str:
    if failure is None:
        return "unfinished"
    when = "" if failure.step is None else f" at step {failure.step}"
    return f"{'diverged' if failure.diverged else 'failed'}{when}: {' '.join(str(failure.message).split())}"


def describe(entry: Entry) -> str:
    """Its arm and seed where they are known, else its folder."""
    return f"{label(entry.levels)} seed={entry.seed}" if entry.levels else entry.name or f"seed={entry.seed}"
