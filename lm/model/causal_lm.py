"""What scoring, generation and serving need of a model, and the ensemble, which wraps several."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lm.model.context import Cache, Cursor


class Prediction(NamedTuple):
    """The output of a forward pass. Logits are large, so the caller applies the head to the rows that it needs."""

    hidden: Tensor  # (batch, time, d_model)
    head_input: Tensor  # the hidden states; or the logits themselves, where it took whole texts to make them
    head: Callable[[Tensor], Tensor] = Tensor.float

    def logits(self, last: int = 0) -> Tensor:
        """Return the logits (batch, time, vocab_size) at the `last` positions, or else at all of them."""
        return self.head(self.head_input[:, -last:])


class CausalLM(Protocol):
    """A model that predicts each token from those before it."""

    vocab_size: int
    eod_id: int  # the token that ends a document
    context_length: int  # the tokens that attention sees
    max_length: int  # the most tokens that it reads at once

    @property
    def cacheable(self) -> bool:
        """Whether it predicts the same with a cache, and beside padding."""

    @property
    def device(self) -> torch.device: ...

    def modules(self) -> Iterator[nn.Module]: ...

    def predict(self, ids: Tensor, **inputs: Any) -> Prediction:
        """Read ids (batch, time). `inputs` may have a cache's `cursor`, and for padding a `mask` and `positions`."""


Predictor = Callable[..., Prediction]  # a model's `predict`, or a wrapper around it


@dataclass
class Ensemble:
    """Predicts by the mean of its members' logits. The hidden states are those of the first member."""

    members: list[Predictor]

    def __call__(self, ids: Tensor, **inputs: Any) -> Prediction:
        predictions = [predict(ids, **inputs) for predict in self.members]
        total: Any = sum(prediction.logits().float() for prediction in predictions)
        return Prediction(predictions[0].hidden, total / len(predictions))


def predict_in_pieces(
    model: CausalLM, ids: Tensor, cache: Cache | None = None, **inputs: Tensor
) -> Iterator[Prediction]:
    """Read a long text one context at a time, which is cheaper. `inputs` has the mask and positions of all of it."""
    length = ids.size(1)
    size = model.context_length if model.cacheable else length
    if length > size:
        cache = cache or Cache(length)
    for start in range(0, length, size):
        end = start + size
        piece = ids[:, start:end].clone()  # through a view, an idea could reach later tokens
        own = {name: value[:, 0 if name == "mask" else start : end] for name, value in inputs.items()}
        yield model.predict(piece, cursor=cache and Cursor(cache, piece), **own)
