"""The pre-norm causal decoder of every family: token ids in, hidden states out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lm.model.config import ModelConfig
from lm.model.context import BlockOutput, Context, call_block, call_part, new_context
from lm.model.layers import Block, GemmaPerLayerEmbeddings, Head, PerLayerEmbeddings, make_norm
from lm.ops.dropout import dropout


class Decoder(nn.Module):
    """One network. `eod_id` is the token that starts a new document, for `doc_mask`."""

    def __init__(self, config: ModelConfig, vocab_size: int, eod_id: int = 0) -> None:
        super().__init__()
        self.config = config
        self.vocab_size = vocab_size
        self.eod_id = eod_id
        self._add_parts()

    def _add_parts(self) -> None:
        config = self.config
        vocab_size = self.vocab_size
        self.embedding: nn.Module = nn.Embedding(vocab_size, config.d_model)
        self.positions = None if config.rotary else nn.Embedding(config.context, config.d_model)
        per_layer = GemmaPerLayerEmbeddings if config.arch == "gemma" else PerLayerEmbeddings
        self.ple = per_layer(config, vocab_size) if config.ple else None
        self.blocks: Any = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = make_norm(config)
        self.head: Any = Head(self.embedding)
        if not config.tied_head:
            self.head.weight = nn.Parameter(torch.zeros(vocab_size, config.d_model))  # type: ignore[misc]

    def forward(
        self, ids: Tensor, context: Context | None = None, run_block: Callable[..., BlockOutput] = call_block
    ) -> Tensor:
        """Map ids (batch, time) to hidden states (batch, time, d_model). `run_block` may compile or recompute."""
        context = context or new_context(self.config, self.eod_id, ids)
        rate = self.config.dropout if self.training else 0
        x = call_part(self.embedding, ids, context)
        if self.config.arch == "gemma":
            x = x * self.config.d_model**0.5
        if self.positions:
            x = x + self.positions(context.positions)
        x = dropout(x, context.draw_noise(x, rate), rate)
        ple = self.ple(ids, x) if self.ple else [None]
        for layer, block in enumerate(self.blocks):
            context.noise = context.draw_noise(x, rate), context.draw_noise(x, rate)
            context.ple = ple[layer % len(ple)]
            # The block gets a copy, since one that is computed again later is handed the same object.
            x, context.shared, losses, context.dropout_stream = run_block(block, x, context.fork())
            context.losses.extend(losses)
        return call_part(self.norm, x, context)

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the head to any rows of hidden states."""
        return self.head(hidden)
