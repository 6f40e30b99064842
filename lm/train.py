"""Train one model, or sweep over many and get a verdict."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import yaml

from lm.config import group_options
from lm.config.expand import expand
from lm.config.experiment import experiment_files
from lm.console import say, user_facing, warn
from lm.errors import UserError
from lm.runs.folder import GROUPS
from lm.training.signals import handling_stops, stop_at_once

EXAMPLES = """\
common commands:
  python -m lm.train model=micro_ple                      one run, on the built-in speeches
  python -m lm.train model=tiny data.path=chat.jsonl      on your own file, folder, glob or URL
  python -m lm.train train.epochs=3 optim.lr=0.01         change any key; --cfg job lists them
  python -m lm.train -m model.ple=false,true seed=0,1,2   a sweep, ending in a report
  python -m lm.train -m experiment=toggles                a named sweep
  python -m lm.train -m experiment=toggles run.dry=true   only its plan, and how long it would take
  lm generate RUN --prompt "Once"                         use a model; `lm --help` has more

Repeat a command to resume it. Whatever has finished is skipped.

groups:
"""


def _parser() -> argparse.ArgumentParser:
    groups = {group: group_options(group) for group in GROUPS} | {"experiment": sorted(experiment_files())}
    parser = argparse.ArgumentParser(
        "python -m lm.train",
        description=__doc__,
        epilog=EXAMPLES + "\n".join(f"  {group:<11} {', '.join(options)}" for group, options in groups.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="a group's option, or any key's value")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the resolved config, and stop")
    parser.add_argument("--config", type=Path, metavar="FILE", help="repeat a run from its config.yaml")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    args, command = _parser().parse_intermixed_args(argv), f"python -m lm.train {shlex.join(argv)}".strip()
    with user_facing(), handling_stops(stop_at_once):
        request = expand(args.overrides, args.config)
        first = request.cells[0]
        if args.cfg:
            say(yaml.safe_dump(asdict(first.config), sort_keys=False, allow_unicode=True).rstrip())
        elif args.multirun:
            from lm.launch.sweep import sweep

            sweep(request, command)
        elif len(request.cells) > 1:
            cure = f"Add -m to run it: python -m lm.train -m {shlex.join(argv)}"
            raise UserError(f"That is a sweep of {len(request.cells)} jobs. {cure}")
        else:
            from lm.launch.single_run import train
            from lm.training.job import Origin

            if request.launcher_overrides:
                warn("hydra.* settings choose how a sweep (-m) is launched, and do nothing for one run.")
            train(first.config, Origin(command, first.choices))


if __name__ == "__main__":
    main()
