"""Recording a job's crash, so that it counts against its arm until another try succeeds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from lm.errors import UserError
from lm.storage.records import Failure
from lm.training.job import Job, planned_corpus
from lm.training.manifest import record_start


@contextmanager
def recording_failure(job: Job) -> Iterator[None]:
    """A job that was killed cannot record that itself, nor one that fails early say which run it was."""
    try:
        yield
    except Exception as error:
        _record(job, Failure.of(error))
        raise


@contextmanager
def trying_again(jobs: Sequence[Job]) -> Iterator[None]:
    """A job that had failed and does not get to its end, because the user stops the sweep, has still failed."""
    failed = [(job, failure) for job in jobs if (failure := job.folder.failure())]
    for job in jobs:
        job.folder.clear_failure()
    try:
        yield
    finally:
        for job, failure in failed:
            _record(job, failure)


def _record(job: Job, failure: Failure) -> None:
    with suppress(UserError, OSError):  # another process may be training it, or the disk be full
        if job.folder.status() in ("finished", "diverged"):
            return
        with job.folder.locked():
            if not job.folder.failure():
                job.folder.write(failure)
            if not job.folder.exists():
                record_start(job, planned_corpus(job), step=0)
