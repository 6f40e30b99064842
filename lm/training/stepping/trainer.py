"""Running a job's steps through Lightning's Trainer, and advice for when one fails."""

import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from lm.data.batches import TrainingBatches
from lm.errors import UserError
from lm.plugins.blame import blaming
from lm.training.callbacks import Attachments
from lm.training.job import Job
from lm.training.machine.ranks import Ranks
from lm.training.stepping.module import TrainingModule, micro_batch_size, micro_batches, micro_batches_per_step

OUT_OF_MEMORY = "DefaultCPUAllocator", "out of memory", "bad_alloc"


def run_steps(
    module: TrainingModule,
    batches: TrainingBatches,
    recorder: Callback,
    ranks: Ranks,
    attachments: Attachments | None = None,
    scaler_state: dict[str, Any] | None = None,
) -> None:
    """Train from `module.steps_done` to the job's last step, unless a callback stops it earlier."""
    job = module.job
    device = job.hardware.device
    options: dict[str, Any] = {"callbacks": [recorder], "barebones": True}
    if attachments and (attachments.callbacks or attachments.loggers):
        theirs = attachments.callbacks.values()
        options = {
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
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(lightning|torch)\b")
        trainer = Trainer(
            accelerator=device,
            max_steps=max(job.steps, module.steps_done + 1),  # or it would not start for a validation that is due
            accumulate_grad_batches=micro_batches_per_step(job.config, device),
            use_distributed_sampler=False,
            **_hardware_options(job, ranks, scaler_state),
            **options,
        )
        # So that callbacks and loggers count a resumed run's steps from its start. Lightning has no public way to
        # set these, short of resuming from a checkpoint in its own layout.
        loop = trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = module.steps_done
        loop.on_load_checkpoint({"_batches_that_stepped": module.steps_done})
        whole = bool(module.model.hooks.batch)
        trainer.fit(module, micro_batches(batches, job.config, device, ranks.rank, module.steps_done, whole))


def _hardware_options(job: Job, ranks: Ranks, scaler_state: dict[str, Any] | None) -> dict[str, Any]:
    """Return the Trainer's arguments for the precision and the devices."""
    device = job.hardware.device
    plugins = []
    if job.hardware.precision == "bf16":
        plugins.append(MixedPrecision("bf16-mixed", device))
    if job.hardware.precision == "fp16":
        scaler = torch.amp.GradScaler(device)
        if scaler_state:
            scaler.load_state_dict(scaler_state)
        plugins.append(MixedPrecision("16-mixed", device, scaler))
    if ranks.count == 1:
        return {"devices": 1, "plugins": [LightningEnvironment(), *plugins]}
    cluster = SLURMEnvironment(auto_requeue=False) if ranks.launcher == "srun" else TorchElasticEnvironment()
    return {
        "devices": job.config.hardware.devices,
        "num_nodes": job.config.hardware.nodes,
        "strategy": DDPStrategy(
            gradient_as_bucket_view=True,
            find_unused_parameters=bool(job.own_code.ideas),
            broadcast_buffers=job.model_facts.keeps_state,  # counts are large, and the same everywhere
        ),
        "plugins": [cluster, *plugins],
    }


@contextmanager
def with_advice(job: Job) -> Iterator[None]:
    own = ", ".join(key.removesuffix("._target_") for key in job.own_code.definitions)
    with blaming(f"Your code for {own}", only_own_lines=True) if own else nullcontext():
        try:
            yield
        except Exception as error:
            if advice := _advice(job, error):
                raise UserError(advice) from error
            raise


def _advice(job: Job, error: Exception) -> str | None:
    if isinstance(error, MemoryError) or any(phrase in str(error) for phrase in OUT_OF_MEMORY):
        size = micro_batch_size(job.config, job.hardware.device)
        return (
            f"Out of memory. Lower train.micro_batch_size (now {size}), which keeps the batch as it is, or set "
            "train.recompute=true, or choose a smaller model or context. `lm inspect` estimates the need."
        )
    if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        return f"Compiling failed ({str(error).splitlines()[0]}). Set hardware.compile=false."
    file = traceback.extract_tb(error.__traceback__)[-1].filename
    for section in "callbacks", "loggers":
        if getattr(job.config, section) and f"/{section}/" in file and not isinstance(error, OSError):
            return f"One of the {section} failed: {error} Correct its settings."
    return None
