"""How hard a passage of the training text is to guess from the rest of that text.

A small model of bytes is the judge, since a tokenizer may itself have learnt a secret. It is counted from the text with
every copy of the passage left out. So a common phrase is easy, since its words also stand elsewhere, and a secret stays
hard however often it is repeated.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

COPY_BYTES = 20  # two places that share this many bytes are copies of each other
ORDER = 5  # a byte is guessed from the four before it
SMOOTHING = 8  # the weight of the guess from a shorter context, in counts
LENGTHS = (*range(1, ORDER + 1), COPY_BYTES)
_BASE = np.uint64(0x9E3779B97F4A7C15)
_PADDING = b"\xfe" * COPY_BYTES  # never occurs in UTF-8


@dataclass(frozen=True)
class Rarity:
    """One number for each byte of a passage."""

    bits: np.ndarray  # 0 for a byte that is certain, up to 8 for one that is pure chance
    copies: np.ndarray  # how often the text has this byte with its surroundings


def rarities(passages: Sequence[bytes], texts: Iterable[bytes]) -> list[Rarity]:
    joined = _PADDING + _PADDING.join(passages) + _PADDING
    counts, total = _counts(joined, texts)
    # The stretches of COPY_BYTES that hold a byte and those it is guessed from end at that byte, or soon after.
    reach = COPY_BYTES - ORDER + 1
    copies = sliding_window_view(np.pad(counts[COPY_BYTES], (0, reach - 1)), reach).max(axis=1)
    chance = np.full(len(joined), 1 / 256)
    for length in range(1, ORDER + 1):
        elsewhere = np.maximum(counts[length] - copies, 0)
        contexts = total if length == 1 else np.roll(counts[length - 1], 1)
        contexts_elsewhere = np.maximum(contexts - copies, elsewhere)
        chance = (elsewhere + SMOOTHING * chance) / (contexts_elsewhere + SMOOTHING)
    bits = np.minimum(-np.log2(chance), 8)
    found = []
    start = len(_PADDING)
    for passage in passages:
        place = slice(start, start + len(passage))
        found.append(Rarity(bits[place], copies[place]))
        start = place.stop + len(_PADDING)
    return found


def _counts(wanted: bytes, texts: Iterable[bytes]) -> tuple[dict[int, np.ndarray], int]:
    """By length, how often the texts have the bytes that end at each place in `wanted`. Then their size."""
    tables = {length: np.unique(hashes, return_inverse=True) for length, hashes in _hashes(wanted)}
    tallies = {length: np.zeros(len(known), np.int64) for length, (known, _) in tables.items()}
    total = 0
    for text in texts:
        total += len(text)
        for length, hashes in _hashes(text):
            known = tables[length][0]
            seen, times = np.unique(hashes, return_counts=True)
            places = np.searchsorted(known, seen).clip(max=len(known) - 1)
            matches = known[places] == seen
            tallies[length][places[matches]] += times[matches]
    return {length: np.pad(tallies[length][which], (length - 1, 0)) for length, (_, which) in tables.items()}, total


def _hashes(text: bytes) -> Iterator[tuple[int, np.ndarray]]:
    """For each of LENGTHS, the hash of every stretch of that many bytes."""
    values = np.frombuffer(text, np.uint8).astype(np.uint64)
    hashes = values
    for length in range(1, COPY_BYTES + 1):
        if length in LENGTHS:
            yield length, hashes
        hashes = hashes[:-1] * _BASE + values[length:]
