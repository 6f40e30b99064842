"""An n-gram model of the training text, with Kneser-Ney counts, that keeps only the phrases that many places share."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

import lm

# A key is the hash of a phrase's start, and in its low bits the last token + 1. With 0 there, it holds their total.
LOW = 2**21 - 1
MULTIPLIERS = np.random.RandomState(0).randint(-(2**62), 2**62, 16, dtype=np.int64) * 2 + 1
FOLLOWERS = 256
DISCOUNT = 0.75
COPY_TOKENS = 10  # A passage of this length is a copy if the text has it elsewhere too.
COPY_LETTERS = 32  # This takes its place where the vocabulary is so small that a token is about a letter.
SMALL_VOCABULARY = 512
PART_TOKENS = 4096  # Places in one document are different parts of the text if they are this far apart.
MOST_ROWS = 5_000_000  # Each takes 12 bytes.
SHARD_TOKENS = 2**20  # So many places are counted at a time.

Table = tuple[np.ndarray, np.ndarray]  # keys and counts


class Counts(nn.Module):
    """Predicts the tokens that followed the last one, two and more tokens in the training text."""

    keys: Tensor
    counts: Tensor
    multipliers: Tensor
    first_copying_set = 2  # the phrases of four tokens or more

    def __init__(self, eod_id: int, longest: int, forget_rare: bool, copy_length: int = COPY_TOKENS) -> None:
        super().__init__()
        self.eod_id = eod_id
        self.longest = longest
        self.copy_length = copy_length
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
        """A phrase that was counted before gets the larger count, so reading a text again adds nothing."""
        ids = tokens.numpy()
        counted = (weights.numpy() > 0) & ~_copies(ids, self.eod_id, self.copy_length)
        keys, counts = self.keys[:-1].cpu().numpy(), self.counts[:-1].cpu().numpy()
        least = 0
        for places in _shards(ids, counted):
            keys, counts = _merged([(keys, counts), *self._phrases(ids, places)])
            if self.forget_rare and len(keys) >= MOST_ROWS:
                least = max(least, np.partition(counts, -MOST_ROWS)[-MOST_ROWS])
            kept = counts > least
            keys, counts = keys[kept], counts[kept]
        self.keys = torch.from_numpy(np.append(keys, 2**63 - 1)).to(self.keys.device)
        self.counts = torch.from_numpy(np.append(counts, np.int32(0))).to(self.counts)

    def phrase_keys(self, tokens: np.ndarray, ends: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices of those `ends` at which a phrase of that length lies within one document, and its key."""
        rows = np.flatnonzero(ends >= length - 1)
        for back in range(1, length - 1):
            rows = rows[tokens[ends[rows] - back] != self.eod_id]
        ends = ends[rows]
        starts = sum((tokens[ends - back] + 2) * MULTIPLIERS[back - 1] for back in range(1, length))
        return rows, starts & ~LOW | tokens[ends] + 1

    def _phrases(self, tokens: np.ndarray, places: np.ndarray) -> Iterator[Table]:
        """A phrase counts once for each kept phrase that extends it, as in Kneser-Ney, or else once for each part."""
        edges = np.flatnonzero(tokens == self.eod_id)
        documents = edges.searchsorted(places)
        positions = places + PART_TOKENS * documents  # So two documents are always far apart.
        sources = places - (places - np.append(0, edges + 1)[documents]) % PART_TOKENS
        for length in range(self.longest, 1, -1):
            rows, keys = self.phrase_keys(tokens, places, length)
            rows = rows[keys.argsort()]
            keys.sort()
            firsts = _firsts(keys)
            phrases = np.arange(len(firsts)).repeat(np.diff(firsts, append=len(keys)))
            with_sources = np.sort(phrases << 32 | sources[rows])
            counts = np.bincount(with_sources[_firsts(with_sources)] >> 32).astype(np.int32)
            kept = _in_three_parts(positions[rows], firsts, phrases) | (length == 2) | (not self.forget_rare)
            yield _with_totals(keys[firsts], counts, kept)
            sources[rows] = np.where(kept[phrases], len(tokens) + phrases, sources[rows])


