"""The validation text in blocks, whose scores show how much a result owes to the choice of that text."""

import numpy as np

BLOCKS = 20
FEWEST_BLOCKS = 10  # of equal size, or what amounts to that; fewer say too little of their scatter


def blocks_of(tokens: np.ndarray, sizes: np.ndarray, eod_id: int) -> np.ndarray:
    """Give each token a block: of whole documents, if there are enough. It goes by bytes, so all tokenizers agree."""
    total = max(1, sizes.sum())
    even = ((sizes.cumsum() - sizes) * BLOCKS // total).clip(max=BLOCKS - 1)
    document_starts = np.maximum.accumulate(np.where(tokens == eod_id, np.arange(len(tokens)), 0))
    by_document = even[document_starts]
    shares = np.bincount(by_document, sizes) / total
    return by_document if (shares**2).sum() <= 1 / FEWEST_BLOCKS else even
