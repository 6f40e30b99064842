"""Causal self-attention, with places where an idea can step in."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lm.errors import require_choice
from lm.model.config import ModelConfig
from lm.model.context import Context
from lm.model.layers import Linear, RMSNorm, as_module, make_out_norm
from lm.ops.attention import attend, attend_with, repeat_heads
from lm.ops.rotary import rotate

EDITABLE = "q", "k", "v", "scores", "heads"


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.n_heads = config.n_heads
        self.kv_heads = config.kv_heads
        self.widths = config.qkv_widths
        self.dropout_rate = config.attention_dropout
        self.qkv = Linear(config.d_model, sum(self.widths), config.linear_bias)
        self.q_norm = RMSNorm(config.head_size, config.norm_eps) if config.normed_qk else None
        self.k_norm = RMSNorm(config.head_size, config.norm_eps) if config.normed_qk else None
        self.v_norm = RMSNorm(config.head_size, config.norm_eps, gain=False) if config.arch == "gemma" else None
        self.out = Linear(self.widths[0], config.d_model, config.linear_bias)
        self.out_norm = make_out_norm(config)
        self.edits: nn.ModuleDict | None = None

    def edit(self, what: str, change: Callable[..., Tensor]) -> None:
        """From now on, use `change(value, context)` in place of q, k, v, the scores or the heads' outputs."""
        require_choice("attention.edit(what)", what, EDITABLE)
        self.edits = self.edits or nn.ModuleDict()
        earlier = self.edits[what].children() if what in self.edits else ()
        self.edits[what] = nn.ModuleList([*earlier, as_module(change)])

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v, each (batch, heads, time, head size). Keys and values may have fewer heads."""
        heads = self.n_heads, self.kv_heads, self.kv_heads
        q, k, v = self.qkv(x).unflatten(-1, (sum(heads), -1)).split(heads, dim=2)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.v_norm is not None:
            v = self.v_norm(v)
        if context.rotation is not None:
            q, k = rotate(q, context.rotation), rotate(k, context.rotation)
        if self.edits:
            context.attention_input = x
            q, k, v = self._edited("q", q, context), self._edited("k", k, context), self._edited("v", v, context)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.project(x, context)
        k = context.history(k, dim=2)
        v = context.history(v, dim=2)
        rate = self.dropout_rate if self.training else 0.0
        scores = None
        if self.edits and "scores" in self.edits:
            k, v = repeat_heads(k, self.n_heads), repeat_heads(v, self.n_heads)
            scores = self._edited("scores", q @ k.mT * q.size(-1) ** -0.5, context)
        if rate:
            context.swap_streams()
        heads = attend(q, k, v, context.mask, rate) if scores is None else attend_with(scores, v, context.mask, rate)
        if rate:
            context.swap_streams()
        y = self.out(self._edited("heads", heads.transpose(1, 2), context).flatten(2))
        return self.out_norm(y) if self.out_norm else y

    def _edited(self, what: str, value: Tensor, context: Context) -> Tensor:
        if self.edits and what in self.edits:
            for change in self.edits[what]:  # type: ignore[attr-defined]
                changed = change(value, context)
                value = changed.to(value.dtype) if torch.is_tensor(changed) else changed  # under autocast, too
        return value
