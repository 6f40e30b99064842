"""`python -m benchmarks.reports`: the time and peak memory of `lm report` and `lm runs` on folders of planted runs."""

import argparse
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from lm.storage.sweep_record import Timing
from lm.training.process import peak_resident_bytes
from tests.reporting.conftest import TOGGLES, Lab

RUNGS = 0.5, 2


def law(steps: float) -> float:
    return 1.2 + 0.55 * (steps / 200) ** -0.25


def many_seeds(lab: Lab, runs: int) -> None:
    """The three toggles, with a ladder."""
    seeds, timing = range(runs // 10), Timing(0.1, 0.02, "all")
    lab.sweep(TOGGLES, lambda at, _: law(200 * 1.4 ** at["model.ple"]), seeds, extra=lambda _: {"timing": timing})
    lab.ladder({key: levels[0] for key, levels in TOGGLES.items()}, law, RUNGS, seeds, timing=timing)


def many_arms(lab: Lab, runs: int) -> None:
    """A league: one idea to an arm, three seeds and a ladder."""
    worth = {"baseline": 1.0} | {f"idea_{n}": 1.2 + 0.5 * math.sin(n) for n in range(runs // 3 - 3)}
    sets = {name: {f"ideas.{name}": True} for name in worth} | {"baseline": {}}
    lab.sweep(
        {"arm": list(worth)},
        lambda at, _: law(200 * worth[at["arm"]]),
        sets=sets,
        extra=lambda at: {"timing": Timing(0.1, 0.02, at["arm"])},
    )
    lab.ladder({"arm": "baseline"}, law, RUNGS, timing=Timing(0.1, 0.02, "baseline"))


def many_levels(lab: Lab, runs: int) -> None:
    """PLE's verdict at each of many budgets, on five seeds."""
    axes = {"model.ple": [False, True], "train.steps": [100 * (n + 1) for n in range(runs // 10)]}
    lab.sweep(axes, lambda at, _: law(at["train.steps"] * 1.4 ** at["model.ple"]), range(5), by="train.steps")


SWEEPS: dict[str, Callable[[Lab, int], None]] = {"seeds": many_seeds, "arms": many_arms, "levels": many_levels}


def measure(name: str, folder: Path) -> tuple[float, float]:
    """The whole command's seconds and peak MB."""
    start = time.perf_counter()
    command = sys.executable, "-c", "from lm.cli import main; main()", name, folder
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"lm {name} failed.")
    return time.perf_counter() - start, peak_resident_bytes(usage) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--only", nargs="+", choices=SWEEPS, default=list(SWEEPS))
    parser.add_argument("--command", choices=["report", "runs"], default="report")
    arguments = parser.parse_args()
    print("| Many | Runs | Seconds | Peak MB |\n|---|---|---|---|")
    for name in arguments.only:
        for runs in arguments.runs:
            with TemporaryDirectory() as scratch:
                lab = Lab(Path(scratch, "sweep"))
                SWEEPS[name](lab, runs)
                seconds, peak = measure(arguments.command, lab.folder)
            print(f"| {name} | {lab.count:,} | {seconds:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
