"""One layer of the decoder, and its parts."""

import functools
import math
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from lm.model.attention import Attention
from lm.model.config import ModelConfig
from lm.model.context import Context
from lm.model.layers import Linear, make_norm, make_out_norm
from lm.ops.dropout import dropout


def gelu_tanh(x: Tensor) -> Tensor:
    """Spelt out: torch's kernel rounds differently, which moves an imported GPT-2's logits by over 1e-3."""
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
        y = self.down(self.activation(self.up(x)) if self.gate is None else self.activation(self.gate(x)) * self.up(x))
        return self.out_norm(y) if self.out_norm else y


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
        self.attention_norm, self.attention = make_norm(config), Attention(config)
        self.feed_forward_norm, self.feed_forward = make_norm(config), FeedForward(config)
        self.ple = PLEBranch(config) if config.ple else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x + dropout(self.attention(self.attention_norm(x), context), context.noise[0], self.dropout_rate)
        x = x + dropout(self.feed_forward(self.feed_forward_norm(x), context), context.noise[1], self.dropout_rate)
        return x + self.ple(x, context.ple) if self.ple else x
