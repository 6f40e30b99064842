"""Showing the progress of jobs that run in other processes."""

import codecs
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lm.console import duration, progress, say
from lm.errors import UserError
from lm.reporting.pages.document import ON_TRAINED
from lm.storage import metrics
from lm.training.job import Job

WATCH_SECONDS = 1


def relay(log: Path) -> Callable[[], None]:
    """Return a function that prints whatever has been added to the log since. That works in a notebook too."""
    shown = log.stat().st_size if log.exists() else 0
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def print_the_rest() -> None:
        nonlocal shown
        with suppress(FileNotFoundError), log.open("rb") as file:
            file.seek(shown)
            print(decoder.decode(file.read()), end="", flush=True)
            shown = file.tell()

    return print_the_rest


def bits_per_byte(score: float, masked: bool) -> str:
    return f"{score:.4f} bits per byte{ON_TRAINED if masked else ''}"


def steps_done(job: Job) -> float:
    with suppress(UserError, IndexError):  # The job itself will report a damaged file.
        return job.folder.metrics()[-1][metrics.STEP]
    return 0


@contextmanager
def watching(jobs: list[Job]) -> Iterator[None]:
    """Follow the jobs through their folders, which works wherever they run."""
    going = list(jobs)
    total = sum(job.flops for job in jobs)
    over = threading.Event()

    def work_done() -> float:
        return total - sum((1 - steps_done(job) / job.steps) * job.flops for job in going)

    def watch() -> None:
        with progress("Trials" if jobs[0].trial else "Sweep", total, work_done()) as update:
            is_over = False
            while not is_over:
                is_over = over.wait(WATCH_SECONDS)
                with suppress(UserError, OSError):
                    for job in [job for job in going if job.folder.status() != "unfinished"]:
                        going.remove(job)
                        say(f"[{len(jobs) - len(going)}/{len(jobs)}] {job.label}: {_outcome(job)}")
                    update(work_done(), f"{len(jobs) - len(going)}/{len(jobs)} jobs")

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def _outcome(job: Job) -> str:
    if failure := job.folder.failure():
        if failure.diverged:
            return f"diverged at step {failure.step}"
        return f"FAILED. {failure.message} Its output is in {job.folder.log}"
    result = job.folder.result()
    early = f", stopped early at step {result.steps}" if result.stopped_early else ""
    score = bits_per_byte(result.scores().final, result.masked)
    return f"{score}, {duration(result.train_seconds + result.val_seconds)}{early}"
