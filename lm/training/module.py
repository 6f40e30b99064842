"""The LightningModule, the micro-batches that it trains on, and the Trainer that runs its steps."""

import functools
import itertools
import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from lm.data.batches import TrainingBatches
from lm.errors import UserError
from lm.ideas.apply import own_stream, parameter_groups
from lm.model.hooks import Batch
from lm.model.init import stream_seed
from lm.model.published import PublishedModel
from lm.model.transformer import Transformer
from lm.ops import IGNORE
from lm.ops.dropout import seed_noise
from lm.plugins.loading import blaming
from lm.training.callbacks import Attachments
from lm.training.hardware import Ranks
from lm.training.job import Job
from lm.training.objective import MicroBatch, Objective
from lm.training.optimizers import Combined, WeightAverage, build_optimizer, rate_factor


def micro_batches(batches: TrainingBatches, job: Job, rank: int, start: int) -> Iterator[MicroBatch]:
    """Yield one rank's part of every step from `start` on. Each depends on its step alone, so resuming is exact."""
    config = job.config
    ranks = config.hardware.ranks
    parts = job.micro_batches_per_step
    numbers = torch.arange(config.train.batch_size).chunk(ranks)[rank].tensor_split(parts)
    ours = [slice(int(rows[0]), int(rows[-1]) + 1) for rows in numbers]
    for step in itertools.count(start):
        inputs, targets = map(torch.from_numpy, batches.batch(step))
        divisor = max(1, int((targets != IGNORE).sum())) / (ranks * parts)
        if job.device == "cuda":
            inputs, targets = inputs.pin_memory(), targets.pin_memory()
        for part, rows in enumerate(ours):
            yield MicroBatch(inputs, targets, divisor, stream_seed(config.seed, "dropout", step, rank, part), rows)


class TrainingModule(LightningModule):
    """Trains a model on its objective, and updates it from the gradients."""

    def __init__(self, model: Transformer, job: Job) -> None:
        super().__init__()
        self.model = model.train()
        self.job = job
        self.config = job.config
        self.steps_done = 0
        self.restarted_at = 0  # the step from which a finished run was extended
        self.optimizer_state: dict[str, Any] | None = None  # from a checkpoint, until the model is on its device
        self.loss_terms: list[Tensor] = []  # each micro-batch's cross-entropy, z term and any extra, for the logger
        self.average = WeightAverage(model)
        self._edited: dict[int, Batch] = {}  # by step; only the latest
        self.objective = Objective(job)
        self.grad_norm = torch.zeros(())
        if isinstance(model, PublishedModel) and job.config.train.recompute:
            model.network.activation_checkpointing_enable()
        if job.device == "cpu" and job.config.hardware.ranks == 1:  # Only there has it been measured to be faster.
            self.set_sparse(True)

    def set_sparse(self, sparse: bool) -> None:
        """Set whether the tables that RowAdagrad trains get sparse gradients."""
        compiled = {part for member in self.model.members for part in member.blocks.modules() if self.job.compile}
        tables = {weight for weight, how in parameter_groups(self.model).items() if how.by_rows}
        for part in self.model.modules():
            if isinstance(part, nn.Embedding) and part.weight in tables and part not in compiled:
                part.sparse = sparse

    def training_step(self, batch: MicroBatch) -> Tensor:
        progress = torch.tensor(self.progress)
        if self.model.hooks.batch:
            batch = self._edited_by_ideas(batch, progress)
        total, cross_entropy, z_term = self.objective(self.model, batch, progress)
        self.loss_terms.append(torch.stack((cross_entropy, z_term, total - cross_entropy - z_term)).detach())
        return total

    def _edited_by_ideas(self, batch: MicroBatch, progress: Tensor) -> MicroBatch:
        """Every device edits the whole step's batch in the same way, however that is divided."""
        if self.steps_done not in self._edited:
            seed = stream_seed(self.config.seed, "batch", self.steps_done)
            with own_stream(seed), torch.autocast(batch.inputs.device.type, enabled=False):
                seed_noise(seed, batch.inputs.device)
                whole = self.model.hooks.edited_batch(batch.inputs, batch.targets, progress, self.model.vocab_size)
            self._edited = {self.steps_done: whole}
        whole = self._edited[self.steps_done]
        parts = self.config.hardware.ranks * self.job.micro_batches_per_step
        total = whole.weights.sum()
        return batch._replace(divisor=total.where(total > 0, 1) / parts, **vars(whole))

    @functools.cached_property
    def optimizer(self) -> Combined:
        optimizer = build_optimizer(self.model, self.config.optim, self.job.hardware, self.job.own_code.optimizer)
        if self.model.hooks.averaging:
            optimizer.register_step_post_hook(
                lambda *_: self._update_average(self.model.hooks.share(self.steps_done, self.progress))
            )
        return optimizer

    def _update_average(self, share: float) -> None:
        with self.optimizer.in_eval_mode():
            self.average.update(share)

    @contextmanager
    def scored_weights(self) -> Iterator[None]:
        """Inside, the model has the weights that are scored and saved, which may not be those that train."""
        if self.steps_done and self.optimizer.with_modes and not self.model.hooks.averaging:
            self._update_average(share=1)
        self.average.swap()
        try:
            yield
        finally:
            self.average.swap()

    @property
    def progress(self) -> float:
        return self.steps_done / self.job.steps

    def configure_optimizers(self) -> Combined:
        if self.optimizer_state:
            self.optimizer.load_state_dict(self.optimizer_state)
            self.optimizer_state = None
        return self.optimizer

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """The gradients are whole here: accumulated, averaged over devices, and free of fp16's scale."""
        optim = self.config.optim
        gradients = [_gradient_values(weight) for weight in self.optimizer.weights]
        self.grad_norm = torch.nn.utils.get_total_norm(gradients)
        if optim.clip:
            torch._foreach_mul_(gradients, (optim.clip / (self.grad_norm + 1e-6)).clamp(max=1))
        if self.config.callbacks and self.optimizer.rates != self.optimizer.scheduled_rates:
            hint = "Write an @lm.schedule, and name it in optim.schedule."
            raise UserError(f"A callback sets the learning rate, which lm's schedule would overwrite. {hint}")
        factor = rate_factor(self.steps_done, self.job.steps, optim, self.job.own_code.schedule)
        if self.restarted_at:  # The learning rate had decayed, so it warms up again.
            factor *= min(1, (self.steps_done - self.restarted_at + 1) / max(1, optim.warmup))
        self.optimizer.scale_rates(0 if self.config.train.frozen else factor)
        self.steps_done += 1


