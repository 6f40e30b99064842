"""Carrying out jobs, one or many: the way that every run takes."""

from collections.abc import Callable

from lm.config.request import Request
from lm.console import say
from lm.launch.crashes import trying_again
from lm.launch.launchers import Launcher, launch
from lm.launch.progress import watching
from lm.launch.reuse import copy_in, find_elsewhere
from lm.training.job import Job

SETTLED = "finished", "diverged"


def unsettled(jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if job.folder.status() not in SETTLED]


def job_runner(request: Request, launcher: Launcher) -> Callable[[list[Job]], int]:
    """Returns a function that settles the jobs which it can, and says how many were new to the folder."""

    def run(jobs: list[Job]) -> int:
        new = unsettled(jobs)
        elsewhere = {} if request.afresh else find_elsewhere(new)
        for job in new:
            if source := elsewhere.get(job.id):
                copy_in(source, job)
                say(f"{job.label}: copied from {source.path}")
        if waiting := unsettled(new):
            with trying_again(waiting), watching(waiting):
                launch(waiting, launcher, request.folder)
        return len(new)

    return run
