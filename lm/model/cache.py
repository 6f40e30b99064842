"""Keys and values of the tokens seen so far. The caller owns the cache; the model keeps nothing between calls."""

import torch
from torch import Tensor

from lm.model.config import ModelConfig


class LayerCache:
    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values, self.length = keys, values, 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Take the new tokens' keys and values, and return all of them so far."""
        start, end = self.length, self.length + keys.size(2)
        self.keys[:, :, start:end], self.values[:, :, start:end], self.length = keys, values, end
        return self.keys[:, :, :end], self.values[:, :, :end]


class KVCache:
    """Room for one context. `like` gives the device and dtype."""

    def __init__(self, config: ModelConfig, batch_size: int, like: Tensor) -> None:
        shape = (batch_size, config.n_heads, config.context, config.head_size)
        self.layers = [LayerCache(like.new_empty(shape), like.new_empty(shape)) for _ in range(config.n_layers)]
        self.ids = like.new_empty((batch_size, 0), dtype=torch.long)

    @property
    def length(self) -> int:
        return self.ids.size(1)

    def extend(self, ids: Tensor) -> Tensor:
        """Take new token ids, and return all of them so far."""
        self.ids = torch.cat((self.ids, ids), dim=1)
        return self.ids
