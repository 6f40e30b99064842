"""The `lm` subcommands. Each module has `add_arguments(parser)` and `run(args)`, and imports lazily."""

import argparse


def add_plugin_flag(
    parser: argparse.ArgumentParser, help: str = "a file or module whose ideas the model may run"
) -> None:
    parser.add_argument(
        "--plugin", dest="plugins", action="append", default=[], metavar="FILE", help=f"{help} (can be repeated)"
    )
