"""Rotary positions, turning adjacent pairs. Angles are never stored, so casting a model cannot round them."""

import torch
from torch import Tensor


def rotation_at(positions: Tensor, head_size: int, base: float = 10_000) -> Tensor:
    """Return the cosines and sines for (batch, time) positions, as (batch, time, 1, pairs, 2) in fp32."""
    rates = base ** (torch.arange(0, head_size, 2, device=positions.device, dtype=torch.float32) / -head_size)
    angles = positions[..., None, None] * rates
    return torch.stack((angles.cos(), angles.sin()), dim=-1)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turn x, of shape (batch, time, heads, head size)."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling() or x.device.type == "mps":
        (a, b), (cos, sin) = pairs.unbind(-1), rotation.unbind(-1)
        turned = torch.stack((a * cos - b * sin, a * sin + b * cos), dim=-1)
    else:  # one kernel in place of seven, but the compiler cannot fuse complex numbers
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotation))
    return turned.flatten(-2).to(x.dtype)
