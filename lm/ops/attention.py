"""Causal attention, and rotary positions (Su et al. 2021) that turn adjacent pairs.

The angles are never stored, so casting a model cannot round them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lm.ops.dropout import draw_noise, dropout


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


QUERY_BLOCK = 128
# Blocks keep their probabilities for backward, which grows with the square of the length.
LONGEST_BLOCKED = 1024


def causal_mask(queries: int, keys: int, narrow: Tensor | None, device: torch.device, window: int) -> Tensor | None:
    """Return the mask for `attend`, where the queries are the last of the keys, or None if it needs none.

    `narrow` broadcasts to (batch, queries, keys) and only hides keys. A query always sees itself: no row is empty.
    It sees at most the last `window` keys.
    """
    if narrow is None and queries in (1, keys) and keys <= window:
        return None
    ahead = torch.arange(keys, device=device) - torch.arange(keys - queries, keys, device=device)[:, None]
    visible = (ahead <= 0)[None] if narrow is None else (ahead < 0) & narrow | (ahead == 0)
    if keys > window:
        visible = visible & (ahead > -window)
    return visible.unsqueeze(1)  # a 3-D mask would take SDPA off its fused kernel


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Repeat keys or values for each query head that shares them, as in grouped-query attention."""
    return x if x.size(1) == heads else x.repeat_interleave(heads // x.size(1), dim=1)


def hide_unseen(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Return the scores (..., queries, keys), with -inf for each key that its query may not see."""
    queries, keys = scores.shape[-2:]
    if mask is None:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=scores.device).tril(keys - queries)
    return scores.masked_fill(~mask, -torch.inf)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_rate: float) -> Tensor:
    """q, k and v are (batch, heads, time, head size), k and v maybe with fewer heads; `mask` is `causal_mask`'s."""
    heads, queries, keys = q.size(1), q.size(2), k.size(2)
    if q.requires_grad or not q.is_cpu:  # some of a GPU's fused kernels cannot share heads
        k, v = repeat_heads(k, heads), repeat_heads(v, heads)
    if q.device.type == "cpu" and q.requires_grad and queries == keys <= LONGEST_BLOCKED:
        return attend_in_blocks(q, k, v, mask, dropout_rate)
    is_causal = bool(mask is None and queries > 1)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout_rate, is_causal, enable_gqa=k.size(1) != heads)


def attend_with(scores: Tensor, v: Tensor, mask: Tensor | None, dropout_rate: float) -> Tensor:
    """Attend by scores (batch, heads, queries, keys) that were made elsewhere, and are not yet masked."""
    weights = hide_unseen(scores, mask).softmax(-1).to(v.dtype)
    return dropout(weights, draw_noise(weights.shape, v.device) if dropout_rate else None, dropout_rate) @ v


def attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_rate: float) -> Tensor:
    """Attend by plain matmuls over blocks of queries, skipping later keys. SDPA's CPU backward is far slower."""
    bias = hide_unseen(q.new_zeros(q.size(2), q.size(2)), mask)
    q, k, v = (q * q.size(-1) ** -0.5).contiguous(), k.contiguous(), v.contiguous()
    outputs = []
    end = 0
    for block in q.split(QUERY_BLOCK, dim=2):
        start, end = end, end + block.size(2)
        weights = (block @ k[:, :, :end].mT + bias[..., start:end, :end]).softmax(-1)
        noise = draw_noise(weights.shape, q.device) if dropout_rate else None
        outputs.append((dropout(weights, noise, dropout_rate) @ v[:, :, :end]).transpose(1, 2))
    return torch.cat(outputs, dim=1).transpose(1, 2)
