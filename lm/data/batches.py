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

        roles = corpus.tokenizer.roles
        for key, given, source, known in (
            ("loss.ignore_symbols", ignore_symbols, "tokenizer.symbols", corpus.symbols),
            ("loss.ignore_roles", ignore_roles, "the tokenizer's roles", roles),
        ):
            require({*given} <= {*known}, key, list(given), f"among {source} ({', '.join(known) or 'there are none'})")
        if ignore_roles and set(ignore_roles) == set(roles):
            raise UserError(f"loss.ignore_roles={list(ignore_roles)} leaves nothing to learn. Keep at least one role.")
        self._mask = LossMask(corpus.train, corpus.tokenizer, ignore_symbols, ignore_roles, corpus.train_marked)

    def batch(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and targets for a 0-based step."""
        windows = range(step * self.batch_size, (step + 1) * self.batch_size)
        positions = np.stack([self._positions(window) for window in windows])
        tokens = self.tokens[positions]
        inputs = tokens[:, :-1].astype(np.int64)
        targets = tokens[:, 1:].astype(np.int64)
        if self._mask:
            targets[self._mask.covers(positions[:, 1:])] = IGNORE
        return inputs, targets

    def is_blank(self, step: int) -> bool:
        """Tell whether every target of that step is masked, so that it has no loss."""
        return bool(self._mask and (self.batch(step)[1] == IGNORE).all())

    def _positions(self, window: int) -> np.ndarray:
        """Each source in turn takes its share of the windows that are left, evenly spaced as in Bresenham's line."""
        left = sum(self._shares)
        for source, share in enumerate(self._shares):  # noqa: B007
            before = window * share // left  # the number of windows that this source has given
            if (window + 1) * share // left > before:
                break
            window -= before
            left -= share
        size = self._sizes[source]
        windows_per_pass = math.ceil(size / self.context)
        pass_index, place = divmod(before, windows_per_pass)
        latest_index, starts = self._latest_passes.get(source, (-1, np.empty(0)))
        if latest_index != pass_index:
            random = np.random.default_rng([self.seed % 2**64, pass_index, self.order])
            starts = random.integers(self.context) + self.context * random.permutation(windows_per_pass)
            self._latest_passes[source] = pass_index, starts
        return sum(self._sizes[:source]) + (starts[place] + np.arange(self.context + 1)) % size
