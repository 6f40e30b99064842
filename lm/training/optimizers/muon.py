"""Muon (Jordan et al., 2024): momentum whose update is orthogonalised before it is applied."""

import functools
import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
ITERATIONS = 5


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of a batch of wide matrices towards 1."""
    a, b, c = NEWTON_SCHULZ
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.dtype == torch.float32 and not x.is_cuda and x.size(2) >= 2 * x.size(1):
        return _through_gram_matrix(x)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _through_gram_matrix(x: Tensor) -> Tensor:
    """Run the Newton-Schulz iteration on the small Gram matrix x @ x.T, touching the long side only twice.

    It needs true fp32. In bf16, or in the TF32 that CUDA multiplies in, rounding can be as large as the update.
    """
    a, b, c = NEWTON_SCHULZ
    gram = x @ x.mT
    factors = []
    for remaining in reversed(range(ITERATIONS)):
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
        if remaining:
            gram = factors[-1] @ gram @ factors[-1]
    return functools.reduce(torch.matmul, [*reversed(factors), x])


class Muon(torch.optim.Optimizer):
    """torch.optim.Muon's update, batched over matrices of one shape and in a `dtype` that the device is quick at.

    In a group with `stacked: (8, 2, 2)`, each matrix is a stack of ones with so many rows, each orthogonalised apart.
    """

    def __init__(self, params: ParamsT, lr: float, momentum: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "stacked": ()})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                by_shape[matrix.shape].append(matrix)
            for matrices in by_shape.values():
                self._update(matrices, group)

    def _update(self, matrices: list[Tensor], group: dict[str, Any]) -> None:
        lr = group["lr"]
        momentum = group["momentum"]
        state = self.state[matrices[0]]
        gradients = torch.stack([matrix.grad for matrix in matrices])  # type: ignore[misc]
        if not state:
            state["velocities"] = torch.zeros_like(gradients)
        velocities = state["velocities"].lerp_(gradients, 1 - momentum)
        nesterov = gradients.lerp_(velocities, momentum).to(self.dtype)
        torch._foreach_mul_(matrices, 1 - lr * group["weight_decay"])
        count, height, columns = gradients.shape
        band = slice(0, 0)
        for rows, alike in itertools.groupby(group["stacked"] or [height]):
            band = slice(band.stop, band.stop + rows * len(list(alike)))
            parts = nesterov[:, band].reshape(-1, rows, columns)
            updates = orthogonalise(parts.mT).mT if rows > columns else orthogonalise(parts)
            updates = updates.to(gradients.dtype, memory_format=torch.contiguous_format).reshape(count, -1, columns)
            targets = [matrix[band] for matrix in matrices]
            torch._foreach_add_(targets, updates.unbind(), alpha=-lr * max(1, rows / columns) ** 0.5)
