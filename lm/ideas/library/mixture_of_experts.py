import torch
from torch import Tensor, nn

import lm


class Expert(nn.Module):
    def __init__(self, width: int, hidden: int, layers: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        for part, std in (self.gate, 0.02), (self.up, 0.02), (self.down, 0.02 / (2 * layers) ** 0.5):
            nn.init.normal_(part.weight, std=std)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    def __init__(self, experts: list[Expert], width: int, active: int, balance: float) -> None:
        super().__init__()
        self.experts, self.active, self.balance = nn.ModuleList(experts), active, balance
        self.router = nn.Linear(width, len(experts), bias=False)
        nn.init.normal_(self.router.weight, std=0.02)

    def forward(self, x: Tensor, context: lm.Context) -> Tensor:
        rows = x.flatten(0, 1)
        odds = self.router(rows).float().softmax(-1)
        weights, picked = odds.topk(self.active)
        if self.active > 1:  # a single weight made 1 would give the router no gradient
            weights = weights / weights.sum(-1, keepdim=True)
        load = nn.functional.one_hot(picked, len(self.experts)).float().mean((0, 1))
        context.add_loss(self.balance * len(self.experts) * (load * odds.mean(0)).sum())
        mixed = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            row, rank = (picked == number).nonzero(as_tuple=True)
            mixed.index_add_(0, row, (weights[row, rank, None] * expert(rows[row])).to(mixed.dtype))
        return mixed.view(x.shape)


@lm.idea
def mixture_of_experts(model: lm.Model, experts: int = 8, active: int = 2, balance: float = 0.01) -> None:
    """Send each token to a few of many small feed-forwards (Shazeer et al. 2017; the Switch Transformer's loss)."""
    config = model.config
    for block in model.blocks:
        small = [Expert(config.d_model, config.ff_width // active, config.n_layers) for _ in range(experts)]
        block.feed_forward = Mixture(small, config.d_model, active, balance)
