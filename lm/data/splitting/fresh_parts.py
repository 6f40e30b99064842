"""Parts of the training text to score on, for when the validation text has already been used to choose.

The text falls into pieces: whole documents, and stretches of long ones. Their content puts them in an order, which is
cut into parts. So no two parts share text, and copies of a piece stay together.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from lm.data.config import FRESH_PARTS
from lm.data.reading.passages import Passage, by_document
from lm.data.splitting.documents import Content, History, Ledger
from lm.data.splitting.held_out import MOST_BYTES
from lm.errors import UserError

Part = Callable[[str], Iterator[Passage]]  # reads the part afresh, under a progress bar with this title


def hold_out(text: Part, number: int, earlier: History) -> tuple[Part, Part]:
    """The text without that part, and the part. What the starting model was trained on is in no part."""
    documents = Ledger()
    deque(documents.watch(text("Reading")), maxlen=0)
    known = np.zeros_like(documents.lengths)  # of each document's first characters
    if earlier:
        known[:] = [earlier.trained_start(p.text for p in document) for document in by_document(text("Comparing"))]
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
    edges = (lengths.cumsum() - lengths)[np.diff(chosen, prepend=False)].tolist()
    return partial(_side, text, edges, False), partial(_side, text, edges, True)


def _pieces(passages: Iterable[Passage], longest: int) -> Iterator[tuple[int, int, int, int]]:
    """Each one's key and length, its document's number, and where in that it starts."""
    for number, document in enumerate(by_document(passages)):
        content = Content()
        start = done = 0
        for passage in document:
            text = passage.text
            while head := text[: start + longest - done]:
                content.add(head)
                done += len(head)
                text = text[len(head) :]
                if done == start + longest:
                    yield content.key, longest, number, start
                    content = Content()
                    start = done
        if done > start:
            yield content.key, done - start, number, start


def _side(text: Part, edges: list[int], inside: bool, title: str) -> Iterator[Passage]:
    """`edges` are the characters at which the part begins and ends, in turn. What follows a gap opens a document."""
    position = 0
    was_wanted = False
    for passage in text(title):
        end = position + len(passage.text)
        within = edges[bisect.bisect_right(edges, position) : bisect.bisect_left(edges, end)]
        for first, last in itertools.pairwise([position, *within, end]):
            opens = passage.opens_document and first == position
            is_wanted = bisect.bisect_right(edges, first) % 2 == inside if opens or last > first else was_wanted
            if is_wanted:
                stretch = passage.text[first - position : last - position]
                yield passage._replace(text=stretch, opens_document=opens or not was_wanted)
            was_wanted = is_wanted
        position = end
