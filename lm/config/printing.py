"""The flags that only print: --help, --hydra-help, --version, --cfg and --info."""

import textwrap
from dataclasses import asdict
from typing import Any

import yaml
from omegaconf import OmegaConf

from lm import __version__
from lm.config.command import Command, flags
from lm.config.experiments import experiment_files, experiment_folders
from lm.config.groups import Conf
from lm.config.launcher import HINTS, LOGS, hydra_config
from lm.config.sweep import Sweep
from lm.errors import UserError
from lm.keys import AUTO
from lm.schema import overridden

EXAMPLES = """\
common commands:
  python -m lm.train model=auto                           the best model for two minutes, on the built-in speeches
  python -m lm.train model=auto data.path=chat.jsonl      on your own file, folder, glob or URL
  python -m lm.train train.epochs=3 optim.lr=0.01         change any key; --cfg job lists them
  python -m lm.train -m model.ple=false,true seed=0,1,2   a sweep, ending in a report
  python -m lm.train -m plugins=my.py ideas.NAME=false,true seed=auto
                                                          a verdict on an idea of your own
  python -m lm.train -m experiment=toggles                a named sweep
  python -m lm.train -m experiment=toggles run.dry=true   only its plan, and how long it would take
  lm generate RUN --prompt "Once"                         use a model; `lm --help` has more

Repeat a command to resume it. Whatever has finished is skipped.

groups:
"""
HYDRA_HELP = """\
lm reads Hydra's overrides, groups and defaults lists, and starts a sweep's jobs through Hydra's launchers.

These work:
  hydra/launcher=NAME            basic, joblib, submitit_local, submitit_slurm, or yours in conf/hydra/launcher
  hydra.launcher.KEY=VALUE       that launcher's settings; --cfg hydra lists them
  hydra.sweeper.params.KEY=A,B   an axis, the same as KEY=A,B
  ./conf, --config-dir DIR       your own options and experiments

These do nothing, and get a warning:
"""


def printed(command: Command) -> str:
    if command.shows == "version":
        return f"lm {__version__}"
    if command.shows == "hydra-help":
        hints = {start.rstrip("."): hint for start, hint in HINTS.items()} | {"hydra/job_logging": LOGS}
        return HYDRA_HELP + "\n".join(f"  {key:<21} {hint}" for key, hint in hints.items())
    if command.shows == "help":
        return _help(Conf(command.config_dir))
    return _config(command) if command.shows == "cfg" else _info(command)


def _help(conf: Conf) -> str:
    groups = {group: conf.options(group) for group in conf.groups()} | {"experiment": sorted(experiment_files(conf))}
    parser = flags()
    parser.epilog = EXAMPLES + "\n".join(f"  {group:<11} {', '.join(names)}" for group, names in groups.items())
    return parser.format_help().rstrip()


def _yaml(content: Any) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True).removesuffix("...\n").rstrip()


def _job(sweep: Sweep) -> dict[str, Any]:
    """The first run's config. What a stored config names is shown, although it has not been run."""
    spec = sweep.specs[0]
    shown = dict.fromkeys(spec.automatic_keys, AUTO) | {key: rule.text for key, rule in spec.by_passes.items()}
    return overridden(asdict(spec.config), shown | {"plugins": spec.withheld_plugins or spec.config.plugins})


def _hydra(sweep: Sweep) -> dict[str, Any]:
    """The part of Hydra's own config that has an effect."""
    launcher = hydra_config(sweep.launcher_overrides).launcher
    seeds = list(dict.fromkeys(spec.config.seed for spec in sweep.specs))
    axes = sweep.axes | ({"seed": seeds} if len(seeds) > 1 else {})
    return {"launcher": OmegaConf.to_container(launcher), "sweeper": {"params": axes}}


def _config(command: Command) -> str:
    sweep = command.preview()
    content: Any = {} if command.cfg == "job" else {"hydra": _hydra(sweep)}
    content |= {} if command.cfg == "hydra" else _job(sweep)
    for part in filter(None, (command.package or "").removeprefix("_global_").split(".")):
        if not isinstance(content, dict) or part not in content:
            hint = f"Choose one of {', '.join(content)}." if isinstance(content, dict) and content else "Shorten it."
            raise UserError(f"--package {command.package}: there is no '{part}'. {hint}")
        content = content[part]
    return _yaml(content)


def _info(command: Command) -> str:
    sweep = command.preview()
    conf = Conf(command.config_dir)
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
        "defaults-tree": ("What set which keys; the others are at their defaults", origins),
        "plugins": ("Plug-ins", plugins),
        "config": (f"Config of job 1 of {len(sweep.specs)}", _yaml(_job(sweep)).splitlines()),
    }
    shown = [section for topic, section in sections.items() if command.info in (topic, "all")]
    return "\n\n".join(f"{title}:\n" + textwrap.indent("\n".join(lines or ["none"]), "  ") for title, lines in shown)
