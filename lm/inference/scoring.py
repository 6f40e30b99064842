"""The loss of a stream of tokens, with each token after the first scored exactly once."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lm.inference.generation import evaluating
from lm.model.transformer import Transformer
from lm.ops.onednn import quick_linear_maps

LOGIT_ROWS = 512
TOKENS_PER_BATCH = 4096  # outside training, where the micro-batch size is used


@dataclass(frozen=True)
class Score:
    nats: float
    tokens: int
    bytes: int

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))  # beyond that, a float overflows

    @property
    def bits_per_byte(self) -> float:
        return self.nats / (math.log(2) * self.bytes)


@dataclass(frozen=True)
class Window:
    """Inputs tokens[start:end]. Only the last `scored` predictions count; an earlier window scored the rest."""

    start: int
    end: int
    scored: int


def windows(stream_length: int, context: int, stride: int | None = None) -> list[Window]:
    last, done, found = stream_length - 1, 0, []
    for start in range(0, last, stride or context):
        end = min(start + context, last)
        if end > done:
            found.append(Window(start, end, end - done))
        done = end
    return found


def _batches(parts: list[Window], batch_size: int) -> Iterator[list[Window]]:
    for _, group in groupby(parts, key=lambda window: (window.end - window.start, window.scored)):
        alike = list(group)
        yield from (alike[first : first + batch_size] for first in range(0, len(alike), batch_size))


@contextmanager
def without_tf32() -> Iterator[None]:
    """Training lets a GPU round fp32 products to 10 bits. A score must not depend on the device."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def losses_by_token(
    model: Transformer,
    tokens: np.ndarray,
    parts: list[Window],
    batch_size: int,
    on_progress: Callable[[int], None] = lambda windows_done: None,
) -> np.ndarray:
    """In nats, for each token of the stream. It is 0 for those that these windows do not score."""
    nats = np.zeros(len(tokens))
    windows_done = 0
    with evaluating(model), without_tf32(), quick_linear_maps(model.device):
        for batch in _batches(parts, batch_size):
            rows = np.stack([tokens[window.start : window.end + 1] for window in batch]).astype(np.int64)
            ids = torch.from_numpy(rows).to(model.device)
            scored = batch[0].scored
            hidden = model(ids[:, :-1])[:, -scored:].flatten(0, 1)
            positions = np.add.outer([window.end + 1 for window in batch], np.arange(-scored, 0))
            nats[positions.ravel()] = _token_losses(model, hidden, ids[:, -scored:].flatten())
            windows_done += len(batch)
            on_progress(windows_done)
    return nats


def summed_loss(
    model: Transformer,
    tokens: np.ndarray,
    parts: list[Window],
    batch_size: int,
    on_progress: Callable[[int], None] = lambda windows_done: None,
    flags: np.ndarray | None = None,
) -> tuple[float, float]:
    """In nats, over the scored tokens of these windows, and over those of them that `flags` marks in the stream."""
    nats = losses_by_token(model, tokens, parts, batch_size, on_progress)
    return float(nats.sum()), 0.0 if flags is None else float(nats[flags].sum())


def _token_losses(model: Transformer, hidden: Tensor, targets: Tensor) -> np.ndarray:
    # Written in place: small tensors kept between the large ones would fragment the heap without bound.
    losses = torch.empty(len(targets), device=targets.device)
    for states, wanted, out in zip(*(rows.split(LOGIT_ROWS) for rows in (hidden, targets, losses)), strict=True):
        out.copy_(F.cross_entropy(model.logits(states).float(), wanted, reduction="none"))
    return losses.cpu().numpy().astype(np.float64)
