"""Making a model, with fresh weights or given ones, and counting its parameters and FLOPs."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lm.model.config import ModelConfig
from lm.model.layers import Head, is_linear
from lm.model.published import PublishedModel
from lm.model.transformer import Transformer

STD = 0.02
DEPTH_SCALED = ("attention.out.weight", "feed_forward.down.weight", "ple.projection.weight")


def stream_seed(*names: object) -> int:
    """Return the seed of the random stream with these names, which is unrelated to that of any other."""
    return int.from_bytes(hashlib.sha256(repr(names).encode()).digest()[:7])


class _SkipInit(TorchFunctionMode):
    """On the meta device, torch's initialisers do nothing but import the compiler, which takes seconds."""

    def __torch_function__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN204
        if getattr(func, "__module__", None) == nn.init.__name__:
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def weightless_model(config: ModelConfig, vocab_size: int, eod_id: int = 0) -> Transformer:
    """Make a model on the meta device, which has shapes and allocates nothing."""
    with torch.device("meta"), _SkipInit():
        return (PublishedModel if config.published else Transformer)(config, vocab_size, eod_id)


def model_with(weights: Mapping[str, Tensor], config: ModelConfig, vocab_size: int, eod_id: int = 0) -> Transformer:
    model = weightless_model(config, vocab_size, eod_id)
    model.load_state_dict(weights, assign=True)
    return model


def fresh_model(config: ModelConfig, vocab_size: int, eod_id: int = 0, *, seed: int) -> Transformer:
    """Make a model in which each weight depends only on the seed and its name, so a toggle moves no other."""
    weights = {}
    for name, empty in weightless_model(config, vocab_size).state_dict().items():
        if not empty.is_meta:  # a buffer, which transformers has computed
            weights[name] = empty
        elif empty.dim() <= 1:
            weights[name] = torch.zeros(empty.shape) if name.endswith("bias") else torch.ones(empty.shape)
        else:
            std = STD / (2 * config.n_layers) ** 0.5 if config.arch == "llama" and name.endswith(DEPTH_SCALED) else STD
            generator = torch.Generator().manual_seed(stream_seed(seed, "init", name))
            weights[name] = std * torch.randn(empty.shape, generator=generator)
    return model_with(weights, config, vocab_size, eod_id)


# The first pattern found in a parameter's name gives its part.
PARTS = {
    "norm.": "norms",
    "embedding.": "token embedding",
    "positions.": "position embedding",
    "ple.table.": "PLE table",
    "ple.": "PLE matrices",
    "attention.": "attention",
    "feed_forward.": "feed-forward",
    "head.": "head",
    "": "other",
}


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def non_embedding_parameter_count(model: Transformer) -> int:
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    return parameter_count(model) - sum(table.weight.numel() for table in tables)


def parameters_by_part(model: Transformer) -> dict[str, int]:
    counts: Counter[str] = Counter()
    makers = {name: f"ideas.{idea}" for idea, names in model.additions.ideas.items() for name in names}
    for name, parameter in model.named_parameters():
        part = makers.get(name) or next(part for pattern, part in PARTS.items() if pattern in name)
        counts[part] += parameter.numel()
    return dict(counts)


def forward_flops_per_token(model: Transformer) -> int:
    """Count by the formula, which knows nothing of ideas. Their FLOPs are counted by running the model."""
    config = model.config
    maps: list[Any] = [module for module in model.modules() if is_linear(module) or isinstance(module, Head)]
    attention = 4 * config.members * config.n_layers * config.context * config.n_heads * config.head_size
    return 2 * sum(part.weight.numel() for part in maps) + attention
