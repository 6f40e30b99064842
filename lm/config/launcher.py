"""Hydra's own settings. Those of the launcher and the sweeper have an effect, and the others get a warning."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml
from hydra import compose, initialize
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from lm.config.groups import Conf
from lm.console import warn_once
from lm.errors import UserError, require, require_choice
from lm.keys import as_typed

# These are the names of Hydra's launchers, by class.
LAUNCHERS = {
    "BasicLauncher": "basic",
    "JoblibLauncher": "joblib",
    "LocalLauncher": "submitit_local",
    "SlurmLauncher": "submitit_slurm",
}
INSTEAD_OF_HYDRA = (
    "lm manages its own folders, logs and sweeps. Each run goes in <run.root>/<run.name>/, with its config.yaml and "
    "train.log. Use -m for a sweep, --config-dir for more presets, and callbacks= for Lightning's callbacks. Set "
    "environment variables in your shell, or under Slurm in hydra.launcher.setup."
)
SWEEPER = re.compile(r"[+~]*hydra[./]sweeper")
DEFAULT_TRIALS = 20  # as in Hydra
MOST_TRIALS = 1000


def is_hydra_key(override: str) -> bool:
    return override.lstrip("+~").startswith(("hydra.", "hydra/"))


def as_hydra_value(value: Any) -> str:
    """Write the value in the grammar of Hydra's overrides, whose escapes differ from JSON's."""
    if isinstance(value, list):
        return f"[{','.join(map(as_hydra_value, value))}]"
    return QuotedString(value, Quote.double).with_quotes() if isinstance(value, str) else as_typed(value)


def launcher_overrides(overrides: list[str], conf: Conf) -> list[str]:
    """Return the overrides that choose or set up the launcher. Warn of any others, except the sweeper's."""
    kept = []
    for override in overrides:
        key, _, value = override.lstrip("+~").partition("=")
        if re.match(r"hydra[./]launcher(\.|$)", key):
            # Hydra takes a new entry of a mapping, such as additional_parameters, only with a plus.
            is_entry = override.startswith("hydra.") and (key.count(".") > 2 or value.startswith("{"))
            kept.append(f"++{override}" if is_entry else override)
            if key == "hydra/launcher" and value in conf.options(key):
                folders = [f"file://{folder.absolute()}" for folder in conf.own_folders]
                kept.append(f"hydra.searchpath={as_hydra_value(folders)}")
        elif not SWEEPER.match(override):
            warn_once(f"{key} does nothing, since {INSTEAD_OF_HYDRA}")
    return kept


def trials_asked(overrides: list[str]) -> int:
    """Return each arm's number of trials, which is 0 for the basic sweeper."""
    parts = (override.lstrip("+~").partition("=") for override in overrides if SWEEPER.match(override))
    given = {key: value for key, _, value in parts}
    sweeper = given.pop("hydra/sweeper", "") or "basic"
    require_choice("hydra/sweeper", sweeper, ["basic", "optuna"])
    count = given.pop("hydra.sweeper.n_trials", "") if sweeper == "optuna" else ""
    for key, value in given.items():
        if value:
            raise UserError(
                f"lm would ignore {key}. Apart from params, only hydra.sweeper.n_trials has an effect, and only "
                f"with hydra/sweeper=optuna. Leave it out, or add '~{key}' if a file sets it."
            )
    is_valid = not count or (count.isdecimal() and 2 <= int(count) <= MOST_TRIALS)
    require(is_valid, "hydra.sweeper.n_trials", count, f"from 2 to {MOST_TRIALS:,}")
    return int(count or DEFAULT_TRIALS) if sweeper == "optuna" else 0


@contextmanager
def own_hydra() -> Iterator[Any]:
    """Yield a fresh Hydra. If the calling script has initialized its own, that is restored afterwards."""
    shared = GlobalHydra.instance()
    theirs = shared.hydra
    shared.clear()
    try:
        with initialize(None, job_name="lm", version_base="1.3"):
            yield GlobalHydra.instance().hydra
    finally:
        GlobalHydra.instance().hydra = theirs


def hydra_config(overrides: list[str]) -> DictConfig:
    try:
        with own_hydra():
            return compose(overrides=overrides, return_hydra_config=True).hydra
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        problem = str(error).splitlines()[0]
        raise UserError(
            f"{problem.rstrip('.')}. Check the hydra.* settings. The launchers are {', '.join(LAUNCHERS.values())} "
            "and any in conf/hydra/launcher. If joblib or submitit is missing, install lm again with that extra, "
            "as in: pip install './path/to/clone[joblib,submitit]'"
        ) from error


def launcher_kind(hydra: DictConfig) -> str:
    """Return the launcher's name. One of the user's own has the name of the launcher that it builds on."""
    name = hydra.runtime.choices["hydra/launcher"]
    if "_target_" not in hydra.get("launcher", ()):
        raise UserError(f"hydra/launcher={name} has no _target_. Start its file with a line like `defaults: [joblib]`.")
    return LAUNCHERS.get(hydra.launcher._target_.rpartition(".")[2], name)
