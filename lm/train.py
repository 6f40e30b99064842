"""`python -m lm.train`, which trains one model, or runs a sweep that compares several."""

import gc
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from lm.config.command import Command, parse, printed
from lm.console import all_aside, say, user_facing
from lm.launch.running.processes import handling_stops, start_worker, stop_at_once


def main(argv: Sequence[str] | None = None) -> None:
    with user_facing(), handling_stops(stop_at_once):
        command = parse(sys.argv[1:] if argv is None else argv)
        if command.shows:
            say(printed(command))
        elif command.multirun:
            _sweep(command)
        else:
            sweep = command.sweep()
            from lm.launch.single_run import run_one, show_sample_and_next_steps  # It imports torch, which is slow.

            show_sample_and_next_steps(run_one(sweep, command.text, may_train_here=True))


def _sweep(command: Command) -> None:
    began = time.monotonic()
    answers: list[Any] = []
    try:
        with all_aside() if command.json else nullcontext():
            sweep = command.sweep()
            if not sweep.launcher_overrides:
                start_worker()  # It then imports its libraries at the same time as this process.
            from lm.launch.sweep import run_sweep
            from lm.reporting.answers import print_answer, print_json

            run_sweep(sweep, command.text, answers.append if command.json else print_answer, began)
    finally:
        if answers:  # There can be a report even if some jobs have failed.
            print_json(answers[0])


if __name__ == "__main__":
    gc.set_threshold(50_000)  # At the usual 700, garbage collection takes a sixth of the time to import the libraries.
    main()
