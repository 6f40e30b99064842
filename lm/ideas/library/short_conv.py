import torch
from torch import Tensor, nn

import lm


class ShortConv(nn.Module):
    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(taps, width))

    def forward(self, x: Tensor, context: lm.Context) -> Tensor:
        return x + sum(weight * context.earlier(x, steps) for steps, weight in enumerate(self.weight))


@lm.idea
def short_conv(model: lm.Model, taps: int = 4) -> None:
    """Mix the last few tokens, channel by channel, before attention and the feed-forward (Allen-Zhu 2025)."""
    for block in model.blocks:
        block.attention_norm = nn.Sequential(block.attention_norm, ShortConv(model.config.d_model, taps))
        block.feed_forward_norm = nn.Sequential(block.feed_forward_norm, ShortConv(model.config.d_model, taps))
