"""Deciding which runs count, and in which role. Every other run is listed with the reason.

The role is inferred only for a run that an earlier lm made, or that no sweep.json lists.
"""

import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from lm.errors import UserError
from lm.keys import AUTO
from lm.reporting.collecting.factors import Factor, Levels, Version, find_factors, split_versions, with_baseline
from lm.schema import BUDGET_KEYS
from lm.storage.folder import RunFolder
from lm.storage.records import ArmId, Role
from lm.storage.runs import StoredRun, read_runs
from lm.storage.sweep_record import PlannedJob, SweepRecord, read_sweep_record

Counted = Literal["finished", "diverged", "crashed"]
Status = (
    Counted
    | Literal["ladder", "missing", "skipped", "superseded", "other text", "not in sweep", "incomplete", "damaged"]
)


@dataclass(frozen=True)
class RunStatus:
    """The status of one run folder or planned job: whether it counts, and if not, why."""

    name: str | None  # its folder; None where the job was skipped
    levels: ArmId  # empty where they are not known; a rung has its baseline's
    seed: int | None
    status: Status
    detail: str = ""
    run: StoredRun | None = None
    multiple: float = 1  # of the baseline's budget, for a rung

    @property
    def counts(self) -> bool:
        return self.status in get_args(Counted)


@dataclass(frozen=True)
class Selection:
    """What varies between the runs of a folder, and which of them count."""

    factors: list[Factor]  # tuned ones included
    tuned: list[str]
    statuses: list[RunStatus]
    rungs: list[RunStatus]  # a run can be an arm's and a rung at once
    record: SweepRecord  # an empty one where the folder has none
    versions: list[Version]

    @property
    def compared(self) -> list[Factor]:
        return [factor for factor in self.factors if factor.name not in self.tuned]

    @property
    def counted(self) -> list[RunStatus]:
        return [entry for entry in self.statuses if entry.counts]

    @cached_property
    def planned(self) -> set[str | None]:
        """The names of the run folders that sweep.json lists."""
        return {job.folder for job in self.record.jobs}

    @property
    def runs(self) -> list[StoredRun]:
        """The runs that count, in an arm or as the baseline at another budget."""
        return [entry.run for entry in self.counted + self.rungs if entry.run]


def select_runs(folder: Path, planned_only: bool, tuned: Sequence[str], baselines: Sequence[str]) -> Selection:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that holds the runs, such as runs/default.")
    runs, damaged = read_runs(folder)
    record = read_sweep_record(folder)
    if not (runs or damaged or record):
        raise UserError(f"{folder} holds no runs. Give the folder that holds them, such as runs/default.")
    # The verdicts of seed=auto and of a confirmation hold only for the runs that it chose.
    planned_only = record is not None and (planned_only or record.question.auto_seeds or bool(record.question.confirms))
    record = record or SweepRecord(command="", axes={}, tuned=[], jobs=[])

    runs = _as_planned([*runs, *early_crashes(folder, runs, record)], record)
    by_name = {run.name: run for run in runs}
    begun = [(job, by_name[job.folder]) for job in record.jobs if job.folder in by_name]
    planned_levels = {run: job.levels for job, run in begun if job.rung is None}
    planned = {run for _, run in begun}
    # A loose run is one that sweep.json does not list.
    loose = [] if planned_only else [run for run in runs if run not in planned and _has_outcome(run, run.manifest.rung)]
    loose_rungs = [run for run in loose if role_of(run) == "rung"]
    in_arms = {*planned_levels, *(run for run in loose if role_of(run) not in ("rung", "confirmation"))}

    axes = record.axes | {name: record.axes.get(name, []) for job in record.jobs for name in job.levels}
    factors, levels = find_factors(
        [run for run in runs if run in in_arms], planned_levels, axes, [*record.tuned, *tuned]
    )
    factors, levels, versions = split_versions(factors, levels, axes, {run for job, run in begun if job.edited})
    for choice in baselines:
        factors = with_baseline(factors, choice)
        for run in levels:
            levels[run] = levels[run].at({f.name: f.levels[0] for f in factors if not run.uses(f.name)})
    names = [factor.name for factor in factors]
    for key in tuned:
        if key not in names and key not in record.tuned:
            raise UserError(f"{key} cannot be tuned: it does not vary between the runs in {folder}. {choices(names)}")
    tuned = [name for name in names if name in record.tuned or name in tuned]

    statuses = _newest([run for run in runs if run in in_arms and run.ended], levels, tuned)
    counted = {entry.run: entry.levels for entry in statuses if entry.run and entry.counts}
    # There is one rung for each baseline, budget multiple and seed: the sweep's own, or else the newest.
    found = [_rung(*each) for each in (*baselines_of(loose_rungs, counted), *_planned_rungs(begun, counted))]
    rungs = list({(rung.levels, rung.multiple, rung.seed): rung for rung in found}.values())

    statuses += _missing([job for job in record.jobs if job.folder not in damaged], by_name, folder)
    listed = in_arms | {entry.run for entry in statuses}
    on_ladder = {rung.run: rung for rung in rungs}
    rivals = {(run.signature(axes), run.seed): run for run in counted}
    for run in (run for run in runs if run not in listed):
        if run in planned or run in loose_rungs:
            statuses.append(
                on_ladder.get(run) or _status_of(run, ArmId(), "superseded", "its baseline is not in this report")
            )
        elif not _has_outcome(run, run.manifest.rung):
            statuses.append(_status_of(run, ArmId(), "incomplete", run.what_happened))
        elif rival := rivals.get((run.signature(axes), run.seed)):
            statuses.append(_status_of(run, counted[rival], "superseded", f"by {rival.name}"))
        else:
            statuses.append(_status_of(run, ArmId(), "not in sweep", _why_not_in_sweep(run, folder, record)))
    statuses += [RunStatus(name, ArmId(), None, "damaged", problem) for name, problem in damaged.items()]
    return Selection(factors, tuned, statuses, rungs, record, versions)


