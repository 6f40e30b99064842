"""The average of a model's weights that an idea or an optimizer has asked for. It is what is scored and saved."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lm.model.transformer import Transformer


class WeightAverage:
    """It stays empty, and so does nothing, unless an idea calls `model.average_weights` or the optimizer has eval()."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.aside: dict[str, Tensor] = {}  # the average; or, while that is in the model, the weights that train

    @torch.no_grad()
    def update(self, share: float) -> None:
        """Move it by that share towards the weights that are in the model."""
        for name, weight in self.model.named_parameters():
            if name in self.aside:
                self.aside[name] = self.aside[name].to(weight.device).lerp_(weight, share)
            elif weight.requires_grad:
                self.aside[name] = weight.clone()

    def swap(self) -> None:
        for name, other in self.aside.items():
            weight = self.model.get_parameter(name)
            self.aside[name] = weight.data
            weight.data = other.to(weight.device)

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()
