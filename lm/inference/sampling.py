"""From logits to the next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lm.errors import require

LARGEST = 1e300  # an extreme penalty must leave the logits finite


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn, and when to stop."""

    max_new_tokens: int = 200
    min_new_tokens: int = 0
    temperature: float = 0.9  # 0 is greedy
    top_k: int | None = 40  # None or 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0  # these two follow OpenAI's API, and count only the new tokens
    presence_penalty: float = 0.0
    banned_ids: Sequence[int] = ()
    stop_ids: Sequence[int] = ()
    seed: int | None = None  # row i of a batch uses seed + i

    def __post_init__(self) -> None:
        for name in "max_new_tokens", "min_new_tokens", "temperature", "top_k":
            require(0 <= (getattr(self, name) or 0) < math.inf, name, getattr(self, name), "0 or more")
        require(0 < self.top_p <= 1, "top_p", self.top_p, "above 0 and at most 1")
        require(0 <= self.min_p <= 1, "min_p", self.min_p, "from 0 to 1")
        require(0 < self.repetition_penalty < math.inf, "repetition_penalty", self.repetition_penalty, "above 0")
        for name in "frequency_penalty", "presence_penalty":
            require(abs(getattr(self, name)) <= 2, name, getattr(self, name), "from -2 to 2")
        require(abs(self.seed or 0) < 2**62, "seed", self.seed, "below 2**62")

    def barred_ids(self, new_tokens: int) -> list[int]:
        return [*self.banned_ids, *self.stop_ids] if new_tokens < self.min_new_tokens else [*self.banned_ids]


def filter_logits(logits: Tensor, seen: Sequence[int], new_tokens: int, sampling: Sampling) -> Tensor:
    """Apply every control to one row of logits. Tokens that may not be drawn get -inf."""
    logits = logits.to(torch.float64, copy=True)
    if sampling.repetition_penalty != 1:
        repeated = list(set(seen))
        penalty = sampling.repetition_penalty
        scores = logits[repeated]
        logits[repeated] = torch.where(scores > 0, scores / penalty, scores * penalty).clamp(-LARGEST, LARGEST)
    if new_tokens and (sampling.frequency_penalty or sampling.presence_penalty):
        written, counts = torch.tensor(seen[-new_tokens:]).unique(return_counts=True)
        logits[written] -= counts.double() * sampling.frequency_penalty + sampling.presence_penalty
    if barred := sampling.barred_ids(new_tokens):
        logits[barred] = -math.inf
    if not sampling.temperature:
        return logits  # the rest never removes the likeliest token
    # With the likeliest token at 0, a tiny temperature can only overflow towards -inf.
    logits = (logits - logits.max()) / sampling.temperature
    if sampling.top_k and sampling.top_k < len(logits):
        logits.masked_fill_(logits < logits.topk(sampling.top_k).values[-1], -math.inf)
    if sampling.top_p < 1:
        ranked, order = logits.softmax(0).sort(descending=True)
        logits[order[ranked.cumsum(0) - ranked >= sampling.top_p]] = -math.inf
    if sampling.min_p:
        logits.masked_fill_(logits < logits.max() + math.log(sampling.min_p), -math.inf)
    return logits


def choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if not sampling.temperature:
        return int(logits.argmax())
    cumulative = logits.softmax(0).cumsum(0)
    draw = torch.rand((), dtype=torch.float64, generator=generator) * cumulative[-1]
    return int(torch.searchsorted(cumulative, draw, right=True))
