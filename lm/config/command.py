"""The command line of `python -m lm.train`, `lm.fit` and `lm.sweep`, and what flags such as --cfg print."""

import argparse
import os
import re
import shlex
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise, takewhile
from typing import Any, NoReturn

import yaml
from omegaconf import OmegaConf

from lm import __version__
from lm.config.expand import expand
from lm.config.groups import Conf
from lm.config.launcher import INSTEAD_OF_HYDRA, hydra_config
from lm.config.request import experiment_files, experiment_folders
from lm.config.settings import Rank
from lm.config.sweep import Sweep
from lm.console import warn
from lm.errors import UserError
from lm.files import user_path
from lm.keys import AUTO, Kind
from lm.privacy import without_credentials
from lm.schema import keys_of, overridden
from lm.storage.listing import one_run

PROGRAM = "python -m lm.train"
PRINTING_FLAGS = "help", "hydra-help", "version", "cfg", "info"
HYDRAS_FLAGS = "In place of Hydra's --config-name use experiment=FILE, and in place of --config-path use --config-dir."
INFO_TOPICS = "all", "config", "defaults", "defaults-tree", "plugins", "searchpath"


class Command(argparse.Namespace):
    """A command has its `overrides` as they were typed, and an attribute for each of the `flags`."""

    argv: list[str]
    shows: str | None  # This is the flag that only prints, if there is one, such as help or cfg.

    @property
    def text(self) -> str:
        return f"{PROGRAM} {shlex.join(without_credentials(self.argv))}".strip()

    def preview(self) -> Sweep:
        """Return the sweep in order to print it. The plug-ins of a stored config are not run."""
        return expand(self.overrides, self.config, config_dirs=self.config_dir, training=False)

    def sweep(self) -> Sweep:
        """Return the sweep in order to train it."""
        if self.shows:
            raise UserError(f"--{self.shows} only prints, and trains nothing. Run it in a shell: {self.text}")
        if sys.platform == "win32":
            raise UserError("lm trains on Linux and macOS. On Windows, run `wsl --install` and use lm inside WSL.")
        sweep = expand(self.overrides, self.config, config_dirs=self.config_dir)
        if self.json and sweep.run.dry:
            raise UserError("--json prints a sweep's report, and a dry run makes none. Leave out --json or run.dry.")
        if self.multirun:
            return sweep

        hint = f"Add -m to run it (in Python, call lm.sweep): {PROGRAM} -m {shlex.join(self.argv)}"
        if sweep.question.auto_seeds:
            raise UserError(f"seed=auto makes a sweep, in which lm chooses the number of seeds. {hint}")
        if len(sweep.specs) > 1:
            raise UserError(f"That is a sweep of {len(sweep.specs)} jobs. {hint}")
        ignored = [f"ablation.{name}" for name in sweep.question.given]
        if (source := sweep.specs[0].sources.get("run.jobs")) and source.rank == Rank.COMMAND_LINE:
            ignored.append("run.jobs")
        if sweep.launcher_overrides:
            ignored.append("hydra/launcher")
        if ignored:
            warn(f"This is a single run, so {' and '.join(ignored)} will do nothing. Add -m for a sweep.")
        return sweep


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. `{PROGRAM} --help` lists the flags. {HYDRAS_FLAGS}")


