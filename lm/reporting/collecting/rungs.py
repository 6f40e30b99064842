"""Finding the baseline that each run of a ladder extends."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lm.keys import hashable
from lm.reporting.collecting.stored_runs import StoredRun
from lm.runs.sweep_record import PlannedJob
from lm.schema import BUDGET_KEYS


@dataclass(frozen=True)
class Rung:
    levels: dict[str, Any]  # its baseline's
    multiple: float
    run: StoredRun


def place_rungs(
    planned: Sequence[tuple[PlannedJob, StoredRun]],
    unplanned: Sequence[StoredRun],
    counted: Mapping[StoredRun, dict[str, Any]],
    jobs: Mapping[StoredRun, PlannedJob],
) -> list[Rung]:
    """One for each baseline, multiple and seed: the sweep's own, or else the newest. `counted` has the arms' runs."""
    rungs: dict[Hashable, Rung] = {}
    for rung in [*_by_settings(unplanned, counted), *_by_plan(planned, counted, jobs)]:
        rungs[*rung.levels.values(), rung.multiple, rung.run.seed] = rung
    return list(rungs.values())


def job_key(job: PlannedJob) -> Hashable:
    return frozenset((name, hashable(level)) for name, level in job.levels.items())


def _by_plan(
    planned: Sequence[tuple[PlannedJob, StoredRun]],
    counted: Mapping[StoredRun, dict[str, Any]],
    jobs: Mapping[StoredRun, PlannedJob],
) -> Iterator[Rung]:
    baselines = {job_key(jobs[run]): levels for run, levels in counted.items() if run in jobs}
    for job, run in planned:
        if job.rung and (run.result or run.diverged) and job_key(job) in baselines:
            yield Rung(baselines[job_key(job)], job.rung, run)


def _by_settings(unplanned: Sequence[StoredRun], counted: Mapping[StoredRun, dict[str, Any]]) -> Iterator[Rung]:
    """A rung differs from its baseline in the budget alone, and by the multiple that its manifest gives."""
    baselines: dict[Hashable, dict[int, dict[str, Any]]] = defaultdict(dict)
    for run, levels in counted.items() if unplanned else ():
        baselines[_without_budget(run)].setdefault(run.steps, levels)
    for run in unplanned:
        multiple = run.manifest.rung or 1
        for steps, levels in baselines[_without_budget(run)].items():
            if abs(steps * multiple - run.steps) <= 1:
                yield Rung(levels, multiple, run)


def _without_budget(run: StoredRun) -> Hashable:
    settings = run.identity | {"optim.lr": run.rate}
    kept = frozenset((key, value) for key, value in settings.items() if key not in BUDGET_KEYS)
    return kept, run.text, frozenset(run.manifest.definitions.items())
