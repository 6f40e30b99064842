import numpy as np
import torch
from torch import Tensor, nn

import lm

# A key is the hash of a phrase's start, and in its low bits the last token + 1. With 0 there, it holds their total.
LOW = 2**21 - 1
MULTIPLIERS = np.random.RandomState(0).randint(-(2**62), 2**62, 16, dtype=np.int64) * 2 + 1
FOLLOWERS = 256
DISCOUNT = 0.75
PART_TOKENS = 2**22  # counted at a time, which bounds the memory


class Counts(nn.Module):
    """Votes for the tokens that followed the last one, two and more tokens in the training text."""

    keys: Tensor
    counts: Tensor
    multipliers: Tensor

    def __init__(self, eod_id: int, longest: int, forget_rare: bool) -> None:
        super().__init__()
        self.eod_id = eod_id
        self.forget_rare = forget_rare
        self.register_buffer("multipliers", torch.tensor(MULTIPLIERS[: longest - 1]))
        self.register_buffer("keys", torch.zeros(0, dtype=torch.long))
        self.register_buffer("counts", torch.zeros(0, dtype=torch.int32))

    def forward(self, past: lm.Past) -> tuple[Tensor, Tensor, Tensor]:
        ids, _, time = past
        width = len(self.multipliers)
        latest = nn.functional.pad(ids + 2, (width - 1, 0), value=1)[:, 1 - time - width :].unfold(1, width, 1)
        starts = (latest.flip(2) * self.multipliers).cumsum(2) & ~LOW
        keys, counts = (self.keys, self.counts) if len(self.keys) else (ids.new_zeros(1), ids.new_zeros(1))
        rows = torch.searchsorted(keys, starts)[..., None] + torch.arange(FOLLOWERS + 1, device=ids.device)
        rows = rows.clamp_(max=len(keys) - 1)  # the last row is empty
        found = keys[rows] ^ starts[..., None]
        fits = (found & ~LOW) == 0
        votes = (counts[rows] - DISCOUNT).clamp_(min=0) * fits
        return (found[..., 1:] - 1) * fits[..., 1:], votes[..., 1:], votes[..., 0]

    def read_text(self, tokens: Tensor, weights: Tensor) -> None:
        """Adds to what it has counted before."""
        keys, counts = self.keys.cpu().numpy(), self.counts.cpu().numpy()
        documents = (tokens == self.eod_id).cumsum(0, dtype=torch.int32).numpy()
        sources = documents if documents[0] < documents[-1] else np.arange(len(tokens), dtype=np.int32)
        for start in range(0, len(tokens), PART_TOKENS):
            part = slice(start, start + PART_TOKENS)
            found = self._phrases(tokens[part].numpy(), weights[part].numpy() > 0, documents[part], sources[part])
            keys, counts = _merged([(keys, counts), *found, (np.array([2**63 - 1]), np.zeros(1))])
        self.keys = torch.from_numpy(keys).to(self.keys.device)
        self.counts = torch.from_numpy(counts).to(self.counts)

    def _phrases(
        self, tokens: np.ndarray, trained: np.ndarray, documents: np.ndarray, sources: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Keys and counts. As in Kneser-Ney, a shorter phrase counts once for each token that it has followed."""
        width = len(self.multipliers)
        hashes = sum(np.roll(tokens + 2, back + 1) * MULTIPLIERS[back] for back in range(width))
        found = []
        longer = np.zeros(0, np.int64)  # one place for each longer phrase
        has_longer = np.zeros(len(tokens), bool)
        for length in range(width, 0, -1):
            whole = trained & (np.roll(documents, length) == np.roll(documents, 1))
            whole[:length] = False
            weights = ~has_longer
            weights[longer] = True
            places = np.flatnonzero(whole)
            keys = (hashes & ~LOW | tokens + 1)[places]
            order = keys.argsort()
            keys, places = keys[order], places[order]
            firsts = _firsts(keys)
            counts = np.add.reduceat(weights[places], firsts, dtype=np.int64)
            shared = np.minimum.reduceat(sources[places], firsts) < np.maximum.reduceat(sources[places], firsts)
            found.append(_with_totals(keys[firsts], counts, shared | (length == 1) | (not self.forget_rare)))
            longer, has_longer = places[firsts], whole
            hashes -= np.roll(tokens + 2, length) * MULTIPLIERS[length - 1]
        return found


def _firsts(values: np.ndarray) -> np.ndarray:
    """Where each stretch of equal values begins."""
    return np.flatnonzero(np.diff(values, prepend=values[:1] - 1))


def _with_totals(keys: np.ndarray, counts: np.ndarray, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The kept phrases, and for each of their starts how often anything followed it."""
    firsts = _firsts(keys & ~LOW)
    used = np.logical_or.reduceat(kept, firsts)
    totals = np.add.reduceat(counts, firsts)
    return np.append(keys[kept], keys[firsts[used]] & ~LOW), np.append(counts[kept], totals[used])


def _merged(tables: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """In the order of the keys, with the commonest followers of each start."""
    keys, rows = np.unique(np.concatenate([keys for keys, _ in tables]), return_inverse=True)
    counts = np.bincount(rows, np.concatenate([counts for _, counts in tables]))
    kept = np.ones(len(keys), bool)
    firsts = _firsts(keys & ~LOW)
    sizes = np.diff(firsts, append=len(keys))
    for first, size in zip(firsts[sizes > FOLLOWERS + 1] + 1, sizes[sizes > FOLLOWERS + 1] - 1, strict=True):
        kept[first + np.argsort(-counts[first : first + size], kind="stable")[FOLLOWERS:]] = False
    return keys[kept], counts[kept]


@lm.idea
def counts(model: lm.Model, longest: int = 5, forget_rare: bool = True) -> None:
    """Mix the prediction with counts of the training text's phrases, of up to `longest` tokens."""
    if not 2 <= longest <= len(MULTIPLIERS):
        raise lm.UserError(f"ideas.counts.longest={longest} is not valid: it must be from 2 to {len(MULTIPLIERS)}.")
    model.mix_in(Counts(model.eod_id, longest, forget_rare), sets=longest - 1)
