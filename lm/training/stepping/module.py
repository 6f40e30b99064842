"""The LightningModule, and the micro-batches that it trains on."""

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lm.data.batches import TrainingBatches
from lm.errors import UserError
from lm.ideas.apply import own_stream, parameter_groups
from lm.model.hooks import Batch
from lm.model.init import stream_seed
from lm.model.transformer import Transformer
from lm.ops import IGNORE
from lm.ops.dropout import seed_noise
from lm.schema import Config
from lm.training.job import Job
from lm.training.optimizers.combined import Combined, WeightAverage, build_optimizer
from lm.training.optimizers.schedule import rate_factor
from lm.training.stepping.objective import MicroBatch, Objective

# A CPU works best on what fits its caches, and a GPU on as much as it can get.
MICRO_BATCH_TOKENS = {"cpu": 4096, "mps": 8192, "cuda": 65536}


def micro_batch_size(config: Config, device: str) -> int:
    largest = config.train.micro_batch_size or max(1, MICRO_BATCH_TOKENS[device] // config.model.context)
    return min(largest, config.train.batch_size // config.hardware.ranks)


def micro_batches_per_step(config: Config, device: str) -> int:
    return math.ceil(config.train.batch_size / config.hardware.ranks / micro_batch_size(config, device))


def micro_batches(
    batches: TrainingBatches, config: Config, device: str, rank: int, start: int, whole: bool = False
) -> Iterator[MicroBatch]:
    """Yield one rank's part of every step from `start` on. Each depends on its step alone, so resuming is exact."""
    ranks = config.hardware.ranks
    parts = micro_batches_per_step(config, device)
    numbers = torch.arange(config.train.batch_size).chunk(ranks)[rank].tensor_split(parts)
    ours = [slice(int(rows[0]), int(rows[-1]) + 1) for rows in numbers]
    for step in itertools.count(start):
        inputs, targets = map(torch.from_numpy, batches.batch(step))
        divisor = max(1, int((targets != IGNORE).sum())) / (ranks * parts)
        if device == "cuda":
            inputs, targets = inputs.pin_memory(), targets.pin_memory()
        for part, rows in enumerate(ours):
            seed = stream_seed(config.seed, "dropout", step, rank, part)
            if whole:
                yield MicroBatch(inputs, targets, divisor, seed, rows)
            else:
                yield MicroBatch(inputs[rows], targets[rows], divisor, seed)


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
        if job.hardware.device == "cpu" and job.config.hardware.ranks == 1:  # where it has been measured to pay
            self.set_sparse(True)

    def set_sparse(self, sparse: bool) -> None:
        """Set whether the tables that are trained by rows get a gradient for the rows of the batch alone."""
        compiled = {part for member in self.model.members for part in member.blocks.modules() if self.job.compile}
        tables = {weight for weight, how in parameter_groups(self.model).items() if how.by_rows}
        for part in self.model.modules():
            if isinstance(part, nn.Embedding) and part.weight in tables and part not in compiled:
                part.sparse = sparse

    def training_step(self, batch: MicroBatch) -> Tensor:
        progress = torch.tensor(self.progress)
        if batch.rows:
            batch = self._edited_by_ideas(batch, progress)
        total, cross_entropy, z_term = self.objective(self.model, batch, progress)
        self.loss_terms.append(torch.stack((cross_entropy, z_term, total - cross_entropy - z_term)).detach())
        return total

    def _edited_by_ideas(self, batch: MicroBatch, progress: Tensor) -> MicroBatch:
        """Every device edits the whole step alike, however it is divided, and then takes its own rows."""
        if self.steps_done not in self._edited:
            seed = stream_seed(self.config.seed, "batch", self.steps_done)
            with own_stream(seed), torch.autocast(batch.inputs.device.type, enabled=False):
                seed_noise(seed, batch.inputs.device)
                whole = self.model.hooks.edited_batch(batch.inputs, batch.targets, progress, self.model.vocab_size)
            self._edited = {self.steps_done: whole}
        whole = self._edited[self.steps_done]
        parts = self.config.hardware.ranks * micro_batches_per_step(self.config, self.job.hardware.device)
        total = whole.weights.sum()
        own = {name: value[batch.rows] for name, value in vars(whole).items()}
        return batch._replace(divisor=total.where(total > 0, 1) / parts, **own)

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

    def scored_weights(self) -> AbstractContextManager[None]:
        """Inside, the model has the weights that are scored and saved, which may not be those that train."""
        if self.steps_done and self.optimizer.with_modes and not self.model.hooks.averaging:
            self._update_average(share=1)
        return self.average.in_the_model()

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
        if self.config.callbacks and self.optimizer.rates != [group["lr"] for group in self.optimizer.param_groups]:
            hint = "Write an @lm.schedule, and name it in optim.schedule."
            raise UserError(f"A callback sets the learning rate, which lm's schedule would overwrite. {hint}")
        factor = rate_factor(self.steps_done, self.job.steps, optim, self.job.own_code.schedule)
        if self.restarted_at:  # the rate had fallen to its end, so it warms up again
            factor *= min(1, (self.steps_done - self.restarted_at + 1) / max(1, optim.warmup))
        self.optimizer.scale_rates(factor)
        self.steps_done += 1


def _gradient_values(weight: Tensor) -> Tensor:
    """Return a view of the gradient's values, each once, to measure and to scale."""
    if weight.grad is None:  # such as an expert that no token went to
        weight.grad = torch.zeros_like(weight)
    if not weight.grad.is_sparse:
        return weight.grad
    weight.grad = weight.grad.coalesce()
    return weight.grad.values()
