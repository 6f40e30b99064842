"""The parts of the decoder: linear maps, norms, the head, attention, the feed-forward and the block."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.errors import require_choice
from lm.model.config import ModelConfig
from lm.model.context import Context
from lm.ops.attention import attend, attend_with, repeat_heads, rotate
from lm.ops.dropout import dropout
from lm.ops.linear import linear


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def is_linear(module: nn.Module) -> bool:
    """transformers calls the linear maps of GPT-2 and its kin Conv1D."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


class RMSNorm(nn.RMSNorm):
    def __init__(self, width: int, eps: float | None = None, gain: bool = True) -> None:
        super().__init__(width, eps=eps or 1e-6, elementwise_affine=gain)

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight.float() if self.elementwise_affine else None
        return F.rms_norm(x.float(), self.normalized_shape, gain, self.eps).to(x.dtype)


def make_norm(config: ModelConfig) -> nn.Module:
    if config.arch == "gpt2":
        return nn.LayerNorm(config.d_model, eps=config.norm_eps or 1e-5)
    return RMSNorm(config.d_model, config.norm_eps)


def make_out_norm(config: ModelConfig) -> nn.Module | None:
    """Make the norm that Gemma applies to what each part adds to the residual stream."""
    return make_norm(config) if config.arch == "gemma" else None


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def as_module(edit: Callable[..., Any]) -> nn.Module:
    return edit if isinstance(edit, nn.Module) else Function(edit)


class Head(nn.Module):
    """Computes the logits. It is tied to the token embedding, until it is given a `weight` of its own."""

    def __init__(self, embedding: nn.Module) -> None:
        super().__init__()
        self.tied_to: tuple[nn.Module, ...] = (embedding,)  # in a tuple, or its weight would be stored twice

    @property
    def weight(self) -> Tensor:
        return self.tied_to[0].weight if self.tied_to else self.__getattr__("weight")  # type: ignore[return-value]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, nn.Parameter):
            self._parameters["weight"] = value
            self.tied_to = ()
        else:
            raise TypeError("the head's weight must be an nn.Parameter")

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight)


EDITABLE = "q", "k", "v", "scores", "heads"


class Attention(nn.Module):
    """Causal self-attention with grouped queries, and with places where an idea can edit its values."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.n_heads = config.n_heads
        self.kv_heads = config.kv_heads
        self.widths = config.qkv_widths
        self.dropout_rate = config.attention_dropout
        self.qkv = Linear(config.d_model, sum(self.widths), config.linear_bias)
        normed = config.qk_norm or config.arch == "gemma"
        self.q_norm = RMSNorm(config.head_size, config.norm_eps) if normed else None
        self.k_norm = RMSNorm(config.head_size, config.norm_eps) if normed else None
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
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.v_norm:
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


def gelu_tanh(x: Tensor) -> Tensor:
    """Apply GELU's tanh form, spelt out: torch's kernel moves an imported GPT-2's logits by over 1e-3."""
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


Activation = Callable[[Tensor], Tensor]
GATES: dict[str, Activation] = {"swiglu": F.silu, "geglu": functools.partial(F.gelu, approximate="tanh")}
ACTIVATIONS: dict[str, Activation] = GATES | {"gelu": F.gelu, "gelu_tanh": gelu_tanh}


class FeedForward(nn.Module):
    """The MLP of a block, which is gated for SwiGLU and GeGLU (Shazeer 2020)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        gated = config.ff_activation in GATES
        self.activation = ACTIVATIONS[config.ff_activation]
        self.gate = Linear(config.d_model, config.ff_width, config.linear_bias) if gated else None
        self.up = Linear(config.d_model, config.ff_width, config.linear_bias)
        self.down = Linear(config.ff_width, config.d_model, config.linear_bias)
        self.out_norm = make_out_norm(config)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        inner = self.activation(self.gate(x)) * self.up(x) if self.gate else self.activation(self.up(x))
        y = self.down(inner)
        return self.out_norm(y) if self.out_norm else y


class PerLayerEmbeddings(nn.Module):
    """Gives each layer a small embedding of the token, looked up or projected or both, as in Gemma 3n."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.d_ple = config.d_ple
        self.as_gemma = config.arch == "gemma"  # It normalises the projection alone, and the others the sum.
        width = config.n_layers * config.d_ple
        self.table = nn.Embedding(vocab_size, width) if config.ple_source != "projection" else None
        self.projection = Linear(config.d_model, width, bias=False) if config.ple_source != "table" else None
        self.norm = RMSNorm(config.d_ple, config.norm_eps, gain=not self.as_gemma or self.projection is not None)

    def forward(self, ids: Tensor, x: Tensor) -> Sequence[Tensor]:
        by_layer = -1, self.d_ple
        parts = [self.table(ids).unflatten(-1, by_layer) * self.d_ple**0.5] if self.table else []
        if self.projection:
            projected = self.projection(x).unflatten(-1, by_layer)
            parts.append(self.norm(projected * x.size(-1) ** -0.5) if self.as_gemma else projected)
        total = sum(parts[1:], parts[0])
        return (total * 0.5**0.5 if self.as_gemma else self.norm(total)).unbind(2)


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
    """One pre-norm layer of the decoder."""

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
