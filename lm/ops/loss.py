"""Cross-entropy with z-loss, straight from hidden states, holding one chunk of logits at a time."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lm.ops import IGNORE

Head = Callable[[Tensor], Tensor]
ChunkKernel = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]


class Loss(NamedTuple):
    total: Tensor  # the only one of the three with a gradient
    cross_entropy: Tensor
    z_term: Tensor


def chunk_kernel(logits: Tensor, targets: Tensor, z_loss: float) -> tuple[Tensor, Tensor]:
    """A chunk's two summed loss terms, and their gradient, which overwrites the logits."""
    counted = (targets != IGNORE)[:, None].float()
    index = targets.clamp(min=0)[:, None]
    scores = logits.float()
    chosen, peak = scores.gather(1, index), scores.amax(1, keepdim=True)
    mass = scores.sub_(peak).exp_().sum(1, keepdim=True)
    log_mass = peak + mass.log()
    sums = torch.stack(((log_mass - chosen) * counted, z_loss * log_mass.square() * counted)).sum((1, 2))
    gradient = scores.mul_((1 + 2 * z_loss * log_mass) * counted / mass)
    if torch.compiler.is_compiling():  # a comparison fuses into the same pass; a scatter does not
        gradient = gradient - (torch.arange(logits.size(1), device=logits.device) == index) * counted
    else:
        gradient.scatter_add_(1, index, -counted)
    return sums, gradient.to(logits.dtype)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, z_loss: float, chunk: int, kernel: ChunkKernel
    ) -> tuple[Tensor, Tensor]:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.dtype
        sums = hidden.new_zeros(2, dtype=torch.float32)
        hidden_grad, head_grad = torch.empty_like(hidden), torch.zeros_like(head, dtype=torch.float32)
        hidden, head = hidden.to(dtype), head.to(dtype)
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            chunk_sums, logits_grad = kernel(hidden[rows] @ head.T, targets[rows], z_loss)
            sums += chunk_sums
            hidden_grad[rows] = logits_grad @ head
            if dtype == head_grad.dtype:
                head_grad.addmm_(logits_grad.T, hidden[rows])
            else:
                head_grad += logits_grad.T @ hidden[rows]
            del logits_grad  # or it would live on beside the next chunk
        ctx.save_for_backward(hidden_grad, head_grad)
        ctx.mark_non_differentiable(sums)
        return sums.sum(), sums

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        return hidden_grad * total_grad, head_grad * total_grad, None, None, None, None


class _ChunkedLossThrough(torch.autograd.Function):
    """The same for any head that treats each row alone: autograd runs through it once for each chunk."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Head,
        targets: Tensor,
        z_loss: float,
        chunk: int,
        kernel: ChunkKernel,
        *weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        sums, hidden_grad = hidden.new_zeros(2, dtype=torch.float32), torch.empty_like(hidden)
        ctx.weight_grads = [None] * len(weights)
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            with torch.enable_grad():
                states = hidden[rows].detach().requires_grad_()
                logits = head(states)
            # A copy: the kernel overwrites it, and the head's last step may need its own output.
            chunk_sums, logits_grad = kernel(logits.detach().clone(), targets[rows], z_loss)
            sums += chunk_sums
            hidden_grad[rows], *grads = torch.autograd.grad(logits, [states, *weights], logits_grad, allow_unused=True)
            pairs = zip(ctx.weight_grads, grads, strict=True)
            ctx.weight_grads = [new if old is None else old if new is None else old + new for old, new in pairs]
        ctx.save_for_backward(hidden_grad)
        ctx.mark_non_differentiable(sums)
        return sums.sum(), sums

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        weight_grads = [None if grad is None else grad * total_grad for grad in ctx.weight_grads]
        return ctx.saved_tensors[0] * total_grad, None, None, None, None, None, *weight_grads


def chunked_loss(
    hidden: Tensor,
    head: Tensor | Head,
    targets: Tensor,
    *,
    z_loss: float,
    chunk_tokens: int,
    divisor: float | Tensor | None = None,
    kernel: ChunkKernel = chunk_kernel,
    weights: Sequence[Tensor] = (),
) -> Loss:
    """The mean loss over the targets that are not IGNORE, or its sum over `divisor` for a part of a larger batch.

    `head` is a matrix, or a function from hidden states to logits that may use any of `weights`.
    """
    if divisor is None:
        divisor = (targets != IGNORE).sum().clamp(min=1)
    # The gradient is made here, before loss scaling can lift it into fp16's narrow range.
    device = hidden.device.type
    in_fp16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
    rows = (hidden.float() if in_fp16 else hidden).flatten(0, -2)
    shared = rows, head, targets.flatten(), z_loss, chunk_tokens, kernel
    with torch.autocast(device, enabled=False) if in_fp16 else nullcontext():
        total, sums = (
            _ChunkedLoss.apply(*shared) if isinstance(head, Tensor) else _ChunkedLossThrough.apply(*shared, *weights)
        )
    return Loss(total / divisor, *(sums / divisor))
