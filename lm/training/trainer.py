"""Lightning's Trainer, set up to do the stepping and nothing else."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from lm.data.batches import TrainingBatches
from lm.training.module import TrainingModule, micro_batches, micro_batches_per_step
from lm.training.ranks import Ranks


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
    device = module.hardware.device
    if module.hardware.precision == "bf16":
        plugins.append(MixedPrecision("bf16-mixed", device))
    if module.hardware.precision == "fp16":
        plugins.append(MixedPrecision("16-mixed", device, torch.amp.GradScaler(device)))
        if scaler_state:
            plugins[-1].load_state_dict(scaler_state)
    return plugins


def run_steps(
    module: TrainingModule,
    batches: TrainingBatches,
    callbacks: list[Callback],
    ranks: Ranks,
    scaler_state: dict[str, Any] | None = None,
) -> None:
    """Train from `module.steps_done` to `module.steps`."""
    config, device = module.config, module.hardware.device
    with _quiet():
        trainer = Trainer(
            accelerator=device,
            devices=config.hardware.devices if ranks.count > 1 else 1,
            num_nodes=config.hardware.nodes if ranks.count > 1 else 1,
            strategy=DDPStrategy(gradient_as_bucket_view=True) if ranks.count > 1 else "auto",
            plugins=_plugins(module, ranks, scaler_state),
            max_steps=module.steps - module.steps_done,
            accumulate_grad_batches=micro_batches_per_step(config, device),
            callbacks=callbacks,
            barebones=True,
            use_distributed_sampler=False,
        )
        trainer.fit(module, micro_batches(batches, config, device, ranks.rank, module.steps_done))
