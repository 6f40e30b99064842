from torch import nn

import lm


@lm.idea
def zero_init(model: lm.Model) -> None:
    """Start the last matrix of attention and of the feed-forward at zero (modded-nanogpt, record 5)."""
    for block in model.blocks:
        nn.init.zeros_(block.attention.out.weight)
        for name, weight in block.feed_forward.named_parameters():  # there may be one in each expert
            if name.endswith("down.weight"):
                nn.init.zeros_(weight)
