"""The LightningModule, and the micro-batches that it trains on."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lm.config.schema import Config
from lm.data.batches import TrainingBatches
from lm.model.blocks import Block
from lm.model.init import stream_seed
from lm.model.transformer import Transformer
from lm.ops import IGNORE
from lm.ops.loss import chunk_kernel, chunked_loss
from lm.training.hardware import Hardware
from lm.training.optimizers import Combined, build_optimizer, rate_factor

# A CPU works best on what fits its caches, and a GPU on as much as it can get.
MICRO_BATCH_TOKENS = {"cpu": 4096, "mps": 8192, "cuda": 65536}
LOSS_CHUNK_TOKENS = {"cpu": 512, "mps": 2048, "cuda": 8192}


class MicroBatch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    divisor: float  # makes the average over micro-batches and devices the mean over the step's targets
    dropout_seed: int


def micro_batch_size(config: Config, device: str) -> int:
    largest = config.train.micro_batch_size or max(1, MICRO_BATCH_TOKENS[device] // config.model.context)
    return min(largest, config.train.batch_size // config.hardware.ranks)


def micro_batches_per_step(config: Config, device: str) -> int:
    return -(-config.train.batch_size // config.hardware.ranks // micro_batch_size(config, device))


def micro_batches(batches: TrainingBatches, config: Config, device: str, rank: int, start: int) -> Iterator[MicroBatch]:
    """One rank's part of every step from `start` on. Each depends on its step alone, so resuming is exact."""
    ranks, parts = config.hardware.ranks, micro_batches_per_step(config, device)
    for step in itertools.count(start):
        inputs, targets = map(torch.from_numpy, batches.batch(step))
        divisor = max(1, int((targets != IGNORE).sum())) / (ranks * parts)
        if device == "cuda":
            inputs, targets = inputs.pin_memory(), targets.pin_memory()
        ours = [rows.chunk(ranks)[rank].tensor_split(parts) for rows in (inputs, targets)]
        for part, rows in enumerate(zip(*ours, strict=True)):
            yield MicroBatch(rows[0], rows[1], divisor, stream_seed(config.seed, "dropout", step, rank, part))


def _run_block(block: Block, *inputs: Any) -> Tensor:
    return block(*inputs)


class TrainingModule(LightningModule):
    def __init__(self, model: Transformer, config: Config, hardware: Hardware, steps: int, compile: bool) -> None:
        super().__init__()
        self.model, self.config, self.hardware, self.steps = model.train(), config, hardware, steps
        self.steps_done = 0
        self.optimizer_state: dict[str, Any] | None = None  # from a checkpoint, until the model is on its device
        self.loss_terms: list[Tensor] = []  # each micro-batch's cross-entropy and z term, for the logger to take
        self.grad_norm = torch.zeros(())
        self.run_block: Callable[..., Tensor] = _run_block
        self.loss_kernel = chunk_kernel
        if compile:  # one block, whose code serves every layer
            eager_noise: dict[str, Any] = {"fallback_random": True}
            self.run_block = torch.compile(_run_block, dynamic=False, fullgraph=True, options=eager_noise)
            self.loss_kernel = torch.compile(chunk_kernel, dynamic=False, fullgraph=True)
        if config.train.recompute:
            self.run_block = functools.partial(checkpoint, self.run_block, use_reentrant=False)

    def training_step(self, batch: MicroBatch) -> Tensor:
        _seed_dropout(batch.dropout_seed, self.hardware.device)
        loss = chunked_loss(
            self.model(batch.inputs, run_block=self.run_block),
            self.model.head,
            batch.targets,
            z_loss=self.config.loss.z_loss,
            chunk_tokens=self.config.loss.chunk_tokens or LOSS_CHUNK_TOKENS[self.hardware.device],
            divisor=batch.divisor,
            kernel=self.loss_kernel,
        )
        self.loss_terms.append(torch.stack((loss.cross_entropy, loss.z_term)))
        return loss.total

    def configure_optimizers(self) -> Combined:
        self.optimizer = build_optimizer(self.model, self.config.optim, self.hardware)
        if self.optimizer_state:
            self.optimizer.load_state_dict(self.optimizer_state)
            self.optimizer_state = None
        return self.optimizer

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """The gradients are whole here: accumulated, averaged over devices, and free of fp16's scale."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.grad_norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        if self.config.optim.clip:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.config.optim.clip, self.grad_norm)
        self.optimizer.scale_rates(rate_factor(self.steps_done, self.steps, self.config.optim))
        self.steps_done += 1


def _seed_dropout(seed: int, device: str) -> None:
    (torch.default_generator if device == "cpu" else torch.get_device_module(device)).manual_seed(seed)
