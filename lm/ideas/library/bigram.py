import torch
from torch import Tensor, nn

import lm

PRIME = 1_000_003


class WithBigrams(nn.Module):
    """The embedding as it was. On the side it looks up each pair of tokens, for the layers to add."""

    def __init__(self, embedding: nn.Module, rows: int, width: int) -> None:
        super().__init__()
        self.embedding, self.table = embedding, nn.Embedding(rows, width)
        nn.init.zeros_(self.table.weight)

    def forward(self, ids: Tensor, context: lm.Context) -> Tensor:
        context.shared["bigram"] = self.table((PRIME * context.earlier(ids + 1) + ids) % self.table.num_embeddings)
        return self.embedding(ids)


class AddBigrams(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block, self.scale = block, nn.Parameter(torch.tensor(0.1))

    def forward(self, x: Tensor, context: lm.Context) -> Tensor:
        return self.block(x + self.scale * context.shared["bigram"], context)


@lm.idea
def bigram(model: lm.Model, rows_per_token: int = 5, lr: float = 0.2) -> None:
    """Add an embedding of this token and the one before to every layer's input (modded-nanogpt, record 62)."""
    tokens = model.config.first_vocab_size or model.vocab_size  # in a table of another size, every pair would move
    lookup = WithBigrams(model.embedding, rows_per_token * tokens, model.config.d_model)
    model.embedding, model.blocks = lookup, nn.ModuleList(map(AddBigrams, model.blocks))
    model.optimize(lookup.table, lr=lr)
