"""A command: the overrides and flags of `python -m lm.train`, `lm.fit` and `lm.sweep`."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NoReturn

from lm.config.expand import expand
from lm.config.precedence import Rank
from lm.config.sweep import Sweep
from lm.console import warn
from lm.errors import UserError
from lm.files import user_path
from lm.keys import Kind
from lm.privacy import without_credentials
from lm.schema import keys_of
from lm.storage.choosing import one_run

PROGRAM = "python -m lm.train"
PRINTING_FLAGS = "help", "hydra-help", "version", "cfg", "info"
INFO_TOPICS = "all", "config", "defaults", "defaults-tree", "plugins", "searchpath"


class Command(argparse.Namespace):
    """A command has its `overrides` as they were typed, and an attribute for each of the `flags`."""

    argv: list[str]
    shows: str | None  # This is the flag that only prints, if there is one, such as help or cfg.

    @property
    def text(self) -> str:
        return f"{PROGRAM} {shlex.join(without_credentials(self.argv))}".strip()

    def preview(self) -> Sweep:
        """The sweep to look at, for which no plug-in that a stored config names is run."""
        return expand(self.overrides, self.config, config_dirs=self.config_dir, training=False)

    def sweep(self) -> Sweep:
        """The sweep to train."""
        if self.shows:
            raise UserError(f"--{self.shows} only prints, and trains nothing. Run it in a shell: {self.text}")
        if sys.platform == "win32":
            raise UserError("lm trains on Linux and macOS. On Windows, run `wsl --install` and use lm inside WSL.")
        sweep = expand(self.overrides, self.config, config_dirs=self.config_dir)
        if self.json and sweep.run.dry:
            raise UserError("--json prints a sweep's report, and a dry run makes none. Leave out --json or run.dry.")
        if not self.multirun:
            self._check_single(sweep)
        return sweep

    def _check_single(self, sweep: Sweep) -> None:
        hint = f"Add -m to run it (in Python, call lm.sweep): {PROGRAM} -m {shlex.join(self.argv)}"
        if sweep.question.auto_seeds:
            raise UserError(f"seed=auto is a sweep of as many seeds as it takes. {hint}")
        if len(sweep.specs) > 1:
            raise UserError(f"That is a sweep of {len(sweep.specs)} jobs. {hint}")
        if asked := [f"ablation.{name}" for name in sweep.question.given]:
            warn(f"A single run has no report, so {' and '.join(asked)} will do nothing. Add -m for a sweep.")
        if (source := sweep.specs[0].sources.get("run.jobs")) and source.rank == Rank.COMMAND_LINE:
            warn("run.jobs says how many jobs of a sweep (-m) train side by side, and does nothing for one run.")
        if sweep.launcher_overrides:
            warn("hydra/launcher and hydra.launcher.* say how a sweep (-m) is launched, and do nothing for one run.")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. `{PROGRAM} --help` lists the flags.")


def flags() -> argparse.ArgumentParser:
    parser = _Parser(
        PROGRAM,
        usage="%(prog)s [-m] [key=value ...]",
        description="Train one model, or sweep over many and get a verdict.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    add = parser.add_argument
    hidden = argparse.SUPPRESS
    add("overrides", nargs="*", metavar="key=value", help="a group's option, or any key's value; ~key removes one")
    add("-h", "--help", action="store_true", help="show this, and stop")
    add("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    add("--json", action="store_true", help="with -m: print only report.json, and the progress on standard error")
    add("--config", type=user_path, metavar="FILE", help="repeat a run from its config.yaml")
    add(
        "-cd",
        "--config-dir",
        type=user_path,
        action="append",
        default=[],
        metavar="DIR",
        help="add a folder like ./conf",
    )
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config, the launcher's or both, and stop")
    add("-p", "--package", metavar="KEY", help="with --cfg: print only this part")
    add("--resolve", action="store_true", help="with --cfg: accepted, since ${...} is always resolved")
    add("-i", "--info", nargs="?", const="all", metavar="TOPIC", help="print where each setting comes from, and stop")
    add("--hydra-help", action="store_true", help="show what lm does with Hydra's own settings, and stop")
    add("--version", action="store_true", help="show lm's version, and stop")
    add("-cn", "--config-name", help=hidden)
    add("-cp", "--config-path", help=hidden)
    return parser


def parse(argv: Sequence[str]) -> Command:
    for argument in argv:
        if not isinstance(argument, str):
            raise UserError(f"{argument!r} is not a setting. Give each one as text, such as 'model=tiny'.")
    # A bare --info would take the next setting for its topic.
    arguments = list(argv)
    for index, (argument, following) in enumerate(pairwise(argv)):
        if argument in ("-i", "--info") and re.match(r"(?!-).*[=~]", following):
            arguments[index] = "--info=all"
    command = flags().parse_intermixed_args(arguments, Command())
    command.argv = [argument for argument in argv if not argument.startswith("--j")]  # --json changes no sweep.
    command.shows = next((flag for flag in PRINTING_FLAGS if getattr(command, flag.replace("-", "_"))), None)
    _check_flags(command)
    _refuse_several_runs(argv)
    command.config = command.config and one_run(command.config)
    return command


def _refuse_several_runs(argv: Sequence[str]) -> None:
    """A shell can expand a pattern to `--config A B`, `run.resume=A B`, or `run.resume=A run.resume=B`."""
    for index, argument in enumerate(argv):
        key, equals, first = argument.partition("=")
        if key == "--config" or key.lstrip("+") in keys_of(Kind.RUN):
            following = (later.removeprefix(f"{key}=") for later in argv[index + 1 :])
            paths = [first] if equals else []
            paths += takewhile(os.path.exists, following)
            if len(paths) > 1:
                one_run(*paths)


def _check_flags(command: Command) -> None:
    if command.config_name:
        file = Path(command.config_path or "conf", command.config_name.removesuffix(".yaml") + ".yaml")
        override = shlex.quote(f"experiment={file}")
        raise UserError(f"lm has no --config-name, since a file of settings is an experiment. Write {override}.")
    if command.config_path:
        folder = shlex.quote(command.config_path)
        raise UserError(f"lm has no --config-path. To add your options to lm's, write --config-dir {folder}.")
    if command.info and command.info not in INFO_TOPICS:
        raise UserError(f"--info {command.info} is not valid: it must be one of {', '.join(INFO_TOPICS)}.")
    if command.cfg and command.info:
        raise UserError("--cfg and --info each print something else. Give one of them.")
    if (command.package or command.resolve) and not command.shows:
        raise UserError(f"--{'package' if command.package else 'resolve'} changes what is printed. Add --cfg job.")
    if command.json and command.shows:
        raise UserError(f"--json prints a sweep's report, and --{command.shows} makes none. Give one.")
    if command.json and not command.multirun:
        raise UserError("--json prints a sweep's report, and one run has none. Add -m, or use `lm runs --json` after.")
