"""The one loop that runs jobs. A job that has finished under another run.name is copied instead of trained."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from lm.console import say
from lm.errors import UserError
from lm.files import atomic
from lm.launch.measures import check_score, measure_plan
from lm.launch.planning.plan import Plan
from lm.launch.running.launchers import Launcher, launch
from lm.launch.running.progress import watching
from lm.schema import settings_of
from lm.storage.folder import TRIALS_FOLDER, RunFolder
from lm.training.job import Job, record_failure

SETTLED = "finished", "diverged"

# A policy yields the jobs that it wants next. When it is resumed they have ended, and their folders hold the results.
# It decides only from those results, so a repeated command makes the same decisions, and trains only what is missing.
Policy = Iterator[list[Job]]


def run_policy(policy: Policy, plan: Plan, launcher: Launcher) -> int:
    """Run what the policy asks for until it asks for no more. Return how many jobs were new to the folder."""
    if plan.is_sweep and (score := plan.sweep.question.score):
        check_score(plan, score)
    count = 0
    for jobs in policy:
        new = unsettled(list({job.id: job for job in jobs}.values()))
        count += len(new)
        elsewhere = find_elsewhere(plan, new)
        for job in new:
            if source := elsewhere.get(job.id):
                with atomic(job.folder.path) as draft:  # Its W&B files stay behind, or they would be synced twice.
                    shutil.copytree(source.path, draft, ignore=shutil.ignore_patterns("wandb", ".lock"))
                say(f"{job.label}: copied from {source.path}")
        if waiting := unsettled(new):
            with trying_again(waiting), watching(waiting):
                launch(waiting, launcher, plan.sweep.folder)
        if not all(job.trial for job in jobs):
            measure_plan(plan)
    return count


@contextmanager
def trying_again(jobs: list[Job]) -> Iterator[None]:
    """Clear the jobs' failures, and restore each one if its job still has no result, as when the user stops it."""
    failed = [(job, failure) for job in jobs if (failure := job.folder.failure())]
    for job in jobs:
        job.folder.clear_failure()
    try:
        yield
    finally:
        for job, failure in failed:
            record_failure(job, failure)


def unsettled(jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if job.folder.status() not in SETTLED]


def still_to_train(plan: Plan) -> list[Job]:
    elsewhere = find_elsewhere(plan, plan.jobs)
    return [job for job in unsettled(plan.jobs) if job.id not in elsewhere]


def find_elsewhere(plan: Plan, jobs: Sequence[Job]) -> dict[str, RunFolder]:
    """For the jobs that have not started, find the same runs under another run.name. The result is by job id."""
    wanted = {job.id: job for job in jobs if not job.folder.path.exists()}
    found: dict[str, RunFolder] = {}
    if not wanted or plan.sweep.afresh:
        return found
    root = Path(plan.sweep.run.root)
    for path in sorted([*root.glob("*/*-*"), *root.glob(f"*/{TRIALS_FOLDER}/*-*")]):
        job = wanted.get(path.name.rpartition("-")[2])
        if not job or job.id in found:
            continue
        run = RunFolder(path)
        with suppress(UserError, OSError):  # Damage in another sweep's folder should not stop this one.
            if run.status() != "diverged" and not (run.has_result() and run.has_model()):
                continue
            # It must have the output of the job's loggers and callbacks, and must not have resumed with other code.
            stored = settings_of(run.config())
            attached = [key for key in job.settings if key.startswith(("callbacks.", "loggers."))]
            has_output = all(stored.get(key) == job.settings[key] for key in attached)
            if has_output and all(change["code_hash"] == job.code_hash for change in run.manifest().resumed_with):
                found[job.id] = run
    return found
