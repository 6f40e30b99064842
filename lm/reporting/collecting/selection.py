"""Deciding which runs count: one per arm and seed. Every other run is listed with the reason."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from lm.errors import UserError
from lm.keys import AUTO
from lm.privacy import without_credentials
from lm.reporting.collecting.factors import Factor, applies, find_factors, label, settings, with_baseline
from lm.reporting.collecting.rungs import Rung, job_key, place_rungs
from lm.reporting.collecting.shared_tokens import on_shared_tokens
from lm.reporting.collecting.stored_runs import DAMAGE, Log, StoredRun, is_crash, read_runs
from lm.runs.folder import Failure, RunFolder
from lm.runs.sweep_record import PlannedJob, SweepRecord, read_sweep_record

Status = Literal[
    "finished",
    "diverged",
    "crashed",
    "ladder",
    "missing",
    "skipped",
    "superseded",
    "other text",
    "not in sweep",
    "incomplete",
    "damaged",
]
EDITED = "by edited code"


@dataclass(frozen=True)
class Entry:
    """What became of one run folder or planned job."""

    name: str | None  # its folder; None where the job was skipped
    levels: dict[str, Any]
    seed: int | None
    status: Status
    detail: str = ""
    run: StoredRun | None = None

    @property
    def counts(self) -> bool:
        return self.status in ("finished", "diverged", "crashed")


@dataclass(frozen=True)
class Selection:
    factors: list[Factor]
    tuned: list[str]
    entries: list[Entry]
    rungs: list[Rung]
    record: SweepRecord  # an empty one where the folder has none

    @property
    def runs(self) -> list[StoredRun]:
        """Those that count, as arms or as rungs."""
        return [entry.run for entry in self.entries if entry.run and entry.counts] + [rung.run for rung in self.rungs]


def select_runs(folder: Path, planned_only: bool, tuned: Sequence[str], baselines: Sequence[str]) -> Selection:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that holds the runs, such as runs/default.")
    runs, damaged = read_runs(folder)
    record = read_sweep_record(folder)
    if not (runs or damaged or record):
        raise UserError(f"{folder} holds no runs. Give the folder that holds them, such as runs/default.")
    planned_only = planned_only and record is not None
    record = record or SweepRecord(command="", axes={}, tuned=[], jobs=[])

    planned_only |= record.question.auto_seeds  # its verdicts hold only for the seeds that it chose

    runs = _as_planned([*runs, *_early_crashes(folder, runs, record)], record)
    by_name = {run.name: run for run in runs}
    planned = [(job, by_name[job.folder]) for job in record.jobs if job.folder in by_name]
    jobs = {run: job for job, run in planned if job.rung is None}
    in_plan = {run for _, run in planned}
    others = [run for run in runs if run not in in_plan and _has_outcome(run) and not planned_only]
    arms = {*jobs, *(run for run in others if run.manifest.rung is None)}
    placed = [run for run in runs if run in arms]
    named = [*record.axes, *(name for job in record.jobs for name in job.levels)]
    axes = {name: record.axes.get(name, []) for name in named}
    factors, levels = find_factors(placed, jobs, axes, [*record.tuned, *tuned])
    for choice in baselines:
        factors = with_baseline(factors, choice)
    for run in placed if baselines else ():
        levels[run] |= {factor.name: factor.levels[0] for factor in factors if not applies(factor.name, run)}
    names = [factor.name for factor in factors]
    for key in tuned:
        if key not in names and key not in record.tuned:
            cure = f"Choose from: {', '.join(names)}." if names else "Sweep over it first."
            raise UserError(f"{key} cannot be tuned: it does not vary between the runs in {folder}. {cure}")
    tuned = [name for name in names if name in record.tuned or name in tuned]

    entries = _newest([run for run in placed if run.ended], levels, tuned)
    for job in record.jobs:
        begun = by_name.get(job.folder or "")
        if job.folder not in damaged and not (begun and _has_outcome(begun, job)):
            entries.append(_missing(job, begun, folder))
    counted = {entry.run: entry for entry in entries if entry.run and entry.counts}
    old_rungs = [run for run in others if run not in arms]
    rungs = place_rungs(planned, old_rungs, {run: entry.levels for run, entry in counted.items()}, jobs)
    on_ladder, idle = {rung.run: rung for rung in rungs}, {*old_rungs, *in_plan}
    rivals = {(settings(run, axes), run.seed): entry for run, entry in counted.items()}
    missing = {entry.run for entry in entries if entry.status == "missing"}
    for run in runs:
        if run in arms or run in missing:
            continue
        if run in idle:
            entries.append(_rung(run, on_ladder.get(run)))
        else:
            entries.append(_outsider(run, rivals.get((settings(run, axes), run.seed)), folder, record))
    entries += [Entry(name, {}, None, "damaged", problem) for name, problem in damaged.items()]
    return _with_scores(Selection(factors, tuned, entries, rungs, record))


def _has_outcome(run: StoredRun, job: PlannedJob | None = None) -> bool:
    """A rung that crashed only leaves its ladder shorter."""
    is_rung = job.rung if job else run.manifest.rung
    return run.ended and not (is_rung and run.crashed)


def _with_scores(selection: Selection) -> Selection:
    scored = on_shared_tokens(selection.runs)
    entries = [replace(entry, run=scored[entry.run]) if entry.run in scored else entry for entry in selection.entries]
    rungs = [replace(rung, run=scored[rung.run]) for rung in selection.rungs]
    return replace(selection, entries=entries, rungs=rungs)


def _early_crashes(folder: Path, runs: Sequence[StoredRun], record: SweepRecord) -> list[StoredRun]:
    """Of one that crashed while it started, an earlier lm kept only the failure. Another seed says what it was."""
    by_name = {run.name: run for run in runs}
    others = {job_key(job): by_name[job.folder] for job in record.jobs if job.folder in by_name and not job.rung}
    crashes = []
    for job in record.jobs:
        if job.folder is None or job.folder in by_name or job.rung or job_key(job) not in others:
            continue
        place, other = RunFolder(folder / job.folder), others[job_key(job)]
        if not (place.path / "manifest.json").exists() and is_crash(failure := _failure_in(place)):
            crash = replace(other, result=None, failure=failure, log=Log(place, finished=False))
            crashes.append(replace(crash, name=job.folder, path=place.path, config=other.config | {"seed": job.seed}))
    return crashes


def _failure_in(folder: RunFolder) -> Failure | None:
    with suppress(*DAMAGE):
        failure = folder.failure()
        return failure and replace(failure, message=without_credentials(failure.message))
    return None


def _as_planned(runs: Sequence[StoredRun], record: SweepRecord) -> list[StoredRun]:
    """Each run with its timing, and with AUTO for a rate that lm chose: such a rate tells no arms apart."""
    jobs = {job.folder: job for job in sorted(record.jobs, key=lambda job: job.rung is None)}
    # A reused run's manifest does not know that its rate was chosen, but the plan or another seed does.
    chosen = {settings(run, ()): True for run in runs if "optim.lr" in run.manifest.automatic}
    searched = defaultdict(set)
    for search in record.rates:
        searched[frozenset(search.levels)].add(repr(sorted(search.levels.items())))
    for run in runs:
        if job := jobs.get(run.name):
            chosen[settings(run, ())] = any(
                repr(sorted(item for item in job.levels.items() if item[0] in names)) in found
                for names, found in searched.items()
            )
    return [
        replace(
            run,
            config=run.config | {"optim.lr": AUTO} if chosen and chosen.get(settings(run, ())) else run.config,
            timing=jobs[run.name].timing if run.name in jobs else None,
        )
        for run in runs
    ]


def _newest(runs: Sequence[StoredRun], levels: dict[StoredRun, dict[str, Any]], tuned: Sequence[str]) -> list[Entry]:
    newest: dict[tuple[Any, ...], StoredRun] = {}
    texts: dict[tuple[Any, ...], str] = {}
    code: dict[tuple[Any, ...], str] = {}
    rates: dict[tuple[Any, ...], float] = {}
    fits: dict[tuple[Any, ...], dict[str, Any]] = {}
    entries = []
    for run in reversed(runs):
        trial = tuple(levels[run].values())
        arm = tuple(level for name, level in levels[run].items() if name not in tuned)
        edited = [name for name, mark in run.manifest.definitions.items() if code.setdefault((arm, name), mark) != mark]
        status: Status = "diverged" if run.diverged else "crashed" if run.crashed else "finished"
        detail = _what_happened(run.failure) if run.lost else ""
        if edited:
            status, detail = "superseded", f"{EDITED}: a newer run has another {' and '.join(edited)}"
        elif run.config["optim.lr"] == AUTO and rates.setdefault(trial, run.rate) != run.rate:
            status, detail = "superseded", "by a newer choice of optim.lr"
        elif run.fitted and fits.setdefault(trial, run.fitted) != run.fitted:
            status, detail = "superseded", f"by a newer fit of {' and '.join(run.fitted)} to the passes"
        elif (rival := newest.setdefault((trial, run.seed), run)) is not run:
            status, detail = "superseded", f"by {rival.name}"
        elif texts.setdefault(arm, run.text) != run.text:
            status, detail = "other text", "scored on other text than the newest run of its arm"
        elif run.result and run.result.stopped_early:
            detail = f"stopped early, at step {run.result.steps}"
        entries.append(Entry(run.name, levels[run], run.seed, status, detail, run))
    return entries[::-1]


def _rung(run: StoredRun, rung: Rung | None) -> Entry:
    if rung is None:
        return Entry(run.name, {}, run.seed, "superseded", "a rung that no baseline here needs", run)
    fate = f"; {_what_happened(run.failure)}" if run.diverged else ""
    return Entry(run.name, rung.levels, run.seed, "ladder", f"at {rung.multiple:g} times the budget{fate}", run)


def _missing(job: PlannedJob, run: StoredRun | None, folder: Path) -> Entry:
    if job.folder is None:
        return Entry(None, job.levels, job.seed, "skipped", job.skipped or "")
    failure = _failure_in(RunFolder(folder / job.folder))
    detail = _what_happened(failure) if run or failure else "not started"
    if job.rung:
        detail = f"the rung at {job.rung:g} times the budget: {detail}"
    return Entry(job.folder, job.levels, job.seed, "missing", detail, run)


def _outsider(run: StoredRun, rival: Entry | None, folder: Path, record: SweepRecord) -> Entry:
    if not _has_outcome(run):
        return Entry(run.name, {}, run.seed, "incomplete", _what_happened(run.failure), run)
    if rival:
        return Entry(run.name, rival.levels, run.seed, "superseded", f"by {rival.name}", run)
    detail = f"not part of this sweep; to include it: lm report {shlex.quote(str(folder))}"
    if record.question.auto_seeds:
        detail = "not part of this seed=auto sweep, whose verdicts hold only for the runs that it chose"
    return Entry(run.name, {}, run.seed, "not in sweep", detail, run)


def _what_happened(failure: Failure | None) -> str:
    if failure is None:
        return "unfinished"
    when = "" if failure.step is None else f" at step {failure.step}"
    return f"{'diverged' if failure.diverged else 'failed'}{when}: {' '.join(failure.message.split())}"


def describe(entry: Entry) -> str:
    """Its arm and seed where they are known, else its folder."""
    return f"{label(entry.levels)} seed={entry.seed}" if entry.levels else entry.name or f"seed={entry.seed}"
