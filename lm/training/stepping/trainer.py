"""Lightning's Trainer, set up to do the stepping and nothing else."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from lm.data.batches import TrainingBatches
from lm.training.callbacks import Attachments
from lm.training.machine.ranks import Ranks
from lm.training.stepping.module import TrainingModule, micro_batches, micro_batches_per_step


@contextmanager
def _quiet() -> Iterator[None]:
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(lightning|torch)\b")
        yield


def _plugins(module: TrainingModule, ranks: Ranks, scaler_state: dict[str, Any] | None) -> list[Any]:
    if ranks.count == 1:
        plugins: list[Any] = [LightningEnvironment()]
    else:
        plugins = [SLURMEnvironment(auto_requeue=False) if ranks.launcher == "srun" else TorchElasticEnvironment()]
    device, precision = module.job.hardware.device, module.job.hardware.precision
    if precision == "bf16":
        plugins.append(MixedPrecision("bf16-mixed", device))
    if precision == "fp16":
        plugins.append(MixedPrecision("16-mixed", device, torch.amp.GradScaler(device)))
        if scaler_state:
            plugins[-1].load_state_dict(scaler_state)
    return plugins


def run_steps(
    module: TrainingModule,
    batches: TrainingBatches,
    recorder: Callback,
    ranks: Ranks,
    attachments: Attachments | None = None,
    scaler_state: dict[str, Any] | None = None,
) -> None:
    """Train from `module.steps_done` to the job's last step, unless a callback stops it earlier."""
    job, config, device = module.job, module.config, module.job.hardware.device
    ddp = {"gradient_as_bucket_view": True, "find_unused_parameters": bool(job.own_code.ideas)}
    with _quiet():
        trainer = Trainer(
            accelerator=device,
            devices=config.hardware.devices if ranks.count > 1 else 1,
            num_nodes=config.hardware.nodes if ranks.count > 1 else 1,
            strategy=DDPStrategy(**ddp) if ranks.count > 1 else "auto",  # type: ignore[arg-type]
            plugins=_plugins(module, ranks, scaler_state),
            max_steps=job.steps,
            accumulate_grad_batches=micro_batches_per_step(config, device),
            use_distributed_sampler=False,
            **_watching(recorder, attachments),
        )
        # So that callbacks and loggers count a resumed run's steps from its start.
        loop = trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = module.steps_done
        loop.on_load_checkpoint({"_batches_that_stepped": module.steps_done})
        trainer.fit(module, micro_batches(batches, config, device, ranks.rank, module.steps_done))


def _watching(recorder: Callback, attachments: Attachments | None) -> dict[str, Any]:
    if not attachments or not (attachments.callbacks or attachments.loggers):
        return {"callbacks": [recorder], "barebones": True}
    theirs, job = list(attachments.callbacks.values()), attachments.job
    return {
        "callbacks": [attachments, *theirs, recorder],
        "logger": attachments.loggers or False,
        "default_root_dir": job.folder.path,
        "log_every_n_steps": job.config.train.log_every,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in theirs),
        "enable_model_summary": False,
        "enable_progress_bar": False,
        # From these, callbacks learn that validation comes by steps and not by epochs.
        "val_check_interval": job.eval_every,
        "check_val_every_n_epoch": None,
    }
