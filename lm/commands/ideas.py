"""List the ideas that can be turned on, with their options."""

import argparse

from lm.commands import add_plugin_flag
from lm.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_plugin_flag(parser, "also list the ideas and optimizers of this file or module")


def run(args: argparse.Namespace) -> None:
    from lm.plugins.catalog import Catalog

    catalog = Catalog(args.plugins)
    ideas = {f"ideas.{name}": idea for name, idea in catalog.ideas.items()}
    listed = ideas | {f"optim={name}": optimizer for name, optimizer in catalog.optimizers.items()}
    for key, definition in sorted(listed.items(), key=lambda item: not item[1].built_in):
        say(key + (f"  (from {definition.plugin})" if definition.plugin else ""))
        for line in definition.summary, ", ".join(map(str, definition.options.values())):
            if line:
                say(f"    {line}")
    say("\nTurn one on with ideas.NAME=true, or by setting an option: ideas.NAME.OPTION=VALUE")
