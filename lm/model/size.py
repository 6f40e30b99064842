"""Parameters and FLOPs, counted from the modules themselves."""

from collections import Counter

from torch import nn

from lm.model.layers import Head
from lm.model.transformer import Transformer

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


def embedding_parameter_count(model: Transformer) -> int:
    return sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Embedding))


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
    matrices = [module.weight for module in model.modules() if isinstance(module, nn.Linear | Head)]
    attention = 4 * config.members * config.n_layers * config.context * config.n_heads * config.head_size
    return 2 * sum(matrix.numel() for matrix in matrices) + attention
