"""Linear maps, norms and the head."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lm.model.config import ModelConfig
from lm.ops.linear import linear


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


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
    """Logits from the token embedding's own table, until it is given a `weight` of its own."""

    def __init__(self, embedding: nn.Module) -> None:
        super().__init__()
        self.tied_to: tuple[nn.Module, ...] = (embedding,)  # in a tuple, or its weight would be stored twice

    @property
    def weight(self) -> Tensor:
        return self.tied_to[0].weight if self.tied_to else self._parameters["weight"]  # type: ignore[return-value]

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
