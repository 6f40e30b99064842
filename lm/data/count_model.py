"""The n-gram baseline: what counting alone scores, by interpolated, modified Kneser-Ney (Chen and Goodman 1998)."""

import zipfile
from contextlib import suppress

import numpy as np

from lm.data.cache import digest
from lm.data.corpus import Corpus
from lm.files import atomic
from lm.source import code_digest

ORDER = 5
MOST_TOKENS = 8_000_000  # the last so many of the training text
USUAL_DISCOUNTS = 0.0, 0.5, 1.0, 1.5  # by count, where a short text gives no estimate
UNSEEN = -1


def count_losses(corpus: Corpus) -> np.ndarray:
    """Compute each validation token's loss in nats. They are kept beside the tokens, if the cache is writable."""
    key = digest(corpus.fingerprint, code_digest("data/count_model.py"))
    file = corpus.folder / f".counts-{key[:16]}.npz"
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(file) as stored:
        return stored["nats"]
    nats = -np.log(probabilities(corpus.train[-MOST_TOKENS:], corpus.val, corpus.tokenizer.vocab_size))
    nats *= corpus.val_scored.flags
    with suppress(OSError), atomic(file) as draft, draft.open("wb") as out:
        np.savez(out, nats=nats)
    return nats


def probabilities(train: np.ndarray, val: np.ndarray, vocab_size: int, order: int = ORDER) -> np.ndarray:
    """Give the probability of each token of `val`, given those before it. The n-grams are numbered by length."""
    train = np.asarray(train, np.int64)
    val = np.asarray(val, np.int64)
    chances = np.full(len(val), 1 / vocab_size)
    phrases = np.arange(vocab_size)  # each as its start's number times vocab_size, plus its last token
    in_train, in_val = train, val  # the number of the phrase that ends at each place
    val_starts = np.zeros_like(val)
    for length in range(1, order + 1):
        if length == order:
            counts = np.bincount(in_train, minlength=len(phrases))
            return _interpolated(chances, phrases // vocab_size, counts, val_starts, in_val)
        longer, in_longer = np.unique(in_train[:-1] * vocab_size + train[length:], return_inverse=True)
        endings = np.zeros(len(longer), np.int64)
        endings[in_longer] = in_train[1:]
        counts = np.bincount(endings, minlength=len(phrases))  # of the tokens that it has followed
        chances = _interpolated(chances, phrases // vocab_size, counts, val_starts, in_val)
        val_starts = np.append(UNSEEN, in_val[:-1])
        phrases, in_train, in_val = longer, in_longer, _numbers(val_starts * vocab_size + val, longer)
    return chances


def _numbers(wanted: np.ndarray, known: np.ndarray) -> np.ndarray:
    places = np.searchsorted(known, wanted)
    return np.where(np.append(known, UNSEEN)[places] == wanted, places, UNSEEN)


def _interpolated(
    shorter: np.ndarray, starts: np.ndarray, counts: np.ndarray, val_starts: np.ndarray, in_val: np.ndarray
) -> np.ndarray:
    """Each phrase gives up a discount, and those of one start are shared out by the `shorter` phrases' chances."""
    discounts = _discounts(counts)[counts.clip(max=3)]
    size = max(starts.max(initial=0), val_starts.max()) + 2  # with a last place of 0, for UNSEEN
    totals = np.bincount(starts, counts, size)[val_starts]
    given_up = np.bincount(starts, discounts, size)[val_starts]
    kept = np.append(counts - discounts, 0)[in_val]
    return np.where(totals > 0, (kept + given_up * shorter) / totals.clip(min=1), shorter)


def _discounts(counts: np.ndarray) -> np.ndarray:
    _, *how_many, _ = np.bincount(counts.clip(max=5), minlength=6)
    if all(how_many):
        share = how_many[0] / (how_many[0] + 2 * how_many[1])
        estimates = [count - (count + 1) * share * how_many[count] / how_many[count - 1] for count in (1, 2, 3)]
        if min(estimates) > 0:
            return np.array([0, *estimates])
    return np.array(USUAL_DISCOUNTS)