def choices(names: Sequence[str]) -> str:
    """Return the hint for a user who has named a key that does not vary."""
    return f"Choose from: {', '.join(names)}." if names else "Sweep over it first."


def _status_of(run: StoredRun, levels: ArmId, status: Status, detail: str = "") -> RunStatus:
    return RunStatus(run.name, levels, run.seed, status, detail, run)


def _has_outcome(run: StoredRun, rung: float | None) -> bool:
    """A rung that crashed only leaves its ladder shorter."""
    return run.ended and not (rung and run.crashed)


def _as_planned(runs: Sequence[StoredRun], record: SweepRecord) -> list[StoredRun]:
    """Return each run with its timing, and with AUTO for a learning rate that lm chose, which is not a factor."""
    jobs = {job.folder: job for job in sorted(record.jobs, key=lambda job: job.rung is None)}
    signatures = {run: run.signature() for run in runs}
    # A reused run's manifest does not know that its rate was chosen, but the plan or another seed does.
    chosen = {signatures[run]: True for run in runs if "optim.lr" in run.manifest.automatic}
    searched = [search.levels for search in record.rates if "optim.lr" in search.space]
    for run in runs:
        if job := jobs.get(run.name):
            chosen[signatures[run]] = any(levels.items() <= job.levels.items() for levels in searched)
    return [
        replace(
            run,
            config=run.config | {"optim.lr": AUTO} if chosen.get(signatures[run]) else run.config,
            timing=jobs[run.name].timing if run.name in jobs else None,
            in_confirmation=bool(record.question.confirmation) and run.name in jobs,
        )
        for run in runs
    ]


def _newest(runs: Sequence[StoredRun], levels: Levels, tuned: Sequence[str]) -> list[RunStatus]:
    """Within an arm, the newest run decides the chosen rate, the fitted settings and the text."""
    newest: dict[Hashable, Any] = {}
    statuses = []
    for run in reversed(runs):
        cell = levels[run]
        arm = cell.without(*tuned)
        if run.config["optim.lr"] == AUTO and newest.setdefault(("rate", cell), run.rate) != run.rate:
            entry = _status_of(run, cell, "superseded", "by a newer choice of optim.lr")
        elif run.fitted and newest.setdefault(("fit", cell), run.fitted) != run.fitted:
            entry = _status_of(run, cell, "superseded", f"by newer defaults for {' and '.join(run.fitted)}")
        elif (rival := newest.setdefault(("run", cell, run.seed), run)) is not run:
            entry = _status_of(run, cell, "superseded", f"by {rival.name}")
        elif newest.setdefault(("text", arm), run.text) != run.text:
            entry = _status_of(run, cell, "other text", "scored on other text than the newest run of its arm")
        else:
            status: Status = "finished" if run.result else "diverged" if run.diverged else "crashed"
            entry = _status_of(run, cell, status, run.what_happened)
        statuses.append(entry)
    return statuses[::-1]


