from torch import Tensor, nn

import lm


class ReluSquared(nn.Module):
    def __init__(self, width: int, hidden: int, layers: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden, bias=False), nn.Linear(hidden, width, bias=False)
        nn.init.normal_(self.up.weight, std=0.02)
        nn.init.normal_(self.down.weight, std=0.02 / (2 * layers) ** 0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x).relu().square())


@lm.idea
def relu_squared(model: lm.Model, ratio: float = 4.0) -> None:
    """A feed-forward with no gate, and relu(x) squared (Primer, So et al. 2021)."""
    width = model.config.d_model
    for block in model.blocks:
        block.feed_forward = ReluSquared(width, round(ratio * width), model.config.n_layers)
