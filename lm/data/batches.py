"""Training batches as a pure function of the step, so that resuming needs no state."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lm.data.corpus import Corpus
from lm.data.masks import masked_edges
from lm.data.token_streams import chunks, count_text, positions_of
from lm.data.tokenizers.own import Tokenizer
from lm.errors import UserError, require
from lm.ops import IGNORE

Edges = Sequence[int] | np.ndarray  # alternately where a stretch begins, and the place after its end


class LossMask:
    """Which tokens of a stream are never targets: those of `loss.ignore_*`, and turns that are marked as bad."""

    def __init__(
        self, tokens: np.ndarray, tokenizer: Tokenizer, symbols: Sequence[str], roles: Sequence[str], marked: Edges
    ) -> None:
        self.tokens = np.asarray(tokens)
        self._ids = [tokenizer.token_id(symbol) for symbol in symbols]
        self._stretches = [edges for edges in (masked_edges(tokens, tokenizer, roles), marked) if len(edges)]

    def __bool__(self) -> bool:
        return bool(self._ids or self._stretches)

    def covers(self, positions: np.ndarray) -> np.ndarray:
        covered = np.isin(self.tokens[positions], self._ids)
        for edges in self._stretches:
            covered |= np.searchsorted(edges, positions, side="right") % 2 == 1
        return covered


@dataclass(frozen=True, eq=False)
class TrainedTokens:
    """The targets in a held-out stream that training would not have masked."""

    flags: np.ndarray  # one for each token of the stream
    count: int
    bytes: int


def trained_flags(
    tokens: np.ndarray, tokenizer: Tokenizer, symbols: Sequence[str], roles: Sequence[str], marked: Edges = ()
) -> np.ndarray:
    """For each token of a held-out stream, whether it is a target that training would not have masked."""
    mask = LossMask(tokens, tokenizer, symbols, roles, marked)
    flags = np.concatenate([~mask.covers(start + np.arange(len(chunk))) for start, chunk in chunks(tokens)])
    flags[0] = False  # no target
    if roles and tokens[0] != tokenizer.eod_id:  # a trial's text may begin inside a turn, whose speaker is cut off
        openings = [
            *masked_edges(tokens, tokenizer, tokenizer.roles)[:1],
            *positions_of(tokens, [tokenizer.eod_id])[:1],
        ]
        flags[: min(openings, default=len(tokens))] = False
    return flags


def trained_tokens(
    tokens: np.ndarray, tokenizer: Tokenizer, symbols: Sequence[str], roles: Sequence[str], marked: Edges = ()
) -> TrainedTokens | None:
    """None where nothing is masked, or no text is left."""
    if not (symbols or roles or len(marked)):
        return None
    flags = trained_flags(tokens, tokenizer, symbols, roles, marked)
    size = count_text(tokens[flags], tokenizer)[1] if flags.any() else 0
    return TrainedTokens(flags, int(flags.sum()), size) if size else None


def trained_in_validation(corpus: Corpus, symbols: Sequence[str], roles: Sequence[str]) -> TrainedTokens | None:
    return trained_tokens(corpus.val, corpus.tokenizer, symbols, corpus.own_roles(roles), corpus.val_marked)


class TrainingBatches:
    """Each pass cuts the tokens into windows from a new offset, and visits those in a new order.

    The tokens form a ring: the first end-of-document token also ends the last document, and the last window is
    filled by running on into the first.
    """

    def __init__(
        self,
        corpus: Corpus,
        context: int,
        batch_size: int,
        seed: int,
        ignore_symbols: Sequence[str] = (),
        ignore_roles: Sequence[str] = (),
        order: int = 0,
    ) -> None:
        self.order = order
        self.tokens = np.asarray(corpus.train)
        self.context, self.batch_size, self.seed = context, batch_size, seed
        self.windows_per_pass = -(-len(self.tokens) // context)
        self.tokens_per_pass = self.windows_per_pass * context
        self._latest_pass = (-1, np.empty(0, np.int64))

        _require_among("loss.ignore_symbols", ignore_symbols, corpus.symbols, "tokenizer.symbols")
        _require_among("loss.ignore_roles", ignore_roles, corpus.tokenizer.roles, "the tokenizer's roles")
        if ignore_roles and set(ignore_roles) == set(corpus.tokenizer.roles):
            raise UserError(f"loss.ignore_roles={list(ignore_roles)} leaves nothing to learn. Keep at least one role.")
        self._mask = LossMask(corpus.train, corpus.tokenizer, ignore_symbols, ignore_roles, corpus.train_marked)

    def batch(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets for a 0-based step."""
        windows = range(step * self.batch_size, (step + 1) * self.batch_size)
        starts = [self._starts(window // self.windows_per_pass)[window % self.windows_per_pass] for window in windows]
        positions = np.add.outer(starts, np.arange(self.context + 1)) % len(self.tokens)
        tokens = self.tokens[positions]
        inputs, targets = tokens[:, :-1].astype(np.int64), tokens[:, 1:].astype(np.int64)
        if self._mask:
            targets[self._mask.covers(positions[:, 1:])] = IGNORE
        return inputs, targets

    def is_blank(self, step: int) -> bool:
        """Whether every target of that step is masked, so that it has no loss."""
        return bool(self._mask and (self.batch(step)[1] == IGNORE).all())

    def _starts(self, pass_index: int) -> np.ndarray:
        latest_index, starts = self._latest_pass
        if latest_index != pass_index:
            random = np.random.default_rng([self.seed % 2**64, pass_index, self.order])
            starts = random.integers(self.context) + self.context * random.permutation(self.windows_per_pass)
            self._latest_pass = (pass_index, starts)
        return starts


def _require_among(key: str, values: Sequence[str], choices: Sequence[str], source: str) -> None:
    listed = ", ".join(choices) or "there are none"
    require(set(values) <= set(choices), key, list(values), f"among {source} ({listed})")
