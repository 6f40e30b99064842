import torch
from torch import Tensor, nn

import lm


class Shortcut(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block, self.shares = block, nn.Parameter(torch.tensor([1.0, 0.0]))

    def forward(self, x: Tensor, context: lm.Context) -> Tensor:
        first = context.shared.setdefault("first_x", x)
        return self.block(self.shares[0] * x + self.shares[1] * first, context)


@lm.idea
def embedding_shortcut(model: lm.Model) -> None:
    """Before each layer, mix in the first layer's input by two learned numbers (modded-nanogpt, record 9)."""
    model.blocks = nn.ModuleList(map(Shortcut, model.blocks))
