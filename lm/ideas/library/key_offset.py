import torch
from torch import Tensor

import lm


def offset(k: Tensor, context: lm.Context) -> Tensor:
    quick, slow = k.tensor_split([k.size(-1) // 4 * 2], dim=-1)  # between two of the pairs that rotate
    return torch.cat((quick, context.earlier(slow)), dim=-1)


@lm.idea
def key_offset(model: lm.Model) -> None:
    """Take the slowly rotating half of each key from the token before (modded-nanogpt)."""
    for block in model.blocks:
        block.attention.edit("k", offset)
