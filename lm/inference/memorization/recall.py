"""The passages of a text that a model writes word for word, when it is given the text before them.

Greedy decoding reproduces a passage exactly if each of its tokens is the model's first choice. So one pass over the
text tries every prompt at once.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from lm.data.tokenizers.base import Tokenizer
from lm.inference.generation import evaluating
from lm.inference.scoring import LOGIT_ROWS, TOKENS_PER_BATCH, windows, without_tf32
from lm.model.transformer import Transformer

BLOCK_TOKENS = 16_384
OVERHANG_TOKENS = 128  # read past a block's end, so that the border does not cut a secret in two
LONGEST_WINDOW = 1024
CONTROL = b"\xff"  # stands for a control token, and never occurs in UTF-8


class Blocks:
    """A stream of tokens in blocks. They come shuffled, so that the first few are a fair sample."""

    def __init__(self, tokens: np.ndarray, tokenizer: Tokenizer, seed: int) -> None:
        self.tokens = tokens
        self.pieces = [tokenizer.token_bytes(id) or CONTROL for id in range(tokenizer.vocab_size)]
        self.is_text = np.array([piece != CONTROL for piece in self.pieces])
        starts = np.arange(1, len(tokens), BLOCK_TOKENS)  # nothing comes before the first token to predict it from
        self.starts: list[int] = np.random.default_rng(seed % 2**64).permutation(starts).tolist()

    def spell(self, start: int, stop: int) -> bytes:
        return b"".join(map(self.pieces.__getitem__, self.tokens[max(0, start) : stop].tolist()))

    def texts(self, first: int, count: int, overhang: int = 0) -> Iterator[bytes]:
        """Of `count` blocks from the one numbered `first`, or of the last ones if there are too few after it."""
        starts = self.starts[: first + count][-count:]
        return (self.spell(start, start + BLOCK_TOKENS + overhang) for start in starts)


@dataclass(frozen=True)
class Recall:
    spans: list[np.ndarray]  # for each block, where each run of first choices starts, and the place after its end
    checked_tokens: int


def window_of(model: Transformer) -> int:
    return min(model.config.context, LONGEST_WINDOW)


def recall(
    model: Transformer, blocks: Blocks, min_bytes: int, seconds: float, on_progress: Callable[[float], None]
) -> Recall:
    """Stop after `seconds`. `on_progress` gets the share of the text or of the time, whichever is further on."""
    sizes = np.array([len(piece) for piece in blocks.pieces])
    began = time.monotonic()
    spans = []
    checked = 0
    for start in blocks.starts:
        hits = np.empty(0, bool)
        is_late = False
        for more in _first_choices(model, blocks.tokens, start):
            hits = np.append(hits, more)
            time_used = (time.monotonic() - began) / seconds
            on_progress(max(time_used, (checked + len(hits)) / len(blocks.tokens)))
            if is_late := time_used >= 1:
                break
        checked += min(len(hits), BLOCK_TOKENS)
        ids = blocks.tokens[start : start + len(hits)]
        edges = np.flatnonzero(np.diff(hits & blocks.is_text[ids], prepend=False, append=False)).reshape(-1, 2)
        offsets = np.append(0, sizes[ids].cumsum())
        is_long = offsets[edges[:, 1]] - offsets[edges[:, 0]] >= min_bytes
        spans.append(start + edges[is_long & (edges[:, 0] < BLOCK_TOKENS)])
        if is_late:
            break
    return Recall(spans, checked)


def _first_choices(model: Transformer, tokens: np.ndarray, start: int) -> Iterator[np.ndarray]:
    """For the block's tokens in order, whether each is the likeliest. As in generation, it follows half a context."""
    width = window_of(model)
    stride = max(1, width // 2)
    lead = min(start, stride)
    ids = torch.from_numpy(tokens[start - lead : start + BLOCK_TOKENS + OVERHANG_TOKENS].astype(np.int64))
    ids = ids.to(model.device)
    first, *rest = windows(len(ids), width, stride)
    size = max(1, TOKENS_PER_BATCH // width)
    whole = rest[:-1]  # the first and the last window differ in shape from the others
    batches = [[first], *(whole[at : at + size] for at in range(0, len(whole), size)), rest[-1:]]
    for batch in filter(None, batches):
        rows = torch.stack([ids[window.start : window.end + 1] for window in batch])
        scored = batch[0].scored - (lead - 1) if batch[0] is first else batch[0].scored
        with evaluating(model), without_tf32():
            hidden = model(rows[:, :-1])[:, -scored:].flatten(0, 1)
            choices = torch.cat([model.logits(part).argmax(-1) for part in hidden.split(LOGIT_ROWS)])
        yield (choices == rows[:, -scored:].flatten()).cpu().numpy()
