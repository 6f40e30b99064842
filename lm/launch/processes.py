"""Run a job in processes of its own, one for each device, so that nothing leaks from one job into the next."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm.console import explain
from lm.errors import Stopped, UserError
from lm.training.signals import StopRequest, handling_stops, stop_at_once

if TYPE_CHECKING:
    from lm.training.job import Job

# A fork server imports the libraries once, and each job is a fresh copy of it. Elsewhere forking is not safe.
FORKS = sys.platform == "linux"
PRELOADED = ["lm.training.fit", "wandb", "torch._dynamo"]
POLL_SECONDS = 0.2
GRACE_SECONDS = 30  # for the other ranks to end by themselves, once one has failed


@contextmanager
def fork_server() -> Iterator[None]:
    """Start importing now, beside the caller's own work, and leave no process behind."""
    if not FORKS:
        yield
        return
    from multiprocessing import forkserver, resource_tracker

    forkserver.set_forkserver_preload(PRELOADED)
    with handling_stops(signal.SIG_IGN):  # inherited, so that a Ctrl-C during its imports prints nothing
        forkserver.ensure_running()
    try:
        yield
    finally:
        server: Any = forkserver._forkserver
        os.kill(server._forkserver_pid, signal.SIGKILL)
        server._stop()
        resource_tracker._resource_tracker._stop()  # type: ignore[attr-defined]


def run_isolated(
    job: "Job",
    *,
    log: Path | None = None,
    cores: int | None = None,
    environment: Mapping[str, str] | None = None,
    stop_signal: Callable[[], int] = lambda: 0,
) -> None:
    """Like `fit`. Signals reach the job, as does one that `stop_signal` returns; any failure is one UserError."""
    context = multiprocessing.get_context("forkserver" if FORKS else "spawn")
    context.set_forkserver_preload(PRELOADED)
    reader, writer = context.Pipe(duplex=False)
    stop = StopRequest()
    with handling_stops(stop), reader, writer:
        children: list[BaseProcess] = []
        for variables in _rank_variables(job):
            arguments = job, {**os.environ, **(environment or {}), **variables}, log, cores, writer
            children.append(context.Process(target=_child, args=arguments))  # type: ignore[attr-defined]
            children[-1].start()
        _wait(children, lambda: stop.signal_number or stop_signal(), stop)
        outcome = reader.recv() if reader.poll() else None
    if stop.signal_number:
        raise outcome if isinstance(outcome, Stopped) else Stopped(stop.signal_number)
    if isinstance(outcome, Stopped):  # that signal was for this job alone
        raise UserError(f"The training process got {signal.Signals(outcome.signal_number).name}. {outcome.message}")
    if outcome:
        raise outcome
    if status := next((child.exitcode for child in children if child.exitcode), None):
        cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        raise UserError(f"The training process {cause}. If memory ran out, lower train.micro_batch_size.")


def _rank_variables(job: "Job") -> list[dict[str, str]]:
    """As torchrun sets them. There is nothing to set for one device, or where srun has started every rank."""
    from lm.training.ranks import current_ranks

    devices = job.config.hardware.devices
    if devices == 1 or current_ranks().count > 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(devices), "GROUP_RANK": "0"}
    shared["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(devices)]


def _wait(children: list[BaseProcess], stop_signal: Callable[[], int], passed_on: StopRequest) -> None:
    deadline, told = None, False
    while alive := [child for child in children if child.is_alive()]:
        if not told and (number := stop_signal()):
            told = True
            passed_on(number)
            for child in alive:
                os.kill(child.pid or 0, number)
        if deadline is None and any(child.exitcode for child in children):
            deadline = time.monotonic() + GRACE_SECONDS
        if deadline and time.monotonic() > deadline:
            for child in alive:
                child.kill()
        multiprocessing.connection.wait([child.sentinel for child in alive], POLL_SECONDS)


def _child(job: "Job", environment: dict[str, str], log: Path | None, cores: int | None, outcome: Connection) -> None:
    os.environ.update(environment)
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        with handling_stops(stop_at_once):
            if log:
                _redirect_output(log)
            from lm.training.fit import fit

            fit(job, cores)
    except (UserError, Stopped) as error:
        outcome.send(error)
        sys.exit(1)
    except Exception as error:
        if not isinstance(error, OSError):
            traceback.print_exc()
        outcome.send(UserError(explain(error)[:2000]))
        sys.exit(1)


def _follow_parent() -> None:
    """A job whose parent is killed saves and stops, and does not train on unseen."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _redirect_output(log: Path) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
