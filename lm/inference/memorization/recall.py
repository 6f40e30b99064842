"""The passages of a text that a model writes word for word, when it is given the text before them.

Greedy decoding reproduces a passage exactly if each of its tokens is the model's first choice. So one pass over the
text tries every prompt at once.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from lm.console import progress
from lm.data.tokenizers.base import Tokenizer
from lm.inference.scoring import exactly, predictions, windows
from lm.model.causal_lm import CausalLM

BLOCK_TOKENS = 16_384
OVERHANG_TOKENS = 128  # read past a block's end, so that the border does not cut a secret in two
LONGEST_WINDOW = 1024
SHORTEST_PASSAGE = 8  # bytes
CONTROL = b"\xff"  # stands for a control token, and never occurs in UTF-8


class Blocks:
    """A stream of tokens in blocks. They come shuffled, so that the first few are a fair sample."""

    def __init__(self, tokens: np.ndarray, tokenizer: Tokenizer, seed: int) -> None:
        self.tokens = tokens
        self.pieces = [tokenizer.token_bytes(id) or CONTROL for id in range(tokenizer.vocab_size)]
        self.sizes = np.array([len(piece) for piece in self.pieces])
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
    """What was found in the blocks that there was time for."""

    blocks: Blocks
    tokens_in_view: int  # before each token, at the least
    spans: list[np.ndarray]  # for each block, where each run of first choices starts, and the place after its end
    checked_tokens: int


def recall(model: CausalLM, blocks: Blocks, seconds: float, title: str) -> Recall:
    """Stop after `seconds`. The progress is the share of the text or of the time, whichever is further on."""
    began = time.monotonic()
    spans = []
    checked = 0
    with progress(title, 1) as update, exactly(model):
        for start in blocks.starts:
            hits = np.empty(0, bool)
            for more in _first_choices(model, blocks.tokens, start):
                hits = np.append(hits, more)
                time_used = (time.monotonic() - began) / seconds
                update(max(time_used, (checked + len(hits)) / len(blocks.tokens)))
                if time_used >= 1:
                    break
            checked += min(len(hits), BLOCK_TOKENS)
            ids = blocks.tokens[start : start + len(hits)]
            edges = np.flatnonzero(np.diff(hits & blocks.is_text[ids], prepend=False, append=False)).reshape(-1, 2)
            offsets = np.append(0, blocks.sizes[ids].cumsum())
            is_long = offsets[edges[:, 1]] - offsets[edges[:, 0]] >= SHORTEST_PASSAGE
            spans.append(start + edges[is_long & (edges[:, 0] < BLOCK_TOKENS)])
            if time_used >= 1:
                break
    return Recall(blocks, tokens_in_view=_window(model)[1], spans=spans, checked_tokens=checked)


def _window(model: CausalLM) -> tuple[int, int]:
    """Its width and its stride."""
    width = min(model.context_length, LONGEST_WINDOW)
    return width, max(1, width // 2)


def _first_choices(model: CausalLM, tokens: np.ndarray, start: int) -> Iterator[np.ndarray]:
    """For the block's tokens in order, whether each is the likeliest. As in generation, it follows half a context."""
    width, stride = _window(model)
    lead = min(start, stride)
    tokens = tokens[start - lead : start + BLOCK_TOKENS + OVERHANG_TOKENS]
    first, *rest = windows(len(tokens), width, stride)
    first = replace(first, scored=first.scored - (lead - 1))  # the lead is only read
    for _, logits, targets in predictions(model, tokens, [first, *rest]):
        choices = torch.cat([part.argmax(-1) for part in logits])
        yield (choices == targets).cpu().numpy()
