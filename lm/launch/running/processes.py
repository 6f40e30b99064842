"""Calling a function in a process of its own, through this process's worker."""

import atexit
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from lm.errors import Interrupted, Stopped, UserError
from lm.launch.running.worker import STOP_SIGNALS, Outcome, StopRequest, Task, handling_stops, serve

POLL_SECONDS = 0.2
Value = TypeVar("Value")


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        path = [str(Path(entry).absolute()) for entry in sys.path]
        program = f"import sys; sys.path[:] = {path!a}; from {serve.__module__} import serve; serve({theirs.fileno()})"
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # inherited: Ctrl-C is for us and the jobs
        try:
            with theirs:
                quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
                self.process = subprocess.Popen([sys.executable, "-c", program], pass_fds=[theirs.fileno()], **quiet)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        atexit.register(self.close)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


_idle: list[_Worker] = []  # kept between calls, so that only a notebook's first job waits for the imports


def start_worker() -> None:
    """Start a worker now, so that it imports beside the caller's own work."""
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
    call: Callable[[], Value],
    *,
    variables: Sequence[Mapping[str, str]] = ({},),
    log: Path | None = None,
    stop_signal: Callable[[], int] = lambda: 0,
    meanwhile: Callable[[], object] = lambda: None,
) -> Value:
    """Call it in one process for each set of `variables`. Signals reach them, as does one that `stop_signal` returns.

    Any failure is one UserError.
    """
    environments = [{**os.environ, **own} for own in variables]
    task = Task(pickle.dumps(call), environments, str(Path.cwd()), list(sys.path), log)
    stop = StopRequest()
    with handling_stops(stop):
        outcome = run_in_worker(task, stop, stop_signal, meanwhile)
    meanwhile()
    _raise_failure(outcome, stop.signal_number)
    return outcome.value  # type: ignore[return-value]


def run_in_worker(
    task: Task, stop: StopRequest, stop_signal: Callable[[], int], meanwhile: Callable[[], object]
) -> Outcome:
    worker = _take_worker()
    told = False
    try:
        worker.connection.send(task)
        while not worker.connection.poll(POLL_SECONDS):
            meanwhile()
            if not told and (number := stop.signal_number or stop_signal()):
                told = True
                stop(number)
                worker.connection.send(number)
        outcome: Outcome = worker.connection.recv()
    except (EOFError, ConnectionResetError):
        outcome = Outcome(status=worker.process.wait() or 1)
    except BaseException:
        worker.close()  # its jobs then save and stop
        raise
    _idle.append(worker)
    return outcome


def _raise_failure(outcome: Outcome, our_signal: int) -> None:
    error = outcome.error
    status = outcome.status
    if our_signal:
        raise error if isinstance(error, Stopped) else Stopped(our_signal)
    if isinstance(error, Stopped):  # that signal was for this job alone
        raise Interrupted(f"The training process got {signal.Signals(error.signal_number).name}. {error.message}")
    if error:
        raise error
    if status:
        cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        raise UserError(f"The training process {cause}. If memory ran out, lower train.micro_batch_size.")
