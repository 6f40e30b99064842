"""How much of a model's own text is copied word for word from the text that it was trained on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Copying:
    sampled_bytes: int
    copied_bytes: int  # in passages of at least `min_bytes`
    samples_with_copies: int
    longest_bytes: int
    longest_passage: str

    @property
    def copied_fraction(self) -> float:
        return self.copied_bytes / max(1, self.sampled_bytes)

    def __add__(self, other: "Copying") -> "Copying":
        longer = max(self, other, key=lambda part: part.longest_bytes)
        return Copying(
            sampled_bytes=self.sampled_bytes + other.sampled_bytes,
            copied_bytes=self.copied_bytes + other.copied_bytes,
            samples_with_copies=self.samples_with_copies + other.samples_with_copies,
            longest_bytes=longer.longest_bytes,
            longest_passage=longer.longest_passage,
        )


def find_copies(samples: Sequence[str], training_texts: Iterable[str], min_bytes: int) -> Copying:
    """Exact, in one pass over the training text. Lengths are in UTF-8 bytes, so they mean much the same in any script.

    Any shared passage of `min_bytes` covers a whole block of half that size, so only those blocks are looked up.
    """
    block, encoded = (min_bytes + 1) // 2, [sample.encode() for sample in samples]
    places = defaultdict(list)
    for row, sample in enumerate(encoded):
        for start in range(len(sample) - block + 1):
            places[sample[start : start + block]].append((row, start))
    copied, longest = [np.zeros(len(sample), bool) for sample in encoded], b""
    for text in map(str.encode, training_texts):
        for at in range(0, len(text) - block + 1, block):
            for row, start in places.get(text[at : at + block], ()):
                sample = encoded[row]
                before = _shared_length(
                    sample[max(0, start - block) : start][::-1], text[max(0, at - block) : at][::-1]
                )
                if before == block:
                    continue  # the block before this one has found the passage
                passage = slice(start - before, start + _shared_length(sample[start:], text[at : at + len(sample)]))
                if passage.stop - passage.start >= min_bytes:
                    copied[row][passage] = True
                    longest = max(longest, sample[passage], key=len)
    return Copying(
        sampled_bytes=sum(map(len, encoded)),
        copied_bytes=sum(int(flags.sum()) for flags in copied),
        samples_with_copies=sum(bool(flags.any()) for flags in copied),
        longest_bytes=len(longest),
        longest_passage=longest.decode(errors="ignore"),
    )


def _shared_length(one: bytes, other: bytes) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
