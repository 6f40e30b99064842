"""A part of the training text that a model does not train on: for the mixer's weights, or for the trials of a rate."""

import math
import zlib

import numpy as np

from lm.data.token_streams import positions_of

# More text gives the mixer surer weights, and is missed in training. Both costs are equal at this times the root.
ROOTS = 12
MOST_TOKENS = 24_000
LARGEST_SHARE = 0.1


def tokens_for_mixer(training_tokens: int) -> float:
    return min(ROOTS * math.sqrt(training_tokens), MOST_TOKENS)


def choose_aside(tokens: np.ndarray, eod_id: int, is_new: np.ndarray, wanted: float) -> np.ndarray:
    """Flag the tokens to set aside: whole documents, or else the end. Only new tokens count as `wanted`."""
    new_before = np.append(0, is_new).cumsum(dtype=np.min_scalar_type(len(tokens)))
    new = int(new_before[-1])
    wanted = int(min(wanted, LARGEST_SHARE * len(tokens), new / 2))
    edges = np.append(positions_of(tokens, [eod_id]), len(tokens))
    spans = zip(edges[:-1].tolist(), edges[1:].tolist(), np.diff(new_before[edges]).tolist(), strict=True)
    chosen = np.zeros(len(tokens), bool)
    taken = 0
    # By content, so that a continued model sets aside what its parent did.
    for start, end, size in sorted(spans, key=lambda span: zlib.crc32(tokens[span[0] : span[1]].tobytes())):
        if 0 < size <= 1.5 * wanted - taken:
            chosen[start:end] = True
            taken += size
        if taken >= 0.75 * wanted:
            return chosen
    return (new_before[:-1] >= new - wanted) & (new_before[:-1] < new)
