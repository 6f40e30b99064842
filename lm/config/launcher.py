"""The launcher's settings, which Hydra composes itself."""

from collections.abc import Iterator
from contextlib import contextmanager

import yaml
from hydra import compose, initialize
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from lm.errors import UserError, import_extra

# By the name of its class.
LAUNCHERS = {
    "BasicLauncher": "basic",
    "JoblibLauncher": "joblib",
    "LocalLauncher": "submitit_local",
    "SlurmLauncher": "submitit_slurm",
}


@contextmanager
def own_hydra() -> Iterator[None]:
    """The calling script may have a Hydra of its own, and gets it back."""
    shared = GlobalHydra.instance()
    theirs = shared.hydra
    shared.clear()
    try:
        with initialize(None, job_name="lm", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = theirs


def hydra_config(words: list[str]) -> DictConfig:
    for extra in "joblib", "submitit":
        if any(word.lstrip("+").startswith(f"hydra/launcher={extra}") for word in words):
            import_extra(f"hydra_plugins.hydra_{extra}_launcher", extra)
    try:
        with own_hydra():
            return compose(overrides=words, return_hydra_config=True).hydra
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        problem = str(error).splitlines()[0]
        known = f"{', '.join(LAUNCHERS.values())} and yours in conf/hydra/launcher"
        raise UserError(f"{problem} Check the hydra.* settings; the launchers are {known}.") from error


def launcher_kind(hydra: DictConfig) -> str:
    """The user's own launcher counts as the one that it builds on."""
    name = hydra.runtime.choices["hydra/launcher"]
    if "_target_" not in hydra.get("launcher", ()):
        raise UserError(f"hydra/launcher={name} has no _target_. Begin its file with such as `defaults: [joblib]`.")
    return LAUNCHERS.get(hydra.launcher._target_.rpartition(".")[2], name)
