"""Train one model, or sweep over many and get a verdict."""

import gc
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lm.config.command import Command, parse, printed
from lm.console import all_aside, say, user_facing
from lm.launch.running.processes import start_worker
from lm.launch.running.signals import handling_stops, stop_at_once

if TYPE_CHECKING:
    from lm.launch.sweep import Answer, Show


def main(argv: Sequence[str] | None = None) -> None:
    with user_facing(), handling_stops(stop_at_once):
        command = parse(sys.argv[1:] if argv is None else argv)
        if command.shows:
            say(printed(command))
        elif command.json:
            _sweep_as_json(command)
        elif command.multirun:
            _sweep(command)
        else:
            _train_one(command)


def _train_one(command: Command) -> None:
    sweep = command.sweep()
    from lm.launch.single_run import run_one, show_sample_and_next_steps
    from lm.training.hardware import current_ranks
    from lm.training.process import release_memory

    job = run_one(sweep, command.text, may_train_here=True)
    if current_ranks().leads and not job.config.run.dry:
        release_memory()
        show_sample_and_next_steps(job)


def _sweep(command: Command, show: "Show | None" = None) -> None:
    began = time.monotonic()
    sweep = command.sweep()
    if not sweep.launcher_overrides:
        start_worker()  # before our own slow imports
    from lm.launch.sweep import run_sweep
    from lm.reporting.answers import print_answer

    run_sweep(sweep, command.text, show or print_answer, began)


def _sweep_as_json(command: Command) -> None:
    answers: list[Answer] = []
    try:
        with all_aside():
            _sweep(command, answers.append)
    finally:
        if answers:  # also where some jobs have failed
            from lm.reporting.answers import print_json

            print_json(answers[0])


if __name__ == "__main__":
    gc.set_threshold(50_000)  # at the usual 700, the collector takes a sixth of the time to import torch and Lightning
    main()
