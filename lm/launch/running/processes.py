"""Calling a function in a process of its own, through this process's worker."""

import atexit
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import Any

from lm.errors import Interrupted, Stopped
from lm.launch.running.signals import STOP_SIGNALS, StopRequest, handling_stops
from lm.launch.running.worker import Task, lost_process

POLL_SECONDS = 0.2
Poll = Callable[[], int | None]  # It is called during the wait, and may return a signal with which to stop the job.


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        path = [str(Path(entry).absolute()) for entry in sys.path]
        program = f"import sys; sys.path[:] = {path!a}; from {Task.__module__} import serve; serve({theirs.fileno()})"
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # The worker inherits this mask.
        try:
            with theirs:
                command = sys.executable, "-c", program
                self.process = Popen(command, stdin=DEVNULL, stdout=DEVNULL, pass_fds=[theirs.fileno()])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        atexit.register(self.close)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


_idle: list[_Worker] = []  # Workers are kept between calls, so that only the first job waits for the imports.


def start_worker() -> None:
    """Start a worker now, so that it imports its libraries while the caller does other work."""
    _idle.append(_take_worker())


def keep_one_worker() -> None:
    while len(_idle) > 1:
        _idle.pop().close()


def _take_worker() -> _Worker:
    with suppress(IndexError):
        while (worker := _idle.pop()).process.poll() is not None:
            pass
        return worker
    return _Worker()


def call_isolated(
    call: Callable[[], Any],
    variables: Sequence[Mapping[str, str]] = ({},),
    log: Path | None = None,
    meanwhile: Poll = lambda: None,
) -> Any:
    """Run `call` in a new process for each set of environment `variables`, and return its value.

    Signals are passed on to those processes. Any failure in them is raised here as one UserError.
    """
    environments = [{**os.environ, **own} for own in variables]
    task = Task(pickle.dumps(call), environments, str(Path.cwd()), list(sys.path), log)
    stop = StopRequest()
    with handling_stops(stop):
        outcome = run_in_worker(task, stop, meanwhile)
    meanwhile()
    if stop.signal_number:
        raise outcome if isinstance(outcome, Stopped) else Stopped(stop.signal_number)
    if isinstance(outcome, Stopped):  # That signal was for this job alone.
        raise Interrupted(f"The training process got {signal.Signals(outcome.signal_number).name}. {outcome.message}")
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def run_in_worker(task: Task, stop: StopRequest, meanwhile: Poll) -> object:
    worker = _take_worker()
    told = False
    try:
        worker.connection.send(task)
        while not worker.connection.poll(POLL_SECONDS):
            if number := meanwhile():
                stop(number)
            if stop.signal_number and not told:
                told = True
                worker.connection.send(stop.signal_number)
        outcome = worker.connection.recv()
    except (EOFError, ConnectionResetError):
        outcome = lost_process(worker.process.wait() or 1)
    except BaseException:
        worker.close()  # Its jobs then save and stop.
        raise
    _idle.append(worker)
    return outcome
