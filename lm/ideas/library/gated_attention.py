from torch import Tensor, nn

import lm


class Gate(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.projection = nn.Linear(width, heads, bias=False)
        nn.init.normal_(self.projection.weight, std=0.02)

    def forward(self, heads: Tensor, context: lm.Context) -> Tensor:
        return heads * self.projection(context.attention_input).sigmoid().unsqueeze(-1)


@lm.idea
def gated_attention(model: lm.Model) -> None:
    """Let each token decide how much of each head's output it takes (Qiu et al. 2025)."""
    for block in model.blocks:
        block.attention.edit("heads", Gate(model.config.d_model, model.config.n_heads))
