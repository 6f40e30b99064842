import torch
from torch import Tensor, nn

import lm

PRIME = 1_000_003


class LookUp(nn.Module):
    def __init__(self, embedding: nn.Module, table: nn.Embedding, dropout: float) -> None:
        super().__init__()
        self.embedding, self.table, self.dropout = embedding, table, nn.Dropout(dropout)

    def forward(self, ids: Tensor, context: lm.Context) -> Tensor:
        rows = self.table((PRIME * ids + context.earlier(ids + 1)) % self.table.num_embeddings)
        # Whole rows are dropped: on repeated text, a rare pair's row would give away the token that follows it.
        context.shared["bigram_rows"] = rows * self.dropout(torch.ones_like(rows[..., :1]))
        return self.embedding(ids)


class AddRows(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block, self.share = block, nn.Parameter(torch.tensor(0.1))

    def forward(self, x: Tensor, context: lm.Context) -> Tensor:
        return self.block(x + self.share * context.shared["bigram_rows"], context)


@lm.idea
def bigram_rows(model: lm.Model, rows_per_token: int = 20, lr: float = 1.5, dropout: float = 0.0) -> None:
    """As bigram, with a larger table of which a step updates only the rows that it used."""
    tokens = model.config.first_vocab_size or model.vocab_size
    zeros = torch.zeros(rows_per_token * tokens + 1, model.config.d_model)
    table = nn.Embedding.from_pretrained(zeros, freeze=False)
    model.embedding, model.blocks = LookUp(model.embedding, table, dropout), nn.ModuleList(map(AddRows, model.blocks))
    model.optimize(table, lr=lr, by_rows=True)
