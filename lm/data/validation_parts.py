"""The validation text in parts, by speaker and symbol, so that runs which mask differently can be compared."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lm.data.batches import trained_flags
from lm.data.corpus import Corpus
from lm.data.speakers import usual_name

Mask = tuple[str, str]  # "role" or "symbol", and its name


@dataclass(frozen=True, eq=False)
class Parts:
    """The tokens of one part are left out by the same masks."""

    labels: np.ndarray  # each token's part
    masks: list[list[Mask]]  # for each part
    counted: np.ndarray  # for each token, whether it is a target and not marked as bad
    sizes: np.ndarray  # each token's bytes

    def totals(self, values: np.ndarray | int) -> list[float]:
        """By part, of a value for each token."""
        return np.bincount(self.labels, values * self.counted, len(self.masks)).tolist()


def validation_parts(corpus: Corpus) -> Parts:
    tokenizer = corpus.tokenizer
    labels = np.zeros(len(corpus.val), np.int64)
    masks: list[list[Mask]] = [[]]
    for mask, covered in _masked_tokens(corpus):
        divided, pieces = np.unique(labels[covered], return_inverse=True)
        labels[covered] = len(masks) + pieces
        # A mask that covers nothing here still gets a part, which shows that it was looked for.
        masks += [[*masks[part], mask] for part in divided] or [[mask]]
    ids, places = np.unique(corpus.val, return_inverse=True)
    sizes = np.array([len(tokenizer.token_bytes(int(id))) for id in ids])[places]
    return Parts(labels, masks, trained_flags(corpus.val, tokenizer, [], [], corpus.val_marked), sizes)


def _masked_tokens(corpus: Corpus) -> Iterator[tuple[Mask, np.ndarray]]:
    tokenizer = corpus.tokenizer
    present = set(np.unique(corpus.val).tolist())
    for role in tokenizer.roles:
        if present.issuperset(tokenizer.turn_start(role)):
            yield ("role", usual_name(role)), ~trained_flags(corpus.val, tokenizer, [], [role])
    for symbol in corpus.symbols:
        yield ("symbol", symbol), corpus.val == tokenizer.token_id(symbol)
