import torch
from torch import nn

import lm


@lm.idea
def untied_head(model: lm.Model, lr: float = 0.008) -> None:
    """Give the head its own weights, and normalise the embeddings (modded-nanogpt, record 8)."""
    width = model.config.d_model
    model.embedding = nn.Sequential(model.embedding, nn.RMSNorm(width, eps=1e-6, elementwise_affine=False))
    model.head.weight = nn.Parameter(0.001 * torch.randn(model.vocab_size, width))
    model.optimize(model.head.weight, lr=lr)
