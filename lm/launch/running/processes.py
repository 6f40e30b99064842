"""Calling a function in a process of its own, and stopping it with a signal.

A worker imports the libraries once, and then runs each call in a fresh child of itself.
"""

import atexit
import gc
import importlib
import importlib.metadata
import importlib.util
import logging
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import Any

from lm.console import explain
from lm.errors import Interrupted, Stopped, UserError

PRE_EMPTION = () if sys.platform == "win32" else (signal.SIGUSR2,)
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, *PRE_EMPTION


class StopRequest:
    """A handler that only notes the signal, so that the work can stop where nothing is lost."""

    signal_number = 0

    def __call__(self, signal_number: int, frame: object = None) -> None:
        self.signal_number = self.signal_number or signal_number


def stop_at_once(signal_number: int, frame: object) -> None:
    for number in STOP_SIGNALS:  # A second signal must not interrupt the clean-up.
        signal.signal(number, signal.SIG_IGN)
    raise Stopped(signal_number)


@contextmanager
def handling_stops(handler: Callable[[int, Any], None]) -> Iterator[None]:
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


FORKS = sys.platform == "linux"  # Forking is not safe on other systems.
PRELOADED = "lm.launch.running.in_process", "lm.launch.running.launchers", "wandb", "torch._dynamo"
GRACE_SECONDS = 30  # Once one rank has failed, the others get this long to end by themselves.


@dataclass(frozen=True)
class Task:
    """A function to call in one or more processes. Its outcome is the returned value, or else an exception."""

    call: bytes  # It is pickled, so that only the child imports what it needs.
    environments: list[dict[str, str]]  # There is one for each child.
    folder: str
    import_path: list[str]
    log: Path | None


def serve(descriptor: int) -> None:
    """Receive tasks, and the numbers of signals to pass on, until the owner ends."""
    owner = Connection(descriptor)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    gc.disable()  # The libraries make a million lasting objects, which every child's collector would visit again.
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
        os._exit(0)  # There is nothing to clean up, and unloading torch takes a second.


def defer_torchmetrics() -> None:
    """Import only the two classes of torchmetrics that Lightning needs, and the rest when a callback asks for it.

    The whole package imports transformers and much of scipy, which takes a quarter of a command's start-up time.
    """
    spec = None if "torchmetrics" in sys.modules else importlib.util.find_spec("torchmetrics")
    if not (spec and (loader := spec.loader)):
        return
    package: Any = importlib.util.module_from_spec(spec)
    package.__version__ = importlib.metadata.version(spec.name)
    package._logger = logging.getLogger(spec.name)
    sys.modules[spec.name] = package

    def import_the_rest(name: str) -> Any:
        del package.__getattr__
        loader.exec_module(package)
        return getattr(package, name)

    try:
        importlib.import_module("torchmetrics.utilities")  # This must come first, because of a circular import.
        package.Metric = importlib.import_module("torchmetrics.metric").Metric
        package.MetricCollection = importlib.import_module("torchmetrics.collections").MetricCollection
        package.__getattr__ = import_the_rest
    except ImportError:  # Another release of torchmetrics may have other modules.
        loader.exec_module(package)


def _supervise(task: Task, owner: Connection) -> object:
    """Start the task's children, pass the owner's signal on to them, and return the outcome once all have ended."""
    context = multiprocessing.get_context("fork" if FORKS else "spawn")
    reader, writer = context.Pipe(duplex=False)
    with reader, writer:
        children: list[BaseProcess] = []
        for environment in task.environments:
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # A signal then waits until the child is ready.
            arguments = task, environment, writer, owner if FORKS else None
            children.append(context.Process(target=_child, args=arguments))  # type: ignore[attr-defined]
            children[-1].start()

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
                except (EOFError, OSError):  # The owner was killed, so the jobs save and stop.
                    number = signal.SIGTERM
                listening = []
                for child in alive:
                    os.kill(child.pid or 0, number)
            statuses = [child.exitcode for child in children if child.exitcode is not None]
            if not deadline and not reader.poll() and (any(statuses) or len(statuses) > len(outcomes)):
                deadline = time.monotonic() + GRACE_SECONDS
            if deadline and time.monotonic() > deadline:
                for child in alive:
                    child.kill()
    status = next((child.exitcode for child in children if child.exitcode), 0)
    if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
        return errors[0]
    return lost_process(status) if status or len(outcomes) < len(children) else outcomes[0]


def lost_process(status: int) -> UserError:
    """The error for a process that ended with that exit status, and sent no outcome."""
    if not status:
        return UserError(
            "The training process ended with no result. Look for exit() or os._exit() in your ideas and callbacks."
        )
    cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
    return UserError(f"The training process {cause}. If memory ran out, lower train.micro_batch_size.")


def _child(task: Task, environment: dict[str, str], outcome: Connection, owner: Connection | None) -> None:
    if owner:
        owner.close()  # Otherwise the owner would not notice if the worker died.
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = task.import_path
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        with handling_stops(stop_at_once):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            os.chdir(task.folder)
            if task.log:
                task.log.parent.mkdir(parents=True, exist_ok=True)
                with task.log.open("ab") as log:
                    os.dup2(log.fileno(), 1)
                    os.dup2(log.fileno(), 2)
            outcome.send(pickle.loads(task.call)())
    except (Exception, Stopped) as error:
        outcome.send(outcome_of(error))
        sys.exit(1)


def outcome_of(error: Exception | Stopped) -> BaseException:
    """Return the error in a form that can be sent to another process. An unexpected one also prints its traceback."""
    if isinstance(error, UserError | Stopped):
        return error
    if not isinstance(error, OSError):
        traceback.print_exception(error)
    return UserError(explain(error)[:2000])


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


POLL_SECONDS = 0.2
Poll = Callable[[], int | None]  # It is called during the wait, and may return a signal with which to stop the job.


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        path = [str(Path(entry).absolute()) for entry in sys.path]
        program = f"import sys; sys.path[:] = {path!a}; from {__name__} import serve; serve({theirs.fileno()})"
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
