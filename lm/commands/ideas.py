"""List the ideas that can be turned on, with their options."""

import argparse

from lm.commands import add_plugin_flag
from lm.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plugin_flag(parser, "also list the ideas, optimizers and schedules of this file or module")


def run(args: argparse.Namespace) -> None:
    from lm.plugins.catalog import Catalog

    for definition in sorted(Catalog(args.plugins).listed(), key=lambda definition: not definition.built_in):
        say(definition.override.removesuffix("=true") + (f"  (from {definition.plugin})" if definition.plugin else ""))
        for line in definition.summary, ", ".join(map(str, definition.options.values())):
            if line:
                say(f"    {line}")
    say("\nTurn one on with ideas.NAME=true, or by setting an option: ideas.NAME.OPTION=VALUE")
