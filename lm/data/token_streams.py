"""Streams of tokens. Every document is preceded by the end-of-document token, so its first token is a target too.

The edges of a stream are alternately where a placeholder or a turn that is marked as bad begins, and the place after.
"""

from array import array
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import chain, groupby
from pathlib import Path

import numpy as np

from lm.data.reading.passages import MarkedTurn, Passage, cut
from lm.data.speakers import SOMEONE, name_among, usual_name
from lm.data.splitting.held_out import shuffled
from lm.data.tokenizers.base import Tokenizer

BATCH_CHARACTERS = 500_000
CHUNK_TOKENS = 1 << 20
STRETCH_TOKENS = 1000


def token_type(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")


def open_tokens(path: Path, tokenizer: Tokenizer) -> np.ndarray:
    return np.memmap(path, token_type(tokenizer), mode="r")


def write_tokens(path: Path, arrays: Iterable[np.ndarray]) -> None:
    with path.open("wb") as file:
        file.writelines(array.tobytes() for array in arrays)


def role_for(name: str, tokenizer: Tokenizer, edition: int) -> str:
    """What the tokenizer calls a speaker. Since the fourth edition, a stranger is one of a log's rare speakers."""
    if edition < 4:  # two Unicode forms were two names
        same = (role for role in tokenizer.roles if usual_name(role) == usual_name(name))
        return name if name in tokenizer.roles else next(same, name)
    is_rare = not tokenizer.knows(name) and SOMEONE in tokenizer.roles
    return SOMEONE if is_rare else name_among(name, tokenizer.roles)


def in_own_names(passages: Iterable[Passage], tokenizer: Tokenizer, edition: int) -> Iterator[Passage]:
    own_name = cache(partial(role_for, tokenizer=tokenizer, edition=edition))
    for passage in passages:
        name = passage.role and own_name(passage.role)
        yield passage if name == passage.role else passage._replace(role=name)


def encode_marked(passages: Iterable[Passage], tokenizer: Tokenizer, edges: "array[int]") -> Iterator[np.ndarray]:
    """As `encode_passages`, adding to `edges` as it goes."""
    done = 0
    for is_marked, run in groupby(passages, lambda passage: isinstance(passage, MarkedTurn)):
        if is_marked:
            for turn in run:
                tokens = np.concatenate(list(encode_passages([turn], tokenizer)))
                edges.extend([done + turn.opens_document, done + len(tokens)])  # a document's end is still learnt
                done += len(tokens)
                yield tokens
        else:
            for tokens in encode_passages(run, tokenizer):
                done += len(tokens)
                yield tokens


def with_placeholders_marked(edges: "array[int]", tokens: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    turns = np.array(edges, np.int64)
    if not tokenizer.placeholder_ids:
        return turns
    places = positions_of(tokens, tokenizer.placeholder_ids)
    places = places[np.searchsorted(turns, places, side="right") % 2 == 0]
    return np.sort(np.concatenate([turns, places, places + 1]))


def encode_passages(passages: Iterable[Passage], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    def encode(items: list[str | list[int]]) -> np.ndarray:
        encoded = iter(tokenizer.encode_stretches([item for item in items if isinstance(item, str)]))
        ids = chain.from_iterable(next(encoded) if isinstance(item, str) else item for item in items)
        return np.fromiter(ids, token_type(tokenizer))

    batch = []
    size = 0
    for item in _texts_and_ids(passages, tokenizer):
        batch.append(item)
        size += len(item)
        if size >= BATCH_CHARACTERS:
            yield encode(batch)
            batch = []
            size = 0
    yield encode(batch)


def _texts_and_ids(passages: Iterable[Passage], tokenizer: Tokenizer) -> Iterator[str | list[int]]:
    document_start = cache(tokenizer.document_start)
    turn_start = cache(tokenizer.turn_start)
    turn_end = tokenizer.turn_end()
    for text, role, opens_document in passages:
        if opens_document:
            yield document_start(role)
        if role is None:
            yield tokenizer.as_written(text, None) if opens_document else text
        else:
            yield turn_start(role)
            yield from cut([tokenizer.as_written(text, role)])
            yield turn_end


def chunks(tokens: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, len(tokens), CHUNK_TOKENS):
        yield start, np.asarray(tokens[start : start + CHUNK_TOKENS])


def positions_of(tokens: np.ndarray, ids: list[int]) -> np.ndarray:
    return np.concatenate([start + np.flatnonzero(np.isin(chunk, ids)) for start, chunk in chunks(tokens)])


def followed_by(tokens: np.ndarray, positions: np.ndarray, ids: list[int]) -> np.ndarray:
    positions = positions[positions + len(ids) <= len(tokens)]
    for offset, id in enumerate(ids):
        positions = positions[tokens[positions + offset] == id]
    return positions


def text_sizes(tokens: np.ndarray, tokenizer: Tokenizer, roles: Iterable[str]) -> np.ndarray:
    """The bytes of text in each token. What a chat format spells around the turns of `roles` is no text."""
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


def count_text(tokens: np.ndarray, tokenizer: Tokenizer) -> tuple[int, int]:
    """The documents and the bytes that the tokens stand for."""
    counts = np.sum([np.bincount(chunk, minlength=tokenizer.vocab_size) for _, chunk in chunks(tokens)], axis=0)
    text_bytes = sum(int(count) * len(tokenizer.token_bytes(id)) for id, count in enumerate(counts))
    return int(counts[tokenizer.eod_id]), text_bytes


def edges_within(edges: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Those of tokens[start:stop]."""
    spans = edges.clip(start, stop).reshape(-1, 2) - start
    return spans[spans[:, 0] < spans[:, 1]].ravel()


def sample_documents(tokens: np.ndarray, eod_id: int, count: int) -> Iterator[np.ndarray]:
    """`count` tokens of shuffled documents: the first ones in the files are often unlike the rest."""
    starts = np.append(positions_of(tokens, [eod_id]), len(tokens))
    for index in shuffled(len(starts) - 1):
        document = tokens[starts[index] : starts[index + 1]][:count]
        yield from (chunk for _, chunk in chunks(document))
        if (count := count - len(document)) == 0:
            return


def edges_in_sample(edges: np.ndarray, tokens: np.ndarray, eod_id: int, count: int) -> np.ndarray:
    """Those of `sample_documents`."""
    starts = positions_of(tokens, [eod_id])
    order = shuffled(len(starts))
    lengths = np.diff(starts, append=len(tokens))[order]
    new_starts = (lengths.cumsum() - lengths)[order.argsort()]
    documents = np.searchsorted(starts, edges[::2], side="right") - 1
    return edges_within(np.sort(edges + (new_starts - starts)[documents].repeat(2)), 0, count)


def even_stretches(length: int, count: int) -> np.ndarray:
    """For each of so many tokens, whether it is among `count` that lie in stretches at even distances."""
    stretches = -(-count // STRETCH_TOKENS)
    places = np.arange(count)
    gaps_before = places * stretches // count
    kept = np.zeros(length, bool)
    kept[places + gaps_before * (length - count) // stretches] = True
    return kept
