import math

import torch
from torch import Tensor, nn

import lm

BLOCKS_PER_EXPERT = 4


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
        mix = self.expert_by_expert if x.is_cpu else self.in_blocks
        return mix(rows, picked, weights).view(x.shape)

    def expert_by_expert(self, rows: Tensor, picked: Tensor, weights: Tensor) -> Tensor:
        mixed = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            row, rank = (picked == number).nonzero(as_tuple=True)
            mixed.index_add_(0, row, (weights[row, rank, None] * expert(rows[row])).to(mixed.dtype))
        return mixed

    def in_blocks(self, rows: Tensor, picked: Tensor, weights: Tensor) -> Tensor:
        """The same in shapes that do not depend on the routing, so that nothing waits for a GPU.

        Each expert's tokens fill whole blocks, as in Gale et al. 2022. The padding adds up to a quarter to the work.
        """
        experts = len(self.experts)
        size = math.ceil(picked.numel() / (BLOCKS_PER_EXPERT * experts))
        blocks = (picked.numel() + experts * (size - 1)) // size  # enough for any routing
        choices = picked.flatten()
        so_far = (choices == torch.arange(experts, device=rows.device)[:, None]).cumsum(1)
        needed = (so_far[:, -1] + size - 1) // size
        ends = needed.cumsum(0)
        places = ((ends - needed)[choices] * size + so_far.gather(0, choices[None])[0] - 1).view_as(picked)
        owners = (torch.arange(blocks, device=rows.device)[:, None] >= ends[:-1]).sum(1)

        def through(name: str, x: Tensor) -> Tensor:
            return x @ torch.stack([getattr(expert, name).weight for expert in self.experts])[owners].mT

        x = rows.new_zeros(blocks * size, rows.size(1)).index_put((places,), rows[:, None]).view(blocks, size, -1)
        y = through("down", nn.functional.silu(through("gate", x)) * through("up", x))
        return (weights[..., None] * y.flatten(0, 1)[places]).sum(1).to(rows.dtype)


@lm.idea
def mixture_of_experts(model: lm.Model, experts: int = 8, active: int = 2, balance: float = 0.01) -> None:
    """Send each token to a few of many small feed-forwards (Shazeer et al. 2017; the Switch Transformer's loss)."""
    config = model.config
    for block in model.blocks:
        small = [Expert(config.d_model, config.ff_width // active, config.n_layers) for _ in range(experts)]
        block.feed_forward = Mixture(small, config.d_model, active, balance)
