"""The n-gram baseline: what counting alone scores, by interpolated, modified Kneser-Ney (Chen and Goodman 1998)."""

import zipfile
from contextlib import suppress

import numpy as np

from lm.data.cache import digest
from lm.data.corpus import Corpus
from lm.files import atomic
from lm.source import code_digest

ORDER = 5
MOST_TOKENS = 8_000_000  # Only the end of a longer training text is counted.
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
    predicted = np.full(len(val), 1 / vocab_size)
    ngrams = np.arange(vocab_size)  # each as the number of its context times vocab_size, plus its last token
    in_train, in_val = train, val  # the number of the n-gram that ends at each place
    val_contexts = np.zeros_like(val)
    for length in range(1, order):
        longer, in_longer = np.unique(in_train[:-1] * vocab_size + train[length:], return_inverse=True)
        endings = np.zeros(len(longer), np.int64)
        endings[in_longer] = in_train[1:]
        counts = np.bincount(endings, minlength=len(ngrams))  # continuation counts: of the different tokens before it
        predicted = _interpolated(predicted, ngrams // vocab_size, counts, val_contexts, in_val)
        val_contexts = np.append(UNSEEN, in_val[:-1])
        ngrams, in_train, in_val = longer, in_longer, _numbers(val_contexts * vocab_size + val, longer)
    counts = np.bincount(in_train, minlength=len(ngrams))
    return _interpolated(predicted, ngrams // vocab_size, counts, val_contexts, in_val)


def _numbers(wanted: np.ndarray, known: np.ndarray) -> np.ndarray:
    places = np.searchsorted(known, wanted)
    return np.where(np.append(known, UNSEEN)[places] == wanted, places, UNSEEN)


def _interpolated(
    shorter: np.ndarray, contexts: np.ndarray, counts: np.ndarray, val_contexts: np.ndarray, in_val: np.ndarray
) -> np.ndarray:
    """Each n-gram gives up a discount. A context's discounts are shared out by the `shorter` n-grams' probabilities."""
    discounts = _discounts(counts)[counts.clip(max=3)]
    size = max(contexts.max(initial=0), val_contexts.max()) + 2  # with a last place of 0, for UNSEEN
    totals = np.bincount(contexts, counts, size)[val_contexts]
    given_up = np.bincount(contexts, discounts, size)[val_contexts]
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
