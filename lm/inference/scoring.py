"""The loss of a stream of tokens, with each token after the first scored exactly once."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lm.model.context import Cache
from lm.model.transformer import Transformer
from lm.ops.linear import quick_linear_maps

LOGIT_ROWS = 512
TOKENS_PER_BATCH = 4096  # outside training, where the micro-batch size is used
ROUNDING_OPERATIONS: list[Any] = [
    attrgetter(name)(torch.backends)
    for name in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
]
Item = TypeVar("Item")
Turn = tuple[list[int], list[int]]  # the tokens that open it, and those of its text


class Score(NamedTuple):
    """How well some tokens were predicted. `lm eval --json` prints these names."""

    bpb: float
    loss: float
    perplexity: float
    tokens: int
    bytes: int


def score_of(nats: np.ndarray, size: int) -> Score:
    """Sum up the losses of some tokens, which spell `size` bytes of text."""
    total = float(nats.sum())
    loss = total / len(nats)
    return Score(total / (math.log(2) * size), loss, math.exp(min(loss, 700)), len(nats), size)  # More would overflow.


class Window(NamedTuple):
    """The model reads tokens[start:end]. Its last `scored` predictions count: an earlier window scored the rest."""

    start: int
    end: int
    scored: int

    @property
    def targets(self) -> slice:
        return slice(self.end + 1 - self.scored, self.end + 1)


def windows(stream_length: int, context: int, stride: int | None = None) -> list[Window]:
    last = stream_length - 1
    done = 0
    found = []
    for start in range(0, last, stride or context):
        end = min(start + context, last)
        if end > done:
            found.append(Window(start, end, end - done))
        done = end
    return found


def alike_batches(
    items: Iterable[Item], shape: Callable[[Item], tuple[int, ...]], size: int = 0
) -> Iterator[list[Item]]:
    """Yield batches of neighbours with one shape, which need no padding. A shape's first number is the length."""
    for (length, *_), group in groupby(items, key=shape):
        alike = list(group)
        most = size or max(1, TOKENS_PER_BATCH // length)
        yield from (alike[first : first + most] for first in range(0, len(alike), most))


@contextmanager
def evaluating(model: Transformer) -> Iterator[None]:
    """Turn dropout and gradients off inside, and give every module its own mode back afterwards."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def exactly(model: Transformer) -> Iterator[None]:
    """Evaluate in true fp32. Training allows a GPU's TF32, but a score must not depend on the device."""
    before = [operation.fp32_precision for operation in ROUNDING_OPERATIONS]
    _set_precisions(["ieee"] * len(before))
    try:
        with evaluating(model):
            yield
    finally:
        _set_precisions(before)


def _set_precisions(precisions: list[str]) -> None:
    """Set both torch's old and its new TF32 switches, since it raises an error where they disagree."""
    torch.backends.cuda.matmul.allow_tf32 = precisions[0] == "tf32"
    torch.backends.cudnn.allow_tf32 = precisions[1] == "tf32"
    for operation, precision in zip(ROUNDING_OPERATIONS, precisions, strict=True):
        operation.fp32_precision = precision


def ids_in(batch: list[Window], tokens: np.ndarray, device: torch.device) -> Tensor:
    """Return each window's inputs, with the token after them."""
    rows = np.stack([tokens[window.start : window.end + 1] for window in batch])
    return torch.from_numpy(rows.astype(np.int64)).to(device)


def predictions(
    model: Transformer, tokens: np.ndarray, parts: list[Window], batch_size: int = 0
) -> Iterator[tuple[np.ndarray, Iterator[Tensor], Tensor]]:
    """Yield the scored tokens of each forward pass: their places in the stream, their logits, and the tokens.

    The places are (batch, time). The other two are flat, and the logits come LOGIT_ROWS at a time.
    """
    for batch in alike_batches(parts, lambda window: (window.end - window.start, window.scored), batch_size):
        ids = ids_in(batch, tokens, model.device)
        unscored = ids.size(1) - 1 - batch[0].scored
        end = 0
        for _, rows, head in model.predict_in_pieces(ids[:, :-1]):
            end += rows.size(1)
            if (scored := min(rows.size(1), end - unscored)) > 0:
                columns = np.arange(end + 1 - scored, end + 1)
                places = np.add.outer([window.start for window in batch], columns)
                logits = map(head, rows[:, -scored:].flatten(0, 1).split(LOGIT_ROWS))
                yield places, logits, ids[:, end + 1 - scored : end + 1].flatten()


def losses_by_token(
    model: Transformer,
    tokens: np.ndarray,
    parts: list[Window],
    batch_size: int = 0,
    on_progress: Callable[[int], None] = lambda tokens_done: None,
) -> np.ndarray:
    """Return each token's loss in nats. It is 0 for those that these windows do not score."""
    nats = np.zeros(len(tokens))
    tokens_done = 0
    with exactly(model), quick_linear_maps(model.device):
        for places, logits, targets in predictions(model, tokens, parts, batch_size):
            # They are written in place: small tensors kept between the large ones would fragment the heap.
            losses = torch.empty(len(targets), device=targets.device)
            for wanted, out in zip(targets.split(LOGIT_ROWS), losses.split(LOGIT_ROWS), strict=True):
                out.copy_(F.cross_entropy(next(logits).float(), wanted, reduction="none"))
            nats[places.ravel()] = losses.cpu().numpy()
            tokens_done += len(targets)
            on_progress(tokens_done)
    return nats


def log_likelihoods(model: Transformer, prompt: list[int], turns: Sequence[Turn]) -> np.ndarray:
    """Return the log-likelihood of each turn's text after the prompt, which is read once.

    The turns get at most half of what the model reads. The rest of a longer one is not scored.
    """
    rows = [(opening + text)[: model.max_length // 2 + 1] for opening, text in turns]
    longest = max(map(len, rows))
    prompt = prompt[max(0, len(prompt) + longest - model.max_length) :]
    cache = Cache(len(prompt) + longest) if model.cacheable else None
    found = []
    with exactly(model):
        if cache:
            deque(model.predict_in_pieces(torch.tensor([prompt], device=model.device), cache), maxlen=0)
        for (opening, _), row in zip(turns, rows, strict=True):
            if cache:
                cache.length = len(prompt)  # this forgets the turn before
            ids = torch.tensor([row if cache else prompt + row], device=model.device)
            logits = torch.cat([piece.logits()[0, -len(row) :] for piece in model.predict_in_pieces(ids, cache)])
            nats = F.cross_entropy(logits[:-1].float(), ids[0, -len(row) :][1:], reduction="none")
            found.append(-float(nats[len(opening) - 1 :].sum()))
    return np.array(found)
