from torch import Tensor, nn

import lm


class AddTable(nn.Module):
    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(tokens, width)
        nn.init.normal_(self.table.weight, std=0.02)

    def forward(self, v: Tensor, context: lm.Context) -> Tensor:
        return v + self.table(context.ids).view(v.shape)


@lm.idea
def value_embeddings(model: lm.Model, every: int = 1) -> None:
    """Add an embedding of the token to attention's values, in every n-th layer (modded-nanogpt, record 14)."""
    for block in model.blocks[::-every]:
        block.attention.edit("v", AddTable(model.vocab_size, model.config.kv_heads * model.config.head_size))
