"""`lm COMMAND`, which does everything except training."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from lm import __version__
from lm.console import user_facing

COMMANDS = (
    *("data", "generate", "serve", "eval", "inspect", "ideas"),
    *("runs", "report", "dashboard", "export", "import", "cache"),
)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("lm", epilog="To train a model, see `python -m lm.train --help`.")
    parser.add_argument("--version", action="version", version=f"lm {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        command = importlib.import_module(f"lm.commands.{'import_' if name == 'import' else name}")
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(command=command)
    args = parser.parse_args((sys.argv[1:] if argv is None else argv) or ["--help"])
    with user_facing():
        args.command.run(args)
