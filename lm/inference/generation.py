"""Generation on token ids, for any length."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lm.errors import UserError
from lm.inference.sampling import Sampling, choose, filter_logits
from lm.inference.scoring import evaluating
from lm.model.causal_lm import CausalLM, predict_in_pieces
from lm.model.context import Cache, Cursor
from lm.ops.compiler import require_compiler

SMALLEST_CACHE = 1024
ROOM = 128  # at least, for new tokens


def check_ids(ids: Sequence[int], vocab_size: int) -> None:
    for token in ids:
        if not 0 <= token < vocab_size:
            raise UserError(f"Token id {token} is not in the vocabulary. Use ids from 0 to {vocab_size - 1}.")


def _last_logits(model: CausalLM, ids: Tensor, cache: Cache | None = None, **inputs: Tensor) -> Tensor:
    return model.predict(ids, cursor=cache and Cursor(cache, ids), **inputs).logits(last=1)[:, 0]


class Generation:
    """Iterate to get {row: new token} for the rows still going. Stop tokens end a row and are not yielded.

    `first_tokens` gives, for some rows, the only tokens that they may start with.

    The window rule: a row is read whole while it fits the model's `max_length`. When it no longer does, it is cut to
    half of that and grows again. A longer prompt starts as its last `max_length` tokens.
    """

    def __init__(
        self,
        model: CausalLM,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        compile: bool = False,
        first_tokens: Mapping[int, list[int]] | None = None,
    ) -> None:
        for ids in *prompts, sampling.banned_ids, sampling.stop_ids:
            check_ids(ids, model.vocab_size)
        if len(set(sampling.barred_ids(new_tokens=0))) == model.vocab_size:
            raise UserError("Every token is banned or held back, so there is nothing to generate. Ban fewer.")
        if compile:
            if not model.cacheable:
                why = "Compiled generation needs the cache, which this model's ideas rule out."
                raise UserError(f"{why} Leave out compile.")
            require_compiler(model.device.type, "Compiled generation")
        self.model = model
        self.sampling = sampling
        self.first_tokens = dict(first_tokens or {})
        self.tokens = [list(prompt) or [model.eod_id] for prompt in prompts]
        self.window_starts = [max(0, len(row) - model.max_length) for row in self.tokens]
        self.going = list(range(len(prompts)))
        self.step = torch.compile(_last_logits) if compile else _last_logits
        first_seed = torch.Generator().seed() // 4 if sampling.seed is None else sampling.seed
        self.generators = [torch.Generator().manual_seed(first_seed + row) for row in self.going]
        self.cache: Cache | None = None
        self.cached_rows: list[int] = []
        self.padding: Tensor | None = None

    def stop(self, row: int) -> None:
        self.going = [other for other in self.going if other != row]

    def __iter__(self) -> Iterator[dict[int, int]]:
        for new_tokens in range(self.sampling.max_new_tokens):
            if not self.going:
                return
            with evaluating(self.model), torch.inference_mode():  # not across the yield, where the caller's code runs
                logits = self._next_logits().cpu()
            chosen = {}
            for row in self.going:
                scores = logits[self.cached_rows.index(row)]
                if first := self.first_tokens.pop(row, None):
                    scores = torch.full_like(scores, -math.inf).index_copy(0, torch.tensor(first), scores[first])
                allowed = filter_logits(scores, self.tokens[row], new_tokens, self.sampling)
                token = choose(allowed, self.sampling, self.generators[row])
                if token not in self.sampling.stop_ids:
                    chosen[row] = token
                    self.tokens[row].append(token)
            self.going = list(chosen)
            yield chosen

    def _next_logits(self) -> Tensor:
        if not self.model.cacheable:
            return self._read_each_alone()
        if self.cache is None or self.cache.length == self.cache.capacity:
            return self._read_windows()
        ids = torch.tensor([self.tokens[row][-1:] for row in self.cached_rows], device=self.model.device)
        return self.step(self.model, ids, cache=self.cache, **self._skip_padding(self.cache.length, 1))

    def _windows(self) -> list[list[int]]:
        context = self.model.max_length
        for row in self.going:
            if len(self.tokens[row]) - self.window_starts[row] > context:
                self.window_starts[row] = len(self.tokens[row]) - max(1, context // 2)
        return [self.tokens[row][self.window_starts[row] :] for row in self.going]

    def _read_each_alone(self) -> Tensor:
        """Read the rows with no cache and no padding, which is slow but right for any model."""
        self.cached_rows = self.going
        rows = (torch.tensor([window], device=self.model.device) for window in self._windows())
        return torch.cat([_last_logits(self.model, ids) for ids in rows])

    def _read_windows(self) -> Tensor:
        """Start a new cache from each row's own window, so that a row comes out as it would alone."""
        device = self.model.device
        windows = self._windows()
        width = max(map(len, windows))
        padding = [width - len(window) for window in windows]
        self.padding = torch.tensor(padding, device=device)[:, None] if any(padding) else None
        self.cached_rows = self.going
        # A full cache is read again into one twice as large. There are few sizes, since each is compiled anew.
        self.cache = Cache(min(self.model.max_length, max(SMALLEST_CACHE, 2 ** (width + ROOM).bit_length())))
        ids = torch.tensor([[0] * (width - len(window)) + window for window in windows], device=device)
        [prediction] = deque(predict_in_pieces(self.model, ids, self.cache, **self._skip_padding(0, width)), maxlen=1)
        return prediction.logits(last=1)[:, 0]

    def _skip_padding(self, start: int, count: int) -> dict[str, Tensor]:
        """Return the mask and positions of `count` tokens from `start`, for rows padded on the left."""
        if self.padding is None:
            return {}
        positions = torch.arange(start + count, device=self.padding.device) - self.padding
        return {"mask": positions >= 0, "positions": positions[:, start:].clamp(min=0)}


def generate_ids(
    model: CausalLM, prompts: Sequence[Sequence[int]], sampling: Sampling, compile: bool = False
) -> list[list[int]]:
    """Return the new tokens after each prompt."""
    steps = list(Generation(model, prompts, sampling, compile))
    return [[chosen[row] for chosen in steps if row in chosen] for row in range(len(prompts))]
