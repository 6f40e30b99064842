"""Train one model, or sweep over many and get a verdict."""

import gc
import sys
from collections.abc import Sequence

from lm.config.command import parse
from lm.config.printing import printed
from lm.console import say, user_facing
from lm.launch.running.processes import start_worker
from lm.launch.running.signals import handling_stops, stop_at_once


def main(argv: Sequence[str] | None = None) -> None:
    with user_facing(), handling_stops(stop_at_once):
        command = parse(sys.argv[1:] if argv is None else argv)
        if command.shows:
            say(printed(command))
            return
        sweep = command.sweep()
        if command.multirun:
            if not sweep.launcher_overrides:
                start_worker()  # before our own slow imports
            from lm.launch.sweep import run_sweep
            from lm.reporting import print_report

            run_sweep(sweep, command.text, print_report)
        else:
            from lm.launch.single_run import run_one, show_sample_and_next_steps
            from lm.training.machine.ranks import current_ranks

            job = run_one(sweep, command.text, may_train_here=True)
            if current_ranks().leads and not job.config.run.dry:
                show_sample_and_next_steps(job)


if __name__ == "__main__":
    gc.set_threshold(50_000)  # at the usual 700, the collector takes a sixth of the time to import torch and Lightning
    main()
