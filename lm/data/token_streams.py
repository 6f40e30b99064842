"""Streams of tokens. Every document is preceded by the end-of-document token, so its first token is a target too.

Placeholders, and turns that their file marks as bad, are "marked". Their edges list each one's start and end in turn.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lm.data.reading.passages import MarkedTurn, Passage, cut, renamed
from lm.data.speakers import SOMEONE, name_among, usual_name
from lm.data.tokenizers.base import Tokenizer

BATCH_PASSAGES = 200
CHUNK_TOKENS = 1 << 20
STRETCH_TOKENS = 1000


def token_type(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")


def open_tokens(path: Path, tokenizer: Tokenizer) -> np.ndarray:
    return np.memmap(path, token_type(tokenizer), mode="r")


class Stream(NamedTuple):
    """The tokens of a text, with one source after the other."""

    tokens: np.ndarray
    marked: np.ndarray  # edges
    sizes: np.ndarray  # the number of tokens in each source

    def at(self, positions: np.ndarray) -> "Stream":
        """Keep the tokens at these positions. Those in one source must come before those in the next."""
        marked = self.marked
        if len(marked):
            stretch = marked.searchsorted(positions, "right")  # This number is odd within a marked stretch.
            borders = np.flatnonzero(np.diff(stretch, prepend=-1, append=-1))
            marked = np.column_stack([borders[:-1], borders[1:]])[stretch[borders[:-1]] % 2 == 1].ravel()
        sizes = np.diff(positions.searchsorted(self.sizes.cumsum()), prepend=0)
        return Stream(self.tokens[positions], marked, sizes)

    def cut(self, most: int | None, choose: Callable[[np.ndarray, int], np.ndarray]) -> "Stream":
        """Keep `most` tokens, from each source in proportion, at the positions that `choose(tokens, count)` gives."""
        if not most or most >= len(self.tokens):
            return self
        kept = []
        for start, tokens in zip(self.sizes.cumsum() - self.sizes, by_source(self.tokens, self.sizes), strict=True):
            if len(tokens):
                kept.append(start + choose(tokens, math.ceil(len(tokens) / len(self.tokens) * most)))
        return self.at(np.concatenate(kept))


def by_source(values: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """Divide an array that has a value for each token."""
    return np.split(values, sizes.cumsum()[:-1])


def role_for(name: str, tokenizer: Tokenizer, edition: int) -> str:
    """Find the tokenizer's name for a speaker. Since the fourth edition, an unknown one is `someone`, if it can be."""
    if edition < 4:  # Two Unicode forms of a name were two speakers then.
        same = (role for role in tokenizer.roles if usual_name(role) == usual_name(name))
        return name if name in tokenizer.roles else next(same, name)
    is_rare = not tokenizer.knows(name) and SOMEONE in tokenizer.roles
    return SOMEONE if is_rare else name_among(name, tokenizer.roles)


def in_own_names(passages: Iterable[Passage], tokenizer: Tokenizer, edition: int) -> Iterable[Passage]:
    return renamed(passages, lambda name: role_for(name, tokenizer, edition)) if edition > 1 else passages


def encode_passages(
    passages: Iterable[Passage], tokenizer: Tokenizer, edges: list[int] | None = None, done: int = 0
) -> Iterator[np.ndarray]:
    """Encode what follows `done` tokens, and add the edges of the marked turns and the placeholders to `edges`."""
    edges = [] if edges is None else edges
    document_start = cache(tokenizer.document_start)
    turn_start = cache(tokenizer.turn_start)
    turn_end = tokenizer.turn_end()
    placeholders = set(tokenizer.placeholder_ids)

    def stretches(passage: Passage) -> list[str]:
        text, role, opens_document = passage
        if role is None:
            return [tokenizer.as_written(text, None) if opens_document else text]
        return list(cut([tokenizer.as_written(text, role)]))

    passages = iter(passages)
    while batch := list(islice(passages, BATCH_PASSAGES)):
        texts = list(map(stretches, batch))
        encoded = iter(tokenizer.encode_stretches(list(chain(*texts))))
        tokens: list[int] = []
        for passage, own in zip(batch, texts, strict=True):
            ids = list(chain(*islice(encoded, len(own))))
            if passage.role is not None:
                ids = turn_start(passage.role) + ids + turn_end
            if passage.opens_document:
                ids = document_start(passage.role) + ids
            if isinstance(passage, MarkedTurn):
                edges += done + passage.opens_document, done + len(ids)  # A document's end is still learnt.
            elif not placeholders.isdisjoint(ids):
                edges += (edge for at, id in enumerate(ids, done) if id in placeholders for edge in (at, at + 1))
            tokens += ids
            done += len(ids)
        yield np.array(tokens, token_type(tokenizer))


def chunks(tokens: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, len(tokens), CHUNK_TOKENS):
        yield start, np.asarray(tokens[start : start + CHUNK_TOKENS])


def positions_of(tokens: np.ndarray, ids: list[int]) -> np.ndarray:
    return np.concatenate([start + np.flatnonzero(np.isin(chunk, ids)) for start, chunk in chunks(tokens)])


def followed_by(tokens: np.ndarray, positions: np.ndarray, ids: list[int]) -> np.ndarray:
    """Keep the positions at which the sequence `ids` starts."""
    positions = positions[positions + len(ids) <= len(tokens)]
    for offset, id in enumerate(ids):
        positions = positions[tokens[positions + offset] == id]
    return positions


def text_sizes(tokens: np.ndarray, tokenizer: Tokenizer, roles: Iterable[str]) -> np.ndarray:
    """Count the bytes of text in each token. What a chat format puts around the turns of `roles` is not text."""
    by_id = [len(tokenizer.token_bytes(id)) for id in range(tokenizer.vocab_size)]
    sizes = np.array(by_id, np.min_scalar_type(max(by_id)))[tokens]
    places_of = cache(lambda id: np.flatnonzero(tokens == id))
    end = tokenizer.turn_end()
    for role in roles:
        start = tokenizer.turn_start(role)
        for ids in tokenizer.document_start(role) + start, end + start, [*end, tokenizer.eod_id]:
            if any(by_id[id] for id in ids):
                sizes[followed_by(tokens, places_of(ids[0]), ids)[:, None] + np.arange(len(ids))] = 0
    return sizes


def shuffled(count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(count)  # NumPy never changes this generator's stream.


def sample_documents(tokens: np.ndarray, count: int) -> np.ndarray:
    """Choose the positions of `count` tokens, in shuffled documents: a file's first ones are often unlike the rest."""
    starts = positions_of(tokens, [tokens[0]])  # That is the end-of-document token.
    order = shuffled(len(starts))
    lengths = np.diff(starts, append=len(tokens))[order]
    new_starts = lengths.cumsum() - lengths
    taken = (count - new_starts).clip(0, lengths)
    return np.arange(count) + (starts[order] - new_starts).repeat(taken)


def even_stretches(tokens: np.ndarray, count: int) -> np.ndarray:
    """Choose the positions of `count` tokens, in short stretches at even distances."""
    stretches = math.ceil(count / STRETCH_TOKENS)
    places = np.arange(count)
    gaps_before = places * stretches // count
    return places + gaps_before * (len(tokens) - count) // stretches
