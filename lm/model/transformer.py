"""The decoder of both families: token ids in, hidden states out."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lm.errors import UserError
from lm.model.blocks import Block, Linear, RMSNorm, make_norm
from lm.model.cache import KVCache
from lm.model.config import ModelConfig
from lm.ops.attention import causal_mask
from lm.ops.dropout import draw_noise, dropout
from lm.ops.linear import linear
from lm.ops.rotary import rotation_at


class PerLayerEmbeddings(nn.Module):
    """A small embedding of each token for each layer: looked up, projected from the main embedding, or both."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.d_ple, width = config.d_ple, config.n_layers * config.d_ple
        self.table = nn.Embedding(vocab_size, width) if config.ple_source != "projection" else None
        self.projection = Linear(config.d_model, width, bias=False) if config.ple_source != "table" else None
        self.norm = RMSNorm(config.d_ple)

    def forward(self, ids: Tensor, x: Tensor) -> Sequence[Tensor]:
        parts = [self.table(ids) * self.d_ple**0.5] if self.table else []
        parts += [self.projection(x)] if self.projection else []
        return self.norm(sum(parts[1:], parts[0]).unflatten(-1, (-1, self.d_ple))).unbind(2)


class Transformer(nn.Module):
    """`eod_id` is the token that starts a new document, for `doc_mask`."""

    def __init__(self, config: ModelConfig, vocab_size: int, eod_id: int = 0) -> None:
        super().__init__()
        self.config, self.vocab_size, self.eod_id = config, vocab_size, eod_id
        self.embedding = nn.Embedding(vocab_size, config.d_model)
        self.positions = None if config.rotary else nn.Embedding(config.context, config.d_model)
        self.ple = PerLayerEmbeddings(config, vocab_size) if config.ple else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = make_norm(config)

    @property
    def head(self) -> Tensor:
        return self.embedding.weight

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.head)

    def forward(
        self,
        ids: Tensor,
        *,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        cache: KVCache | None = None,
        run_block: Callable[..., Tensor] = Block.__call__,
    ) -> Tensor:
        """Hidden states (batch, time, d_model) for ids (batch, time) that follow whatever is in `cache`.

        `mask` is true where a key may be seen: (batch, keys) for padding, or (batch, time, keys). It only ever narrows
        causal attention. `run_block(block, ...)` is where training puts compilation and recomputation.
        """
        start = cache.length if cache else 0
        end = start + ids.size(1)
        if end > self.config.context:
            raise UserError(f"{end} tokens do not fit the model's context of {self.config.context}. Pass fewer.")
        if positions is None:
            positions = torch.arange(start, end, device=ids.device)[None]
        mask = self._attention_mask(ids, cache.extend(ids) if cache else ids, mask)

        x = self.embedding(ids)
        if self.positions:
            x = x + self.positions(positions)
        x = dropout(x, self._noise(x), self.config.dropout)
        rotation = rotation_at(positions, self.config.head_size) if self.config.rotary else None
        absent = [None] * len(self.blocks)
        caches, ple = cache.layers if cache else absent, self.ple(ids, x) if self.ple else absent
        for layer, block in enumerate(self.blocks):
            x = run_block(block, x, rotation, mask, caches[layer], ple[layer], (self._noise(x), self._noise(x)))
        return self.norm(x)

    def _attention_mask(self, ids: Tensor, all_ids: Tensor, mask: Tensor | None) -> Tensor | None:
        if mask is not None:
            mask = mask.bool()[:, None] if mask.dim() == 2 else mask.bool()
        if self.config.doc_mask:
            documents = (all_ids == self.eod_id).cumsum(1)
            same_document = documents[:, -ids.size(1) :, None] == documents[:, None]
            mask = same_document if mask is None else mask & same_document
        return causal_mask(ids.size(1), all_ids.size(1), mask, ids.device)

    def _noise(self, x: Tensor) -> Tensor | None:
        return draw_noise(x.shape, x.device) if self.training and self.config.dropout else None
