"""The LightningModule, and the micro-batches that it trains on."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lm.data.batches import TrainingBatches
from lm.errors import UserError
from lm.ideas.apply import own_stream
from lm.model.context import Context
from lm.model.hooks import Batch, Chunk
from lm.model.init import stream_seed
from lm.model.transformer import BlockOutput, Transformer, call_block
from lm.ops import IGNORE
from lm.ops.dropout import random_state, random_states, replaying, seed_noise
from lm.ops.loss import chunk_kernel, chunked_loss, edited_loss
from lm.schema import Config
from lm.training.job import Job
from lm.training.optimizers.average import WeightAverage
from lm.training.optimizers.combined import Combined, build_optimizer
from lm.training.optimizers.schedule import rate_factor

# A CPU works best on what fits its caches, and a GPU on as much as it can get.
MICRO_BATCH_TOKENS = {"cpu": 4096, "mps": 8192, "cuda": 65536}
LOSS_CHUNK_TOKENS = {"cpu": 512, "mps": 2048, "cuda": 8192}
SHAPES_PER_MODEL = 64
Rows = tuple[Tensor, Tensor, Tensor | None, float | Tensor]  # inputs, targets, shares and divisor


class MicroBatch(NamedTuple):
    """The rows that one device trains on at a time."""

    inputs: Tensor
    targets: Tensor
    divisor: float  # makes the average over micro-batches and devices the mean over the step's targets
    dropout_seed: int
    rows: slice | None = None  # where ideas edit the batch, it has all the step's rows, and these are its own


def micro_batch_size(config: Config, device: str) -> int:
    largest = config.train.micro_batch_size or max(1, MICRO_BATCH_TOKENS[device] // config.model.context)
    return min(largest, config.train.batch_size // config.hardware.ranks)


def micro_batches_per_step(config: Config, device: str) -> int:
    return -(-config.train.batch_size // config.hardware.ranks // micro_batch_size(config, device))


def micro_batches(
    batches: TrainingBatches, config: Config, device: str, rank: int, start: int, whole: bool = False
) -> Iterator[MicroBatch]:
    """One rank's part of every step from `start` on. Each depends on its step alone, so resuming is exact."""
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
    """A model's loss, and its update from the gradients."""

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
        self.adds_loss = False
        self.grad_norm = torch.zeros(())
        self.run_block: Callable[..., BlockOutput] = call_block
        self.loss_kernel = chunk_kernel
        if job.hardware.device == "cpu" and job.config.hardware.ranks == 1:  # where it has been measured to pay
            self.set_sparse(True)
        if job.compile:
            self._compile(whole=not job.own_code.ideas)
        if job.config.train.recompute and not job.model_facts.keeps_state:
            self.run_block = functools.partial(_recomputed, self.run_block)

    def set_sparse(self, sparse: bool) -> None:
        """Whether the tables that are trained by rows get a gradient for the rows of the batch alone."""
        compiled = {part for member in self.model.members for part in member.blocks.modules() if self.job.compile}
        for name, part in self.model.named_modules():
            treatment = self.model.additions.treatments.get(f"{name}.weight")
            if isinstance(part, nn.Embedding) and treatment and treatment.by_rows and part not in compiled:
                part.sparse = sparse

    def _compile(self, whole: bool) -> None:
        """One block, whose code serves every layer. An idea may make layers unlike, or do what cannot be compiled."""
        # torch counts the shapes of all the models in a process against one limit, and timing puts many arms in one.
        torch._dynamo.config.recompile_limit += SHAPES_PER_MODEL
        torch._dynamo.config.accumulated_recompile_limit += SHAPES_PER_MODEL
        eager_noise: dict[str, Any] = {"fallback_random": True}
        dynamic = False if whole else None
        self.run_block = torch.compile(call_block, dynamic=dynamic, fullgraph=whole, options=eager_noise)
        self.loss_kernel = torch.compile(chunk_kernel, dynamic=False, fullgraph=True)

    def training_step(self, batch: MicroBatch) -> Tensor:
        progress = torch.tensor(self.progress)
        rows = self._rows_of(batch, progress)
        seeds = [batch.dropout_seed, *(stream_seed(batch.dropout_seed, n) for n in range(len(self.model.others)))]
        losses = [
            self._loss(member, rows, progress, seed) for member, seed in zip(self.model.members, seeds, strict=True)
        ]
        total, cross_entropy, z_term = torch.stack(losses).mean(0)
        self.loss_terms.append(torch.stack((cross_entropy, z_term, total - cross_entropy - z_term)).detach())
        return total

    def _loss(self, model: Transformer, rows: Rows, progress: Tensor, seed: int) -> Tensor:
        """One member's total, cross-entropy and z term."""
        inputs, targets, shares, divisor = rows
        extra: list[Tensor] = []
        stream = self._seed(seed, inputs.device)
        hidden = model(inputs, run_block=self.run_block, losses=extra, dropout_stream=stream, progress=progress)
        common: dict[str, Any] = {
            "z_loss": self.config.loss.z_loss,
            "chunk_tokens": self.config.loss.chunk_tokens or LOSS_CHUNK_TOKENS[self.job.hardware.device],
            "divisor": divisor,
            "shares": shares,
        }
        if model.hooks.loss:
            edit = functools.partial(_edited_losses, model, Context.of(inputs, progress))
            loss = edited_loss(hidden, model.logits, targets, edit, **common)
        elif (matrix := model.head_matrix) is None:
            weights = self.optimizer.weights
            loss = chunked_loss(hidden, model.logits, targets, kernel=self.loss_kernel, weights=weights, **common)
        else:
            sampled = self.config.loss.sampled_tokens
            loss = chunked_loss(hidden, matrix, targets, kernel=self.loss_kernel, sampled_tokens=sampled, **common)
        self.adds_loss |= bool(extra or model.hooks.loss)
        return torch.stack((sum(extra, loss.total), loss.cross_entropy, loss.z_term))

    def _rows_of(self, batch: MicroBatch, progress: Tensor) -> Rows:
        """Every device edits the whole step alike, however it is divided."""
        if batch.rows is None:
            return batch.inputs, batch.targets, None, batch.divisor
        if self.steps_done not in self._edited:
            seed = stream_seed(self.config.seed, "batch", self.steps_done)
            with own_stream(seed), torch.autocast(batch.inputs.device.type, enabled=False):
                seed_noise(seed, batch.inputs.device)
                whole = self.model.hooks.edited_batch(batch.inputs, batch.targets, progress, self.model.vocab_size)
            self._edited = {self.steps_done: whole}
        whole = self._edited[self.steps_done]
        parts = self.config.hardware.ranks * micro_batches_per_step(self.config, self.job.hardware.device)
        total = whole.weights.sum()
        divisor = total.where(total > 0, 1) / parts
        return whole.inputs[batch.rows], whole.targets[batch.rows], whole.weights[batch.rows], divisor

    def _seed(self, seed: int, device: torch.device) -> Tensor | None:
        """Where ideas draw random numbers they get a stream of their own, and lm's is returned."""
        seed_noise(seed, device)
        if not self.job.model_facts.draws:
            return None
        ours = random_state(device)
        seed_noise(stream_seed(seed, "ideas"), device)
        return ours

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
            cure = "Write an @lm.schedule, and name it in optim.schedule."
            raise UserError(f"A callback sets the learning rate, which lm's schedule would overwrite. {cure}")
        factor = rate_factor(self.steps_done, self.job.steps, optim, self.job.own_code.schedule)
        if self.restarted_at:  # the rate had fallen to its end, so it warms up again
            factor *= min(1, (self.steps_done - self.restarted_at + 1) / max(1, optim.warmup))
        self.optimizer.scale_rates(factor)
        self.steps_done += 1


def _recomputed(run_block: Callable[..., BlockOutput], block: nn.Module, x: Tensor, context: Context) -> BlockOutput:
    """With the same random numbers the second time. torch would see to that itself, but not on MPS."""
    contexts = nullcontext(), replaying(random_states(x.device))
    return checkpoint(
        run_block, block, x, context, use_reentrant=False, preserve_rng_state=False, context_fn=lambda: contexts
    )


def _gradient_values(weight: Tensor) -> Tensor:
    """Its gradient's own numbers, each once, to measure and to scale."""
    if weight.grad is None:  # such as an expert that no token went to
        weight.grad = torch.zeros_like(weight)
    if not weight.grad.is_sparse:
        return weight.grad
    weight.grad = weight.grad.coalesce()
    return weight.grad.values()


def _edited_losses(model: Transformer, context: Context, logits: Tensor, targets: Tensor, losses: Tensor) -> Tensor:
    return model.hooks.edited_losses(Chunk(logits, targets, losses), context)
