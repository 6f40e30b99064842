"""Timing on a noisy machine: every contestant has a process of its own, and they take turns."""

import multiprocessing
import operator
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from lm.training.hardware import peak_memory_bytes, synchronize

WARM_UP_LAPS = 2


class Turn:
    """A contestant calls this after each lap, with the work it did. It returns when the next lap may start."""

    def __init__(self, pipe: Connection, device: str) -> None:
        self.pipe = pipe
        self.device = device
        self.start()

    def start(self) -> None:
        self.began = time.perf_counter()

    def __call__(self, work: float) -> None:
        synchronize(self.device)
        self.pipe.send((work, time.perf_counter() - self.began, peak_memory_bytes(self.device)))
        if not self.pipe.recv():
            raise SystemExit
        self.start()


@dataclass
class Laps:
    first_seconds: float = 0.0  # includes compiling
    rates: list[float] = field(default_factory=list)  # work per second
    peak_memory_bytes: int = 0

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def versus(self, other: "Laps") -> str:
        """The median and quartiles of the ratio within each round, which cancels the machine's drift."""
        low, middle, high = statistics.quantiles(map(operator.truediv, self.rates, other.rates))
        return f"{middle:.2f}x ({low:.2f} to {high:.2f})"


def _enter(contestant: Callable[[Turn], None], pipe: Connection, device: str, compile_cache: str) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = compile_cache
    contestant(Turn(pipe, device))


def race(
    contestants: Mapping[str, Callable[[Turn], None]],
    device: str,
    rounds: int,
    compile_cache: str,
    checkouts: Mapping[str, str] | None = None,
) -> dict[str, Laps]:
    """A contestant in `checkouts` runs the code of that other checkout of lm."""
    context = multiprocessing.get_context("spawn")
    pipes, processes, results = {}, {}, {}
    for name, contestant in contestants.items():
        pipes[name], theirs = context.Pipe()
        processes[name] = context.Process(target=_enter, args=(contestant, theirs, device, compile_cache), daemon=True)
        sys.path.insert(0, (checkouts or {}).get(name, sys.path[0]))  # a new process takes its path from ours
        processes[name].start()
        del sys.path[0]
        theirs.close()
        results[name] = Laps(first_seconds=pipes[name].recv()[1])
    for number in range(1 - WARM_UP_LAPS, rounds):
        for name in list(pipes)[:: 1 if number % 2 else -1]:
            pipes[name].send(True)
            work, seconds, results[name].peak_memory_bytes = pipes[name].recv()
            if number >= 0:
                results[name].rates.append(work / seconds)
    for name, process in processes.items():
        pipes[name].send(False)
        process.join()
    return results