def flags() -> argparse.ArgumentParser:
    parser = _Parser(
        PROGRAM,
        usage="%(prog)s [-m] [key=value ...]",
        description="Train one model, or run a sweep that compares several and says which changes help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    add = parser.add_argument
    add_one = parser.add_mutually_exclusive_group().add_argument  # Each of these prints something else.
    add("overrides", nargs="*", metavar="key=value", help="choose a preset or set a key; ~key undoes a setting")
    add("-h", "--help", action="store_true", help="show this help")
    add("-m", "--multirun", action="store_true", help="run a sweep over every combination of values such as a,b")
    add("--json", action="store_true", help="with -m, print the report as JSON and all else on standard error")
    add("--config", type=user_path, metavar="PATH", help="train a stored run or sweep again, from its folder")
    add(
        "-cd",
        "--config-dir",
        type=user_path,
        action="append",
        default=[],
        metavar="DIR",
        help="also look for presets in DIR, as in ./conf",
    )
    add_one("-c", "--cfg", choices=["job", "hydra", "all"], help="only print the run's settings, Hydra's, or both")
    add("-p", "--package", metavar="KEY", help="with --cfg, print only this section or key")
    add("--resolve", action="store_true", help="has no effect, since --cfg always resolves ${...}")
    add_one(
        "-i",
        "--info",
        nargs="?",
        const="all",
        choices=INFO_TOPICS,
        help="only print where each setting comes from",
    )
    add_one("--hydra-help", action="store_true", help="show which of Hydra's own settings work in lm")
    add_one("--version", action="store_true", help="show lm's version")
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

    # A shell can expand a pattern to `--config A B`, `run.resume=A B`, or `run.resume=A run.resume=B`.
    for index, argument in enumerate(argv):
        key, equals, _ = argument.partition("=")
        if key == "--config" or key.lstrip("+") in keys_of(Kind.RUN):
            values = (later.removeprefix(f"{key}=") for later in argv[index if equals else index + 1 :])
            if len(paths := list(takewhile(os.path.exists, values))) > 1:
                one_run(*paths)
    if command.config and (command.config / "sweep.json").is_file():
        command.multirun = True
    elif command.config:
        command.config = one_run(command.config)

    if (command.package or command.resolve) and not command.shows:
        raise UserError("--package and --resolve only change what --cfg prints. Add --cfg job.")
    if command.json and (command.shows or not command.multirun):
        raise UserError(
            "--json prints a sweep's report, so it needs -m, and cannot go with a flag that only prints, such as "
            "--cfg. For a single run's results, use `lm runs --json` afterwards."
        )
    return command


EXAMPLES = """\
common commands:
  python -m lm.train model=auto                           train for two minutes on the built-in speeches
  python -m lm.train model=auto data.path=chat.jsonl      train on your own file, folder, pattern or URL
  python -m lm.train train.epochs=3 optim.lr=0.01         set any key; --cfg job lists them all
  python -m lm.train -m model.ple=false,true seed=0,1,2   compare two settings on three seeds
  python -m lm.train -m plugins=my.py ideas.NAME=false,true seed=auto
                                                          find out whether your own idea helps
  python -m lm.train -m experiment=toggles                run a sweep that is written in a file
  python -m lm.train -m experiment=toggles run.dry=true   only show its plan, and how long it would take
  lm generate RUN --prompt "Once"                         use a trained model; `lm --help` lists more

To resume, repeat the command. Runs that have finished are not trained again.

presets, which you choose as in model=tiny:
"""
HYDRA_HELP = f"""\
lm reads Hydra's overrides, groups and defaults lists, and starts a sweep's jobs through Hydra's launchers.

These work:
  hydra/launcher=NAME            choose basic, joblib, submitit_local, submitit_slurm, or one in conf/hydra/launcher
  hydra.launcher.KEY=VALUE       set up that launcher; --cfg hydra lists its keys
  hydra.sweeper.params.KEY=A,B   sweep over a key, just as KEY=A,B does
  hydra/sweeper=optuna           tune each arm, by searching the keys that are given as interval(A,B)
  hydra.sweeper.n_trials=N       set the number of trials in each arm's search
  ./conf, --config-dir DIR       add your own presets and experiments

{textwrap.fill(f"Any other hydra.* setting only gets a warning, since {INSTEAD_OF_HYDRA} {HYDRAS_FLAGS}", 116)}"""


def printed(command: Command) -> str:
    if command.shows == "version":
        return f"lm {__version__}"
    if command.shows == "hydra-help":
        return HYDRA_HELP
    conf = Conf(command.config_dir)
    if command.shows == "help":
        groups = {group: conf.options(group) for group in conf.groups()}
        groups["experiment"] = sorted(experiment_files(conf))
        parser = flags()
        parser.epilog = EXAMPLES + "\n".join(f"  {group:<11} {', '.join(names)}" for group, names in groups.items())
        return parser.format_help().rstrip()

    sweep = command.preview()
    spec = sweep.specs[0]
    # A stored config's plug-ins are shown, although they have not been run.
    shown = dict.fromkeys(spec.automatic_keys, AUTO) | {key: rule.text for key, rule in spec.by_passes.items()}
    config = overridden(asdict(spec.config), shown | {"plugins": spec.withheld_plugins or spec.config.plugins})
    return _cfg(command, sweep, config) if command.cfg else _info(command.info, conf, sweep, config)


def _yaml(content: Any) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True).removesuffix("...\n").rstrip()


def _cfg(command: Command, sweep: Sweep, config: Any) -> str:
    content = config
    if command.cfg != "job":  # Of Hydra's own config, only the part that has an effect is shown.
        launcher = OmegaConf.to_container(hydra_config(sweep.launcher_overrides).launcher)
        seeds = list(dict.fromkeys(spec.config.seed for spec in sweep.specs))
        axes = sweep.axes | ({"seed": seeds} if len(seeds) > 1 else {})
        content = {
            "hydra": {"launcher": launcher, "sweeper": {"params": axes}},
            **(config if command.cfg == "all" else {}),
        }
    for part in filter(None, (command.package or "").removeprefix("_global_").split(".")):
        if not isinstance(content, dict) or part not in content:
            hint = f"Choose one of {', '.join(content)}." if isinstance(content, dict) and content else "Shorten it."
            raise UserError(f"--package {command.package}: there is no '{part}'. {hint}")
        content = content[part]
    return _yaml(content)


def _info(topic: str, conf: Conf, sweep: Sweep, config: Any) -> str:
    spec = sweep.specs[0]
    by_source: dict[str, list[str]] = {}
    for key, source in spec.sources.items():
        by_source.setdefault(source.name, []).append(key)
    origins = [f"{source}: {', '.join(keys)}" for source, keys in by_source.items()]
    folders = [folder for folder in (*conf.folders, *experiment_folders(conf)) if folder.is_dir()]
    plugins = [*spec.config.plugins, *(f"{name} (from the stored config; not run)" for name in spec.withheld_plugins)]
    sections = {
        "searchpath": ("Folders searched, in this order", [*dict.fromkeys(str(f.absolute()) for f in folders)]),
        "defaults": ("Options", [f"{group}={name}" for group, name in spec.choices.items()]),
        "defaults-tree": ("Where each key was set (the others have their defaults)", origins),
        "plugins": ("Plug-ins", plugins),
        "config": (f"Config of job 1 of {len(sweep.specs)}", _yaml(config).splitlines()),
    }
    shown = [section for name, section in sections.items() if topic in (name, "all")]
    return "\n\n".join(f"{title}:\n" + textwrap.indent("\n".join(lines or ["none"]), "  ") for title, lines in shown)
