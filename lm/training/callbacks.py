"""The user's Lightning callbacks and loggers. lm validates and saves by itself, so it also calls those hooks."""

import functools
import inspect
import itertools
import pkgutil
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.utilities.model_helpers import is_overridden

from lm.errors import UserError, import_extra
from lm.plugins.loading import blaming
from lm.privacy import shareable, with_credentials
from lm.storage import metrics
from lm.training.job import Job

KINDS = {"callbacks": Callback, "loggers": Logger}
SCORE_FOR_CALLBACKS = "val/score"  # val/bpb_trained where there is one, and else val/bpb
ON_ALL_TOKENS = metrics.VAL_BPB, metrics.VAL_LOSS, metrics.VAL_PERPLEXITY
HYDRAS_KEYS = "_target_", "_args_", "_partial_", "_convert_"
NEVER_CALLED = "on_validation_batch_start", "on_validation_batch_end"
# These depend on Lightning's epochs or loaders, or change what a step is.
REFUSED = {
    callbacks.StochasticWeightAveraging: "Use lightning.pytorch.callbacks.WeightAveraging.",
    callbacks.GradientAccumulationScheduler: "Use train.batch_size and train.micro_batch_size.",
    callbacks.BatchSizeFinder: "Use `lm inspect` to estimate the memory that a batch needs.",
    callbacks.LearningRateFinder: "Use optim.lr=auto.",
    callbacks.ProgressBar: "Leave it out, since lm shows its own progress.",
}


class Attachments(Callback):
    """The user's callbacks and loggers. Lightning calls this first, so that it can restore their state in time."""

    def __init__(self, job: Job, saved: dict[str, Any] | None) -> None:
        self.job = job
        self.saved = saved
        self.callbacks = {name: _maker(job, "callbacks", name)() for name in job.config.callbacks}
        self.loggers = [_maker(job, "loggers", name)() for name in job.config.loggers]
        self.ours: set[str] = set()  # the metrics that lm logs

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        for logger in self.loggers:
            logger.log_hyperparams(shareable(self.job.settings))
        if saved := self.saved:
            for name in self.callbacks.keys() & saved["callbacks"].keys():
                self.callbacks[name].load_state_dict(saved["callbacks"][name])
                self.callbacks[name].on_load_checkpoint(trainer, module, saved)
        self.saved = None

    def checkpoint(self, module: LightningModule) -> dict[str, Any]:
        saved: dict[str, Any] = {"callbacks": {name: part.state_dict() for name, part in self.callbacks.items()}}
        for callback in self.callbacks.values():
            if is_overridden("on_save_checkpoint", callback):
                saved.setdefault("state_dict", module.state_dict())
                callback.on_save_checkpoint(module.trainer, module, saved)
        return saved

    def share(self, module: LightningModule, row: Mapping[str, float], *hooks: str) -> dict[str, float]:
        """Show lm's metrics to the callbacks, call these hooks of theirs, and return what they have logged."""
        logged = module.trainer.callback_metrics
        self.ours |= row.keys()
        logged |= {name: torch.tensor(value, dtype=torch.float64) for name, value in row.items()}
        for hook, callback in itertools.product(hooks, self.callbacks.values()):
            getattr(callback, hook)(module.trainer, module)
        return {name: float(value) for name, value in module.trainer.callback_metrics.items() if name not in self.ours}


def check_attachments(job: Job) -> list[str]:
    """Refuse what would fail in the job, and return warnings. No logger is made, as that may start a remote run."""
    for name in job.config.loggers:
        _maker(job, "loggers", name)
    warnings = []
    for name in job.config.callbacks:
        callback = _maker(job, "callbacks", name)()
        for kind, hint in REFUSED.items():
            if isinstance(callback, kind):
                raise UserError(f"callbacks.{name} is a {kind.__name__}, which cannot work in lm. {hint}")
        if unused := [hook for hook in NEVER_CALLED if is_overridden(hook, callback)]:
            warnings.append(f"callbacks.{name}: lm never calls {' or '.join(unused)}. Use on_validation_end.")
        masks = job.config.loss.ignore_roles or job.config.loss.ignore_symbols
        if masks and (watched := getattr(callback, "monitor", None)) in ON_ALL_TOKENS:
            warnings.append(
                f"callbacks.{name} watches {watched}, which also scores the masked tokens and so gets worse as the "
                f"model learns. Set callbacks.{name}.monitor={SCORE_FOR_CALLBACKS}."
            )
        if is_overridden("on_train_epoch_end", callback) and f"callbacks.{name}._target_" in job.own_code.targets:
            warnings.append(f"callbacks.{name}: a run is one epoch, so on_train_epoch_end is called only once.")
    return warnings


def _maker(job: Job, section: str, name: str) -> Any:
    """Check the settings of a callback or logger, and return a function that makes it."""
    key = f"{section}.{name}"
    entry = getattr(job.config, section)[name]
    kind = KINDS[section]
    make = _instantiate(job, key, {**entry, "_partial_": True})
    if inspect.isclass(make.func) and not issubclass(make.func, kind):
        raise UserError(f"{key}._target_ is not a {kind.__name__}. Derive it from {kind.__module__}.{kind.__name__}.")
    if make.func is TensorBoardLogger:
        import_extra("tensorboard", "tensorboard")
    signature = inspect.signature(make.func)
    # Left alone, ModelCheckpoint would write its last.ckpt over ours.
    for argument, folder in {"save_dir": job.folder.path, "dirpath": job.folder.path / "lightning_checkpoints"}.items():
        if argument in signature.parameters and entry.get(argument) is None:
            make.keywords[argument] = str(folder)
    try:
        signature.bind(*make.args, **make.keywords)
    except TypeError as error:
        raise UserError(f"{key}: {error}. Its arguments are {', '.join(signature.parameters) or 'none'}.") from None
    return blaming(key)(make)


def _instantiate(job: Job, key: str, value: Any) -> Any:
    """Make the objects that a setting names by `_target_` as Hydra would, but with the job's copy of any own code."""
    if isinstance(value, list | tuple):
        return [_instantiate(job, f"{key}.{index}", item) for index, item in enumerate(value)]
    if not isinstance(value, Mapping):
        return with_credentials(value)
    given = {name: _instantiate(job, f"{key}.{name}", item) for name, item in value.items()}
    if "_target_" not in given:
        return given
    own = job.own_code.targets.get(f"{key}._target_")
    named = {name: item for name, item in given.items() if name not in HYDRAS_KEYS}
    try:
        target = own.function if own else pkgutil.resolve_name(given["_target_"])
        make = functools.partial(target, *given.get("_args_", ()), **named)
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise UserError(
            f"{key}._target_={given['_target_']} cannot be found, or is not a class ({error}). Write it as "
            "module.Class. If its file is in another folder, add plugins=FILE."
        ) from None
    return make if given.get("_partial_") else blaming(key)(make)()
