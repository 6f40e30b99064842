import torch
from torch import Tensor, nn

import lm


def keep(v: Tensor, context: lm.Context) -> Tensor:
    context.shared["first_v"] = v
    return v


class Mix(nn.Module):
    def __init__(self, start: float) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.tensor(start))

    def forward(self, v: Tensor, context: lm.Context) -> Tensor:
        return v + self.share * (context.shared["first_v"] - v)


@lm.idea
def value_residual(model: lm.Model, start: float = 0.5) -> None:
    """Mix each layer's values with the first layer's, by a learned share (Zhou et al. 2024)."""
    first, *later = model.blocks
    first.attention.edit("v", keep)
    for block in later:
        block.attention.edit("v", Mix(start))
