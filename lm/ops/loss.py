"""Cross-entropy with z-loss, straight from hidden states, holding one chunk of logits at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lm.ops import IGNORE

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


def chunked_loss(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    *,
    z_loss: float,
    chunk_tokens: int,
    divisor: float | Tensor | None = None,
    kernel: ChunkKernel = chunk_kernel,
) -> Loss:
    """The mean loss over the targets that are not IGNORE, or its sum over `divisor` for a part of a larger batch."""
    if divisor is None:
        divisor = (targets != IGNORE).sum().clamp(min=1)
    total, sums = _ChunkedLoss.apply(hidden.flatten(0, -2), head, targets.flatten(), z_loss, chunk_tokens, kernel)
    return Loss(total / divisor, *(sums / divisor))
