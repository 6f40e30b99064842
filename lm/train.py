"""Train one model, or sweep over many and get a verdict."""

import sys
from collections.abc import Sequence

from lm.config.command import parse
from lm.config.printing import printed
from lm.console import say, user_facing
from lm.training.signals import handling_stops, stop_at_once


def main(argv: Sequence[str] | None = None) -> None:
    with user_facing(), handling_stops(stop_at_once):
        command = parse(sys.argv[1:] if argv is None else argv)
        if command.shows:
            say(printed(command))
            return
        request = command.request()
        if command.multirun:
            from lm.launch.sweep import sweep

            sweep(request, command.text)
        else:
            from lm.launch.single_run import train
            from lm.training.job import Origin

            train(request.cells[0].config, Origin(command.text, request.cells[0].choices))


if __name__ == "__main__":
    main()
