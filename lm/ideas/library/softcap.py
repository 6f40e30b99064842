from torch import Tensor, nn

import lm


class Softcap(nn.Module):
    def __init__(self, cap: float) -> None:
        super().__init__()
        self.cap = cap

    def forward(self, logits: Tensor) -> Tensor:
        return self.cap * (logits / self.cap).tanh()


@lm.idea
def softcap(model: lm.Model, cap: float = 15.0) -> None:
    """Keep the logits smoothly within plus and minus `cap` (Gemma 2)."""
    model.head = nn.Sequential(model.head, Softcap(cap))
