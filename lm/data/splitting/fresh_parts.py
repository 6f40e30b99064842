"""Parts of the training text to score on, for when the validation text has already been used to choose.

The text falls into pieces: whole documents, and stretches of long ones. Their content puts them in an order, which is
cut into parts. So no two parts share text, and copies of a piece stay together.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from lm.data.config import FRESH_PARTS
from lm.data.reading.passages import Part, Passage, by_document
from lm.data.splitting.documents import ContentHash, History, TextStats
from lm.data.splitting.held_out import MOST_BYTES
from lm.errors import UserError


def fresh_part(text: Part, number: int, earlier: History) -> np.ndarray:
    """Find the edges of that part, in characters. What the starting model was trained on is in no part."""
    documents = TextStats.of(text("Reading"))
    known = earlier.trained_starts(text("Comparing")) if earlier else np.zeros_like(documents.lengths)
    new = (documents.lengths - known)[np.unique(documents.keys, return_index=True)[1]].sum()
    size = min(new / FRESH_PARTS, MOST_BYTES * documents.lengths.sum() / documents.bytes)
    which = " that is new to the model of train.init_from" if earlier else ""
    too_little = UserError(f"data.path has too little text{which} to hold out a fresh part of it. Add text.")
    if size < 2:
        raise too_little

    pieces = _pieces(text("Dividing"), longest=int(size / 2))  # short enough to leave no part empty
    keys, lengths, document, start = np.fromiter(pieces, np.dtype((np.uint64, 4))).T
    distinct, firsts = np.unique(keys, return_index=True)
    is_new = ~np.isin(distinct, keys[start < known[document]])
    sizes = lengths[firsts] * is_new
    parts = (sizes.cumsum() - sizes / 2) // max(1, min(size, sizes.sum() / FRESH_PARTS))
    chosen = np.isin(keys, distinct[is_new & (parts == number)])
    if not chosen.any():
        raise too_little
    return (lengths.cumsum() - lengths)[np.diff(chosen, prepend=False)]


def _pieces(passages: Iterable[Passage], longest: int) -> Iterator[tuple[int, int, int, int]]:
    """Give each piece's key and length, its document's number, and where in that it starts."""
    for number, document in enumerate(by_document(passages)):
        content = ContentHash()
        start = done = 0
        for passage in document:
            text = passage.text
            while head := text[: start + longest - done]:
                content.add(head)
                done += len(head)
                text = text[len(head) :]
                if done == start + longest:
                    yield content.key, longest, number, start
                    content = ContentHash()
                    start = done
        if done > start:
            yield content.key, done - start, number, start