def _planned_rungs(
    begun: Sequence[tuple[PlannedJob, StoredRun]], counted: Levels
) -> Iterator[tuple[StoredRun, ArmId, float]]:
    """A rung belongs to the baseline that was planned with its levels, and that ran the same version of the code."""
    baselines = [(job.levels, run) for job, run in begun if not job.rung and run in counted]
    for job, run in begun:
        if job.rung and _has_outcome(run, job.rung):
            for levels, baseline in reversed(baselines):
                if (levels, baseline.code) == (job.levels, run.code):
                    yield run, counted[baseline], job.rung
                    break


def _rung(run: StoredRun, baseline: ArmId, multiple: float) -> RunStatus:
    ending = f"; {run.what_happened}" if run.diverged else ""
    return replace(_status_of(run, baseline, "ladder", f"at {multiple:g} times the budget{ending}"), multiple=multiple)


def _missing(jobs: Sequence[PlannedJob], by_name: Mapping[str, StoredRun], folder: Path) -> Iterator[RunStatus]:
    for job in jobs:
        if job.folder is None:
            yield RunStatus(None, job.levels, job.seed, "skipped", job.skipped or "")
        elif not (run := by_name.get(job.folder)) or not _has_outcome(run, job.rung):
            failure = RunFolder(folder / job.folder).failure()
            which = f"the baseline at {job.rung:g} times its budget: " if job.rung else ""
            detail = str(failure or ("unfinished" if run else "not started"))
            yield RunStatus(job.folder, job.levels, job.seed, "missing", which + detail, run)


def _why_not_in_sweep(run: StoredRun, folder: Path, record: SweepRecord) -> str:
    if role_of(run) == "confirmation" or record.question.confirms:
        return "a confirmation has a report of its own, which counts only the runs that it chose"
    if record.question.auto_seeds:
        return "not part of this seed=auto sweep, whose verdicts hold only for the runs that it chose"
    return f"not part of this sweep; to include it: lm report {shlex.quote(str(folder))}"


def role_of(run: StoredRun) -> Role:
    """Return what the run was first trained for. Before lm 0.4, a manifest named no role."""
    if run.manifest.variant:
        return run.manifest.variant.role
    if run.config["data.fresh_part"] is not None:
        return "confirmation"
    return "rung" if run.manifest.rung else "arm"


def early_crashes(folder: Path, runs: Sequence[StoredRun], record: SweepRecord) -> Iterator[StoredRun]:
    """An earlier lm kept only the failure of a job that crashed while it started. Another seed says what it was."""
    by_name = {run.name: run for run in runs}
    jobs = [job for job in record.jobs if not job.rung]
    others = {job.levels: by_name[job.folder] for job in jobs if job.folder in by_name}
    for job in jobs:
        if job.folder and job.levels in others and not (folder / job.folder / "manifest.json").exists():
            crashed = RunFolder(folder / job.folder)
            if crashed.crashed():
                like = others[job.levels]
                config = like.config | {"seed": job.seed}
                yield replace(
                    like, name=job.folder, path=crashed.path, config=config, result=None, failure=crashed.failure()
                )


def baselines_of(rungs: Sequence[StoredRun], arms: Levels) -> Iterator[tuple[StoredRun, ArmId, float]]:
    """Yield each rung with its baseline's levels and its budget multiple. The two differ in the budget alone."""
    baselines: dict[Hashable, dict[int, ArmId]] = defaultdict(dict)
    for run, levels in arms.items():
        baselines[_without_budget(run)].setdefault(run.steps, levels)
    for run in rungs:
        multiple = run.manifest.rung or 1
        for steps, levels in baselines[_without_budget(run)].items():
            if abs(steps * multiple - run.steps) <= 1:
                yield run, levels, multiple


def _without_budget(run: StoredRun) -> Hashable:
    settings = run.identity | {"optim.lr": run.rate}
    kept = frozenset((key, value) for key, value in settings.items() if key not in BUDGET_KEYS)
    return kept, run.text, frozenset(run.manifest.definitions.items())