def _copies(tokens: np.ndarray, eod_id: int, length: int) -> np.ndarray:
    """Marks every copy of a passage but the one in the longest document. At a document's start, any length counts."""
    edges = np.flatnonzero(tokens == eod_id)
    firsts = np.append(0, edges + 1)
    sizes = np.diff(firsts, append=len(tokens) + 1)

    def passages(ends: np.ndarray) -> Iterator[np.ndarray]:
        """Their places, from the end backwards. A short passage repeats its first place."""
        first = firsts[edges.searchsorted(ends)]
        return (np.maximum(ends - back, first) for back in range(length))

    def hashes(ends: np.ndarray) -> np.ndarray:
        hashed = np.zeros(len(ends), np.int64)
        for places in passages(ends):
            hashed = (hashed + tokens[places]) * MULTIPLIERS[0]
        return hashed

    starts = range(0, len(tokens), SHARD_TOKENS)
    shards = np.empty(len(tokens), np.uint16)
    for start in starts:
        ends = np.arange(start, min(start + SHARD_TOKENS, len(tokens)))
        shards[ends] = (hashes(ends) >> 32) % len(starts)
    copied = np.zeros(len(tokens), bool)
    for shard in range(len(starts)):
        members = np.flatnonzero(shards == shard)
        # Only a text that repeats one passage a million times needs this split.
        for ends in np.array_split(members, 1 + len(members) // (2 * SHARD_TOKENS)):
            longest_first = ends[np.argsort(-sizes[edges.searchsorted(ends)], kind="stable")]
            originals = np.unique(hashes(longest_first), return_index=True)[1]
            for places in passages(np.delete(longest_first, originals)):
                copied[places] = True
    return copied


def _shards(tokens: np.ndarray, counted: np.ndarray) -> Iterator[np.ndarray]:
    """The counted places, grouped by the token before them, so that all the places of a phrase come together."""
    sizes = np.bincount(tokens)
    ends = sizes.cumsum()
    # A token that would overfill a shard gets one of its own, and only a sample of its places if that is too small.
    numbers = (ends // SHARD_TOKENS + (ends - sizes) // SHARD_TOKENS).astype(np.uint16)
    shards = numbers[tokens[:-1]]
    for shard in np.unique(numbers):
        places = np.flatnonzero((shards == shard) & counted[1:])
        yield places[:: 1 + len(places) // (2 * SHARD_TOKENS)] + 1


def _firsts(values: np.ndarray) -> np.ndarray:
    """Where each stretch of equal values begins."""
    return np.flatnonzero(np.append(len(values) > 0, values[1:] != values[:-1]))


def _in_three_parts(positions: np.ndarray, firsts: np.ndarray, phrases: np.ndarray) -> np.ndarray:
    """For each phrase, whether it stands somewhere that is far from both its first position and its last."""
    after_first = positions - np.minimum.reduceat(positions, firsts)[phrases]
    before_last = np.maximum.reduceat(positions, firsts)[phrases] - positions
    return np.logical_or.reduceat(np.minimum(after_first, before_last) >= PART_TOKENS, firsts)


def _with_totals(keys: np.ndarray, counts: np.ndarray, kept: np.ndarray) -> Table:
    """The kept phrases, and for each of their starts how often anything followed it."""
    firsts = _firsts(keys & ~LOW)
    used = np.logical_or.reduceat(kept, firsts)
    totals = np.add.reduceat(counts, firsts, dtype=np.int32)
    return np.append(keys[kept], keys[firsts[used]] & ~LOW), np.append(counts[kept], totals[used])


def _merged(tables: list[Table]) -> Table:
    """In the order of the keys, each with its largest count, and with the commonest followers of each start."""
    keys, counts = map(np.concatenate, zip(*tables, strict=True))
    counts = counts[keys.argsort(kind="stable")]
    keys.sort(kind="stable")
    firsts = _firsts(keys)
    keys, counts = keys[firsts], np.maximum.reduceat(counts, firsts)
    kept = np.ones(len(keys), bool)
    firsts = np.flatnonzero(keys & LOW == 0)
    sizes = np.diff(firsts, append=len(keys))
    for first, size in zip(firsts[sizes > FOLLOWERS + 1] + 1, sizes[sizes > FOLLOWERS + 1] - 1, strict=True):
        kept[first + np.argsort(-counts[first : first + size], kind="stable")[FOLLOWERS:]] = False
    return keys[kept], counts[kept]


@lm.idea
def counts(model: lm.Model, longest: int = 5, forget_rare: bool = True) -> None:
    """Mix the prediction with n-gram counts of the training text, for n up to `longest`."""
    if not 2 <= longest <= len(MULTIPLIERS):
        raise lm.UserError(f"ideas.counts.longest={longest} is not valid: it must be from 2 to {len(MULTIPLIERS)}.")
    copy_length = COPY_LETTERS if model.vocab_size < SMALL_VOCABULARY else COPY_TOKENS
    model.mix_in(Counts(model.eod_id, longest, forget_rare, copy_length), sets=longest - 1)
