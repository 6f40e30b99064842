"""Training batches as a pure function of the step, so that resuming needs no state."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from lm.data.corpus import Corpus
from lm.data.masks import LossMask
from lm.errors import UserError, require
from lm.ops import IGNORE


class TrainingBatches:
    """Each pass cuts the tokens into windows from a new offset, and visits those in a new order.

    The tokens form a ring: the first end-of-document token also ends the last document, and the last window is
    filled by running on into the first. With data.weights, each source is a ring of its own, with its own passes.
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
        self.context = context
        self.batch_size = batch_size
        self.seed = seed
        self.tokens_per_pass = math.ceil(len(self.tokens) / context) * context
        self._sizes = corpus.train_sizes.tolist() if corpus.shares else [len(self.tokens)]
        self._shares = list(map(Fraction, corpus.shares or [1]))
        self._latest_passes: dict[int, tuple[int, np.ndarray]] = {}

        _require_among("loss.ignore_symbols", ignore_symbols, corpus.symbols, "tokenizer.symbols")
        _require_among("loss.ignore_roles", ignore_roles, corpus.tokenizer.roles, "the tokenizer's roles")
        if ignore_roles and set(ignore_roles) == set(corpus.tokenizer.roles):
            raise UserError(f"loss.ignore_roles={list(ignore_roles)} leaves nothing to learn. Keep at least one role.")
        self._mask = LossMask(corpus.train, corpus.tokenizer, ignore_symbols, ignore_roles, corpus.train_marked)

    def batch(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets for a 0-based step."""
        windows = range(step * self.batch_size, (step + 1) * self.batch_size)
        positions = np.stack([self._positions(*self._draw(window)) for window in windows])
        tokens = self.tokens[positions]
        inputs = tokens[:, :-1].astype(np.int64)
        targets = tokens[:, 1:].astype(np.int64)
        if self._mask:
            targets[self._mask.covers(positions[:, 1:])] = IGNORE
        return inputs, targets

    def is_blank(self, step: int) -> bool:
        """Tell whether every target of that step is masked, so that it has no loss."""
        return bool(self._mask and (self.batch(step)[1] == IGNORE).all())

    def _draw(self, window: int) -> tuple[int, int]:
        """Find a window's source, and how many windows that gave before.

        Each source in turn takes its share of the windows that are left, at even distances, as in Bresenham's line.
        """
        left = sum(self._shares)
        for source, share in enumerate(self._shares):
            before = window * share // left
            if (window + 1) * share // left > before:
                return source, before
            window -= before
            left -= share
        raise AssertionError("The last source with a share takes all that is left.")

    def _positions(self, source: int, window: int) -> np.ndarray:
        size = self._sizes[source]
        windows_per_pass = math.ceil(size / self.context)
        pass_index, place = divmod(window, windows_per_pass)
        latest_index, starts = self._latest_passes.get(source, (-1, np.empty(0)))
        if latest_index != pass_index:
            random = np.random.default_rng([self.seed % 2**64, pass_index, self.order])
            starts = random.integers(self.context) + self.context * random.permutation(windows_per_pass)
            self._latest_passes[source] = pass_index, starts
        return sum(self._sizes[:source]) + (starts[place] + np.arange(self.context + 1)) % size


def _require_among(key: str, values: Sequence[str], choices: Sequence[str], source: str) -> None:
    listed = ", ".join(choices) or "there are none"
    require(set(values) <= set(choices), key, list(values), f"among {source} ({listed})")
