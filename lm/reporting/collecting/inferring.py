"""Inferring the role and the arm of a run that an earlier lm made, or that no sweep.json lists.

Everything else in the report reads a run's role and levels from sweep.json and from its manifest.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm.schema import BUDGET_KEYS
from lm.storage.folder import RunFolder
from lm.storage.records import ARM, ArmId, Role
from lm.storage.runs import StoredRun
from lm.storage.sweep_record import SweepRecord

Levels = Mapping[StoredRun, ArmId]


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


def representatives(runs: Sequence[StoredRun], plan: Levels, axes: Collection[str]) -> list[tuple[StoredRun, ArmId]]:
    """For each run, return the first run of the same arm, and the levels that the sweep gives that arm, if any.

    The same settings are the same arm, however the command line spelled them. So are a sweep's jobs of the same
    levels, even if one was first trained from a copy of the text elsewhere.
    """
    signatures = {run: run.signature(axes) for run in runs}
    first_signed = {signatures[run]: run for run in reversed(runs)}
    first_planned = {plan[run]: run for run in reversed(runs) if run in plan}
    twins: dict[Hashable, dict[ArmId, StoredRun]] = defaultdict(dict)
    for run in runs[: len(plan)]:
        twins[signatures[run]][plan[run]] = run
    found = []
    for run in runs:
        if run in plan:
            found.append((first_signed[signatures[first_planned[plan[run]]]], plan[run]))
        else:
            found.append((first_signed[signatures[run]], _nearest(run, twins[signatures[run]])))
    return found


def _nearest(run: StoredRun, twins: Mapping[ArmId, StoredRun]) -> ArmId:
    """Named arms can share their settings, differing only in how they are carried out."""

    def likeness(arm: ArmId) -> tuple[bool, int]:
        return arm.get(ARM) == run.manifest.arm, len(twins[arm].config.items() & run.config.items())

    return max(twins, key=likeness, default=ArmId())


def arm_names(runs: Sequence[StoredRun], plan: Levels, axes: Collection[str]) -> dict[StoredRun, Any]:
    """Name each run's arm. A name holds only in its own sweep, so another sweep's run joins the most similar arm."""
    named = [run for run in runs if run.manifest.arm and run not in plan]
    if (plan and axes and ARM not in axes) or not (named or ARM in axes):
        return {}
    names = {run: arm[ARM] for run, arm in plan.items() if ARM in arm}
    commands = defaultdict(list)
    for run in named:
        commands[run.manifest.command].append(run)
    signatures = {run: run.signature() for run in runs}
    for own in commands.values():
        arms = {signatures[run] for run in own}
        if not names or len(arms) == 1 or not arms.isdisjoint(map(signatures.get, names)):  # it only adds arms
            names |= {run: run.manifest.arm for run in own}
    known = {signatures[run]: name for run, name in names.items()}
    for run in (run for run in runs if known and run not in names):
        names[run] = known[min(known, key=lambda settings: len(dict(settings ^ signatures[run])))]
    return names
