import torch
from torch import Tensor, nn

import lm

FADING_TOKENS = 30
YOUNGEST = 4  # in tokens. Predicting what was just written would make the model repeat itself.


class Recent(nn.Module):
    """Predicts what followed the earlier positions that have a similar state, or the same last one or two tokens."""

    first_copying_set = 0

    def __init__(self, eod_id: int, sharpness: float) -> None:
        super().__init__()
        self.eod_id = eod_id
        self.sharpness = sharpness

    def forward(self, past: lm.Past) -> tuple[Tensor, Tensor, Tensor]:
        ids, hidden, time = past
        places = torch.arange(ids.size(1), device=ids.device)
        ages = places[-time:, None] - places
        documents = ((ids == self.eod_id) | (ids.roll(1, 1) < 0)).cumsum(1).where(ids >= 0, -1)
        nearness = (1 + ages.clamp(min=0) / FADING_TOKENS).rsqrt() * (ages >= YOUNGEST)
        followers = ids.roll(-1, 1)
        before = nn.functional.pad(ids, (1, -1), value=-1)
        stutters = (followers == ids) | (followers == before)  # votes for those would keep them going
        seen = nearness * (_same(documents, time) & ~stutters[:, None])

        lengths = hidden.norm(dim=2, keepdim=True) + 1e-6
        cosines = (hidden[:, -time:] / lengths[:, -time:]) @ hidden.mT / lengths.mT
        alike = cosines.sub_(1).mul_(self.sharpness).exp_().mul_(seen)
        one = seen * _same(ids, time)
        two = one * _same(before, time)
        return followers[:, None, None], torch.stack((alike, one, two), 2), seen.sum(2, keepdim=True)


def _same(values: Tensor, time: int) -> Tensor:
    """For each of the last places and each place, whether they have one value."""
    return values[:, -time:, None] == values[:, None]


@lm.idea
def recent(model: lm.Model, sharpness: float = 6.0) -> None:
    """Mix the prediction with what came next earlier in this document (after Grave et al. 2017)."""
    model.mix_in(Recent(model.eod_id, sharpness), sets=3)
