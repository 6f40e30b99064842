"""Finds the turns of a chat in its tokens, to mask them."""

from collections.abc import Iterator, Sequence

import numpy as np

from lm.data.token_streams import positions_of
from lm.data.tokenizers.own import Tokenizer
from lm.data.tokenizers.published import PublishedTokenizer

Spans = tuple[np.ndarray, np.ndarray]  # first positions, and those after the last


def masked_edges(tokens: np.ndarray, tokenizer: Tokenizer, roles: Sequence[str]) -> np.ndarray:
    """Alternately where a masked stretch begins, and the place after its end.

    A turn of these roles is masked from its role token to its end-of-turn token. So is all that an imported model's
    chat format puts around the other turns, which leaves their text and their end-of-turn tokens.
    """
    if not roles or tokenizer.end_of_turn_id is None:
        return np.empty(0, np.int64)
    turn_ends = positions_of(tokens, [tokenizer.end_of_turn_id]) + 1
    if isinstance(tokenizer, PublishedTokenizer):
        return _merged(list(_published_spans(tokens, tokenizer, roles, turn_ends)), len(tokens))
    starts = positions_of(tokens, [tokenizer.role_id(role) for role in roles])
    return np.column_stack([starts, _next(turn_ends, starts, len(tokens))]).ravel()


def _published_spans(
    tokens: np.ndarray, tokenizer: Tokenizer, roles: Sequence[str], turn_ends: np.ndarray
) -> Iterator[Spans]:
    """A role's name is ordinary text here, so it counts only after the control token that ends a turn or a document."""
    documents, after_turns = positions_of(tokens, [tokenizer.eod_id]), turn_ends + len(tokenizer.turn_end()) - 1
    yield turn_ends, after_turns
    ends_of_chats = np.intersect1d(documents, after_turns)
    yield ends_of_chats, ends_of_chats + 1

    for role in tokenizer.roles:
        preamble, start = tokenizer.document_start(role), tokenizer.turn_start(role)
        chats = _followed_by(tokens, documents, preamble + start)
        yield chats + 1, chats + len(preamble)
        starts = np.append(chats + len(preamble), _followed_by(tokens, after_turns, start))
        is_masked = start in map(tokenizer.turn_start, roles)
        yield starts, _next(turn_ends, starts, len(tokens)) if is_masked else starts + len(start)


def _followed_by(tokens: np.ndarray, positions: np.ndarray, ids: list[int]) -> np.ndarray:
    positions = positions[positions + len(ids) <= len(tokens)]
    for offset, id in enumerate(ids):
        positions = positions[tokens[positions + offset] == id]
    return positions


def _next(ends: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    return np.append(ends, length)[np.searchsorted(ends, starts, side="right")]


def _merged(spans: list[Spans], length: int) -> np.ndarray:
    starts, ends = (np.sort(np.concatenate(side)).clip(max=length) for side in zip(*spans, strict=True))
    apart = starts[1:] > ends[:-1]
    edges = np.column_stack([np.append(starts[:1], starts[1:][apart]), np.append(ends[:-1][apart], ends[-1:])])
    return edges[edges[:, 0] < edges[:, 1]].ravel()
