"""The launcher's settings, which Hydra composes itself."""

from collections.abc import Iterator
from contextlib import contextmanager

from hydra import compose, initialize
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig

from lm.errors import UserError, import_extra

LAUNCHERS = "basic", "joblib", "submitit_local", "submitit_slurm"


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
    except HydraException as error:
        problem = str(error).splitlines()[0]
        raise UserError(f"{problem} Check the hydra.* settings; the launchers are {', '.join(LAUNCHERS)}.") from error
