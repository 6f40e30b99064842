"""One layer of the decoder, and its parts."""

import functools
import math
from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from lm.model.attention import Attention
from lm.model.config import ModelConfig
from lm.model.context import Context
from lm.model.layers import Linear, RMSNorm, make_norm, make_out_norm
from lm.ops.dropout import dropout


def gelu_tanh(x: Tensor) -> Tensor:
    """Apply GELU's tanh form, spelt out: torch's kernel moves an imported GPT-2's logits by over 1e-3."""
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


Activation = Callable[[Tensor], Tensor]
GATES: dict[str, Activation] = {"swiglu": F.silu, "geglu": functools.partial(F.gelu, approximate="tanh")}
ACTIVATIONS: dict[str, Activation] = GATES | {"gelu": F.gelu, "gelu_tanh": gelu_tanh}


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        gated = config.ff_activation in GATES
        self.activation = ACTIVATIONS[config.ff_activation]
        self.gate = Linear(config.d_model, config.ff_width, config.linear_bias) if gated else None
        self.up = Linear(config.d_model, config.ff_width, config.linear_bias)
        self.down = Linear(config.ff_width, config.d_model, config.linear_bias)
        self.out_norm = make_out_norm(config)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        inner = self.activation(self.up(x)) if self.gate is None else self.activation(self.gate(x)) * self.up(x)
        y = self.down(inner)
        return self.out_norm(y) if self.out_norm else y


class PerLayerEmbeddings(nn.Module):
    """Gives each layer a small embedding of the token, looked up or projected or both, as in Gemma 3n."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.d_ple = config.d_ple
        width = config.n_layers * config.d_ple
        self.table = nn.Embedding(vocab_size, width) if config.ple_source != "projection" else None
        self.projection = Linear(config.d_model, width, bias=False) if config.ple_source != "table" else None
        self.norm = RMSNorm(config.d_ple, config.norm_eps, gain=config.arch != "gemma" or self.projection is not None)

    def forward(self, ids: Tensor, x: Tensor) -> Sequence[Tensor]:
        parts = [self.table(ids) * self.d_ple**0.5] if self.table else []
        parts += [self.projection(x)] if self.projection else []
        return self.norm(sum(parts[1:], parts[0]).unflatten(-1, (-1, self.d_ple))).unbind(2)


class GemmaPerLayerEmbeddings(PerLayerEmbeddings):
    """Normalises the projection alone, where the other families normalise the sum."""

    def forward(self, ids: Tensor, x: Tensor) -> Sequence[Tensor]:
        by_layer = -1, self.d_ple
        parts = [self.table(ids).unflatten(-1, by_layer) * self.d_ple**0.5] if self.table else []
        if self.projection:
            parts.append(self.norm(self.projection(x).unflatten(-1, by_layer) * x.size(-1) ** -0.5))
        return (sum(parts[1:], parts[0]) * 0.5**0.5).unbind(2)


class PLEBranch(nn.Module):
    """Gates a layer's own embedding of the token into the residual stream."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = GATES["geglu" if config.arch == "gemma" else "swiglu"]
        self.gate = Linear(config.d_model, config.d_ple, bias=False)
        self.out = Linear(config.d_ple, config.d_model, bias=False)
        self.out_norm = make_out_norm(config)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        y = self.out(self.activation(self.gate(x)) * embedding)
        return self.out_norm(y) if self.out_norm else y


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dropout_rate = config.dropout
        self.attention_norm = make_norm(config)
        self.attention = Attention(config)
        self.feed_forward_norm = make_norm(config)
        self.feed_forward = FeedForward(config)
        self.ple = PLEBranch(config) if config.ple else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + dropout(self.attention(self.attention_norm(x), context), context.noise[0], self.dropout_rate)
        x = x + dropout(self.feed_forward(self.feed_forward_norm(x), context), context.noise[1], self.dropout_rate)
        return x + self.ple(x, context.ple) if self.ple else x