def _gradient_values(weight: Tensor) -> Tensor:
    """Return a view of the gradient's values, for clipping. A sparse gradient's repeated rows are added up first."""
    if weight.grad is None:  # An example is an expert that no token went to.
        weight.grad = torch.zeros_like(weight)
    if not weight.grad.is_sparse:
        return weight.grad
    weight.grad = weight.grad.coalesce()
    return weight.grad.values()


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
    plugins: list[Any] = [LightningEnvironment()]
    if ranks.count > 1:
        plugins = [SLURMEnvironment(auto_requeue=False) if ranks.launcher == "srun" else TorchElasticEnvironment()]
        options |= {"devices": job.config.hardware.devices, "num_nodes": job.config.hardware.nodes}
        options["strategy"] = DDPStrategy(
            gradient_as_bucket_view=True,
            find_unused_parameters=bool(job.own_code.ideas),
            broadcast_buffers=job.model_facts.keeps_state,  # N-gram counts are large, and the same on every rank.
        )
    if job.hardware.precision == "bf16":
        plugins.append(MixedPrecision("bf16-mixed", job.device))
    if job.hardware.precision == "fp16":
        scaler = torch.amp.GradScaler(job.device)
        if scaler_state:
            scaler.load_state_dict(scaler_state)
        plugins.append(MixedPrecision("16-mixed", job.device, scaler))
    options.setdefault("devices", 1)
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(lightning|torch)\b")
        trainer = Trainer(
            accelerator=job.device,
            plugins=plugins,
            max_steps=max(job.steps, module.steps_done + 1),  # It must start even if only a validation is left.
            accumulate_grad_batches=job.micro_batches_per_step,
            use_distributed_sampler=False,
            **options,
        )
        # Callbacks and loggers must count a resumed run's steps from its start. Lightning has no public way to
        # set these, short of resuming from a checkpoint in its own layout.
        loop = trainer.fit_loop.epoch_loop
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = module.steps_done
        loop.on_load_checkpoint({"_batches_that_stepped": module.steps_done})
        trainer.fit(module, micro_batches(batches, job, ranks.rank, module.steps_done))


@contextmanager
def explaining_failures(job: Job) -> Iterator[None]:
    """Turn the failures of training that the user can fix into messages that say how."""
    own = ", ".join(key.removesuffix("._target_") for key in job.own_code.definitions)
    with blaming(f"Your code for {own}", only_own_lines=True) if own else nullcontext():
        try:
            yield
        except Exception as error:
            if isinstance(error, MemoryError) or any(phrase in str(error) for phrase in OUT_OF_MEMORY):
                size = job.micro_batch_size
                raise UserError(
                    f"Out of memory. Lower train.micro_batch_size (now {size}) or set train.recompute=true, and the "
                    "run will resume with the same batches. Or choose a smaller model or context. `lm inspect` "
                    "estimates the memory that a run needs."
                ) from error
            if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                raise UserError(
                    f"Compiling failed ({str(error).splitlines()[0]}). Set hardware.compile=false."
                ) from error
            file = traceback.extract_tb(error.__traceback__)[-1].filename
            for section in "callbacks", "loggers":
                if getattr(job.config, section) and f"/{section}/" in file and not isinstance(error, OSError):
                    raise UserError(f"One of the {section} failed: {error} Correct its settings.") from error
            raise
