"""One layer of the decoder, and its parts."""

import math
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from lm.model.cache import LayerCache
from lm.model.config import ModelConfig
from lm.ops.attention import attend
from lm.ops.dropout import dropout
from lm.ops.linear import linear
from lm.ops.rotary import rotate


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class RMSNorm(nn.RMSNorm):
    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps).to(x.dtype)


def make_norm(config: ModelConfig) -> nn.Module:
    return RMSNorm(config.d_model) if config.arch == "llama" else nn.LayerNorm(config.d_model, eps=1e-5)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.n_heads, self.dropout_rate = config.n_heads, config.attention_dropout
        self.qkv = Linear(config.d_model, 3 * config.d_model, config.linear_bias)
        self.q_norm = RMSNorm(config.head_size) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_size) if config.qk_norm else None
        self.out = Linear(config.d_model, config.d_model, config.linear_bias)

    def project(self, x: Tensor, rotation: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each (batch, heads, time, head size)."""
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).unbind(2)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def forward(self, x: Tensor, rotation: Tensor | None, mask: Tensor | None, cache: LayerCache | None) -> Tensor:
        q, k, v = self.project(x, rotation)
        if cache is not None:
            k, v = cache.extend(k, v)
        mixed = attend(q, k, v, mask, self.dropout_rate if self.training else 0.0)
        return self.out(mixed.transpose(1, 2).flatten(2))


def gelu_tanh(x: Tensor) -> Tensor:
    """Spelt out: torch's kernel rounds differently, which moves an imported GPT-2's logits by over 1e-3."""
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"swiglu": F.silu, "gelu": F.gelu, "gelu_tanh": gelu_tanh}


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        gated = config.ff_activation == "swiglu"
        self.activation = ACTIVATIONS[config.ff_activation]
        self.gate = Linear(config.d_model, config.ff_width, config.linear_bias) if gated else None
        self.up = Linear(config.d_model, config.ff_width, config.linear_bias)
        self.down = Linear(config.ff_width, config.d_model, config.linear_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate(x)) * self.up(x) if self.gate else self.activation(self.up(x)))


class PLEBranch(nn.Module):
    """Gates a layer's own embedding of the token into the residual stream."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = Linear(config.d_model, config.d_ple, bias=False)
        self.out = Linear(config.d_ple, config.d_model, bias=False)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.out(F.silu(self.gate(x)) * embedding)


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dropout_rate = config.dropout
        self.attention_norm, self.attention = make_norm(config), Attention(config)
        self.feed_forward_norm, self.feed_forward = make_norm(config), FeedForward(config)
        self.ple = PLEBranch(config) if config.ple else None

    def forward(
        self,
        x: Tensor,
        rotation: Tensor | None,
        mask: Tensor | None,
        cache: LayerCache | None,
        ple_embedding: Tensor | None,
        noise: tuple[Tensor | None, Tensor | None],
    ) -> Tensor:
        x = x + dropout(self.attention(self.attention_norm(x), rotation, mask, cache), noise[0], self.dropout_rate)
        x = x + dropout(self.feed_forward(self.feed_forward_norm(x)), noise[1], self.dropout_rate)
        return x + self.ple(x, ple_embedding) if self.ple else x
