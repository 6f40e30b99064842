"""A little of the training text that a model does not train on, so that it can learn there whom to trust."""

import math
import zlib

import numpy as np

from lm.data.token_streams import positions_of

# More text gives surer weights, and is missed in training. Both costs are equal at about this times the root.
ROOTS = 12
MOST_TOKENS = 24_000
LARGEST_SHARE = 0.1


def choose_aside(tokens: np.ndarray, eod_id: int) -> np.ndarray:
    """For each token, whether it is set aside: whole documents, or else the end, as for validation text."""
    wanted = int(min(ROOTS * math.sqrt(len(tokens)), MOST_TOKENS, LARGEST_SHARE * len(tokens)))
    edges = np.append(positions_of(tokens, [eod_id]), len(tokens))
    spans = zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True)
    chosen = np.zeros(len(tokens), bool)
    taken = 0
    # By content, so that when the text has grown, a model is not tried on what it has learnt before.
    for start, end in sorted(spans, key=lambda span: zlib.crc32(tokens[slice(*span)].tobytes())):
        if taken + end - start <= 1.5 * wanted:
            chosen[start:end] = True
            taken += end - start
        if taken >= 0.75 * wanted:
            return chosen
    return np.arange(len(tokens)) >= len(tokens) - wanted


def edges_among(edges: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Where the edges of stretches come to lie among the tokens that are kept."""
    if not len(edges):
        return edges
    spans = np.append(0, kept.cumsum())[edges].reshape(-1, 2)
    return spans[spans[:, 0] < spans[:, 1]].ravel()
