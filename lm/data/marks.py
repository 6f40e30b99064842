"""Where the turns that a file marks as bad lie among the tokens.

Edges are alternately where such a turn begins, and the place after its end.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from lm.data import streams
from lm.data.held_out import shuffled
from lm.data.passages import MarkedTurn, Passage
from lm.data.tokenizer import Tokenizer


def encode_marked(passages: Iterable[Passage], tokenizer: Tokenizer, edges: "array[int]") -> Iterator[np.ndarray]:
    """As `streams.encode_passages`, adding to `edges` as it goes."""
    done = 0
    for is_marked, run in groupby(passages, lambda passage: isinstance(passage, MarkedTurn)):
        if is_marked:
            for turn in run:
                tokens = np.concatenate(list(streams.encode_passages([turn], tokenizer)))
                edges.extend([done + turn.opens_document, done + len(tokens)])  # a document's end is still learnt
                done += len(tokens)
                yield tokens
        else:
            for tokens in streams.encode_passages(run, tokenizer):
                done += len(tokens)
                yield tokens


def edges_within(edges: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Those of tokens[start:stop]."""
    spans = edges.clip(start, stop).reshape(-1, 2) - start
    return spans[spans[:, 0] < spans[:, 1]].ravel()


def edges_in_sample(edges: np.ndarray, tokens: np.ndarray, eod_id: int, count: int) -> np.ndarray:
    """Those of `streams.sample_documents`."""
    starts = streams.positions_of(tokens, [eod_id])
    order, new_starts = shuffled(len(starts)), np.empty_like(starts)
    lengths = np.diff(starts, append=len(tokens))[order]
    new_starts[order] = lengths.cumsum() - lengths
    documents = np.searchsorted(starts, edges[::2], side="right") - 1
    return edges_within(np.sort(edges + (new_starts - starts)[documents].repeat(2)), 0, count)
