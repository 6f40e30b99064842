"""How much of the validation text a model could have learnt by heart."""

import numpy as np

from lm.data.streams import CHUNK_TOKENS, chunks

RUN_BYTES = 50  # about ten words: shorter runs recur in any text
_BASE = 0x9E3779B97F4A7C15
_FILTER_BITS = 24


def shared_fraction(train: np.ndarray, val: np.ndarray, eod_id: int, bytes_per_token: float) -> float:
    """The share of validation tokens in a run, or a whole shorter document, that also occurs in training."""
    run_tokens = max(2, round(RUN_BYTES / bytes_per_token))
    val = np.asarray(val[:CHUNK_TOKENS])
    starts, ends, hashes = _runs(val, eod_id, run_tokens)
    wanted, which = np.unique(hashes, return_inverse=True)
    found = np.zeros(len(wanted), bool)
    # A table of leading bits rules out most of the training text far faster than a search.
    plausible = np.zeros(1 << _FILTER_BITS, bool)
    plausible[wanted >> (64 - _FILTER_BITS)] = True
    for _, chunk in chunks(train):
        seen = _runs(chunk, eod_id, run_tokens)[2]
        found |= np.isin(wanted, seen[plausible[seen >> (64 - _FILTER_BITS)]])
    depth = np.zeros(len(val) + 1, np.int64)
    np.add.at(depth, starts[found[which]], 1)
    np.add.at(depth, ends[found[which]], -1)
    return int(np.count_nonzero(depth.cumsum())) / max(1, int(np.count_nonzero(val != eod_id)))


def _runs(tokens: np.ndarray, eod_id: int, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The start, end and polynomial hash (modulo 2**64) of every run inside a document."""
    is_eod = tokens == eod_id
    document_end = np.append(np.flatnonzero(is_eod), len(tokens))[is_eod.cumsum()]
    room = document_end - np.arange(len(tokens))
    starts = np.flatnonzero(~is_eod & ((room >= length) | np.append(False, is_eod[:-1])))
    ends = starts + np.minimum(room[starts], length)
    powers, inverses = (np.full(len(tokens), pow(_BASE, sign, 2**64), np.uint64).cumprod() for sign in (1, -1))
    sums = np.append(np.uint64(0), ((tokens + np.uint64(1)) * powers).cumsum())
    return starts, ends, (sums[ends] - sums[starts]) * inverses[starts]
