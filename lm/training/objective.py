"""The training objective: the cross-entropy and the z-loss, with whatever ideas make of them or add to them."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lm.model.context import BlockOutput, Context, call_block
from lm.model.init import stream_seed
from lm.model.transformer import Transformer
from lm.ops.dropout import random_state, random_states, replaying, seed_noise
from lm.ops.loss import chunk_kernel, chunked_loss, edited_loss
from lm.training.job import Job

LOSS_CHUNK_TOKENS = {"cpu": 512, "mps": 2048, "cuda": 8192}
SHAPES_PER_MODEL = 64


class MicroBatch(NamedTuple):
    """A step's batch, and the rows of it that one device trains on at a time."""

    inputs: Tensor
    targets: Tensor
    divisor: float | Tensor  # makes the average over micro-batches and devices the mean over the step's targets
    dropout_seed: int
    rows: slice = slice(None)
    weights: Tensor | None = None  # how much each target counts, once ideas have edited the batch


class Objective:
    """Computes a micro-batch's loss, as the mean over the members of the ensemble."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.has_extra_term = False  # an idea has added to the loss, or edited it
        self.run_block: Callable[..., BlockOutput] = call_block
        self.kernel = chunk_kernel
        if job.compile:
            # torch counts the shapes of all the models in a process against one limit, and timing puts many in one.
            torch._dynamo.config.recompile_limit += SHAPES_PER_MODEL
            torch._dynamo.config.accumulated_recompile_limit += SHAPES_PER_MODEL
            # One block is compiled for every layer. An idea may make layers unlike, or do what cannot be compiled.
            whole = not job.own_code.ideas
            dynamic = False if whole else None
            # With fallback_random, dropout draws the same numbers as without compiling.
            self.run_block = torch.compile(
                call_block, dynamic=dynamic, fullgraph=whole, options={"fallback_random": True}
            )
            self.kernel = torch.compile(chunk_kernel, dynamic=False, fullgraph=True)
        if job.config.train.recompute and not job.model_facts.keeps_state:
            self.run_block = functools.partial(_recomputed, self.run_block)

    def __call__(self, model: Transformer, batch: MicroBatch, progress: Tensor) -> Tensor:
        """Return three numbers: the total loss, and the cross-entropy and the z-loss that are part of it."""
        losses = [self._of_member(model, batch, progress, batch.dropout_seed)]
        for index, other in enumerate(model.others):
            losses.append(self._of_member(other, batch, progress, stream_seed(batch.dropout_seed, index)))
        return torch.stack(losses).mean(0)

    def _of_member(self, model: Transformer, batch: MicroBatch, progress: Tensor, seed: int) -> Tensor:
        inputs = batch.inputs[batch.rows]
        targets = batch.targets[batch.rows]
        device = inputs.device
        seed_noise(seed, device)
        stream = None
        if self.job.model_facts.draws:  # The ideas get random numbers of their own, and lm's dropout keeps these.
            stream = random_state(device)
            seed_noise(stream_seed(seed, "ideas"), device)
        extra: list[Tensor] = []
        _, rows, head = model.predict_alone(
            inputs, self.run_block, losses=extra, dropout_stream=stream, progress=progress
        )
        config = self.job.config.loss
        # Each chunk adds to the head's gradient, so small ones pay only where the head is frozen.
        chunk_tokens = LOSS_CHUNK_TOKENS[self.job.device] // (4 if self.job.config.train.lora else 1)
        options: dict[str, Any] = {
            "z_loss": config.z_loss,
            "chunk_tokens": config.chunk_tokens or chunk_tokens,
            "divisor": batch.divisor,
            "shares": None if batch.weights is None else batch.weights[batch.rows],
        }
        if model.hooks.loss:
            edit = functools.partial(model.hooks.edited_losses, context=Context.of(inputs, progress))
            loss = edited_loss(rows, head, targets, edit, **options)
        else:
            options |= {"kernel": self.kernel, "sampled_tokens": config.sampled_tokens}
            matrix = model.head_matrix
            loss = chunked_loss(
                rows, head if matrix is None else matrix, targets, weights=model.parameters(), **options
            )
        self.has_extra_term |= bool(extra or model.hooks.loss)
        return torch.stack((sum(extra, loss.total), loss.cross_entropy, loss.z_term))


def _recomputed(run_block: Callable[..., BlockOutput], block: nn.Module, x: Tensor, context: Context) -> BlockOutput:
    """Checkpoint a block's activations. The random numbers are replayed here, since torch does not do so on MPS."""
    contexts = nullcontext(), replaying(random_states(x.device))
    return checkpoint(
        run_block, block, x, context, use_reentrant=False, preserve_rng_state=False, context_fn=lambda: contexts
    )
