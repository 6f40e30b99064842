"""Carrying out jobs. One that has finished under another run.name is copied, and not trained again."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from lm.config.sweep import Sweep
from lm.console import say
from lm.errors import UserError
from lm.files import atomic
from lm.launch.running.crashes import trying_again
from lm.launch.running.launchers import Launcher, launch
from lm.launch.running.progress import watching
from lm.schema import settings_of
from lm.storage.folder import TRIALS_FOLDER, RunFolder
from lm.training.job import Job

SETTLED = "finished", "diverged"


def find_elsewhere(jobs: Sequence[Job]) -> dict[str, RunFolder]:
    """By id, for those of the jobs that have not been started here."""
    wanted = {job.id: job for job in jobs if not job.folder.path.exists()}
    found: dict[str, RunFolder] = {}
    if not wanted:
        return found
    root = Path(jobs[0].config.run.root)
    for path in sorted([*root.glob("*/*-*"), *root.glob(f"*/{TRIALS_FOLDER}/*-*")]):
        job = wanted.get(path.name.rpartition("-")[2])
        with suppress(UserError, OSError):  # another folder's damage is no reason to stop
            if job and job.id not in found and _can_stand_for(RunFolder(path), job):
                found[job.id] = RunFolder(path)
    return found


def _can_stand_for(run: RunFolder, job: Job) -> bool:
    if run.status() != "diverged" and not (run.has_result() and run.has_model()):
        return False
    # It lacks the output of any logger or callback that it did not have. A resume may have changed its code.
    watching = {key: value for key, value in job.settings.items() if key.startswith(("callbacks.", "loggers."))}
    stored = settings_of(run.config())
    same_code = all(change["code_hash"] == job.code_hash for change in run.manifest().resumed_with)
    return same_code and all(stored.get(key) == value for key, value in watching.items())


def copy_in(source: RunFolder, job: Job) -> None:
    """Without its W&B files, which would be synced twice."""
    with atomic(job.folder.path) as draft:
        shutil.copytree(source.path, draft, ignore=shutil.ignore_patterns("wandb", ".lock"))


def unsettled(jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if job.folder.status() not in SETTLED]


def job_runner(sweep: Sweep, launcher: Launcher) -> Callable[[list[Job]], int]:
    """Returns a function that settles the jobs which it can, and says how many were new to the folder."""

    def run(jobs: list[Job]) -> int:
        new = unsettled(jobs)
        elsewhere = {} if sweep.afresh else find_elsewhere(new)
        for job in new:
            if source := elsewhere.get(job.id):
                copy_in(source, job)
                say(f"{job.label}: copied from {source.path}")
        if waiting := unsettled(new):
            with trying_again(waiting), watching(waiting):
                launch(waiting, launcher, sweep.folder)
        return len(new)

    return run
