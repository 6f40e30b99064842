"""Stop signals, and a process that imports the libraries once and then runs each task in a fresh child of itself."""

import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from lm.console import explain
from lm.errors import Stopped, UserError
from lm.training.process import defer_torchmetrics

PRE_EMPTION = () if sys.platform == "win32" else (signal.SIGUSR2,)
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, *PRE_EMPTION


class StopRequest:
    """A handler that only notes the signal, so that the work can stop where nothing is lost."""

    def __init__(self) -> None:
        self.signal_number = 0

    def __call__(self, signal_number: int, frame: object = None) -> None:
        self.signal_number = self.signal_number or signal_number


def stop_at_once(signal_number: int, frame: object) -> None:
    for number in STOP_SIGNALS:  # a second signal must not break into the clean-up
        signal.signal(number, signal.SIG_IGN)
    raise Stopped(signal_number)


@contextmanager
def handling_stops(handler: Callable[[int, Any], None] | signal.Handlers) -> Iterator[None]:
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


FORKS = sys.platform == "linux"  # elsewhere forking is not safe
PRELOADED = "lm.launch.running.in_process", "lm.launch.running.launchers", "wandb", "torch._dynamo"
GRACE_SECONDS = 30  # for the other ranks to end by themselves, once one has failed
SILENT_EXIT = "The training process ended with no result. Look for exit() or os._exit() in your ideas and callbacks."


@dataclass(frozen=True)
class Task:
    call: bytes  # pickled, so that only the child reads it
    environments: list[dict[str, str]]  # one for each child
    folder: str
    import_path: list[str]
    log: Path | None


@dataclass(frozen=True)
class Outcome:
    value: object = None
    error: BaseException | None = None
    status: int = 0


def serve(descriptor: int) -> None:
    """Receives tasks, and the numbers of signals to pass on. Ends when its owner does."""
    owner = Connection(descriptor)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    gc.disable()  # the libraries make a million objects that all stay, and every child would walk through them again
    if FORKS:
        defer_torchmetrics()
        for name in PRELOADED:
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    try:
        while True:
            if isinstance(task := owner.recv(), Task):
                owner.send(_supervise(task, owner))
    except (EOFError, OSError):
        os._exit(0)  # there is nothing to tidy, and unloading torch takes a second


def _supervise(task: Task, owner: Connection) -> Outcome:
    context = multiprocessing.get_context("fork" if FORKS else "spawn")
    reader, writer = context.Pipe(duplex=False)
    with reader, writer:
        children: list[BaseProcess] = []
        for environment in task.environments:
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # a signal then waits until the child is ready
            arguments = task, environment, writer, owner if FORKS else None
            children.append(context.Process(target=_child, args=arguments))  # type: ignore[attr-defined]
            children[-1].start()
        outcomes = _wait(children, owner, reader)
    status = next((child.exitcode for child in children if child.exitcode), 0)
    if not status and len(outcomes) < len(children):
        outcomes.append(Outcome(error=UserError(SILENT_EXIT)))
    first = next((outcome for outcome in outcomes if outcome.error), outcomes[0] if outcomes else Outcome())
    return Outcome(first.value, first.error, status)


def _wait(children: list[BaseProcess], owner: Connection, reader: Connection) -> list[Outcome]:
    outcomes = []
    deadline = None
    listening = [owner]
    while (alive := [child for child in children if child.is_alive()]) or reader.poll():
        ready = multiprocessing.connection.wait([reader, *listening, *(child.sentinel for child in alive)], 1)
        if reader in ready:
            outcomes.append(reader.recv())
        if owner in ready:
            try:
                number = owner.recv()
            except (EOFError, OSError):  # the owner was killed: save and stop, and do not train on unseen
                number = signal.SIGTERM
            listening = []
            for child in alive:
                os.kill(child.pid or 0, number)
        if deadline is None and not reader.poll() and _has_failed(children, outcomes):
            deadline = time.monotonic() + GRACE_SECONDS
        if deadline and time.monotonic() > deadline:
            for child in alive:
                child.kill()
    return outcomes


def _has_failed(children: list[BaseProcess], outcomes: list[Outcome]) -> bool:
    statuses = [child.exitcode for child in children if child.exitcode is not None]
    return any(statuses) or len(statuses) > len(outcomes)


def _child(task: Task, environment: dict[str, str], outcome: Connection, owner: Connection | None) -> None:
    if owner:
        owner.close()  # or the owner would not notice the worker's death
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = task.import_path
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        with handling_stops(stop_at_once):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            os.chdir(task.folder)
            if task.log:
                _redirect_output(task.log)
            outcome.send(Outcome(pickle.loads(task.call)()))
    except (Exception, Stopped) as error:
        outcome.send(outcome_of(error))
        sys.exit(1)


def outcome_of(error: Exception | Stopped) -> Outcome:
    """Make the error fit to be sent to another process. One that the user cannot mend leaves its traceback."""
    if isinstance(error, UserError | Stopped):
        return Outcome(error=error)
    if not isinstance(error, OSError):
        traceback.print_exception(error)
    return Outcome(error=UserError(explain(error)[:2000]))


def _follow_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _redirect_output(log: Path) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
