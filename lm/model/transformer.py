"""The model of every family, which users know as `lm.Model`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from lm.errors import UserError
from lm.model.config import ModelConfig
from lm.model.context import BlockOutput, Cache, Context, Cursor, call_block, call_part, new_context
from lm.model.hooks import Additions, Batch, Hooks, Reader
from lm.model.layers import Block, Head, PerLayerEmbeddings, as_module, make_norm
from lm.model.mixer import ExpertFunction
from lm.ops.dropout import dropout


class Prediction(NamedTuple):
    """The output of a forward pass. Logits are large, so the caller applies the head to the rows that it needs."""

    hidden: Tensor  # (batch, time, d_model)
    head_input: Tensor  # the hidden states; or the logits themselves, where it took whole texts to make them
    head: Callable[[Tensor], Tensor] = Tensor.float

    def logits(self, last: int = 0) -> Tensor:
        """Return the logits (batch, time, vocab_size) at the `last` positions, or else at all of them."""
        return self.head(self.head_input[:, -last:])


class Transformer(nn.Module):
    """A pre-norm causal decoder, with the other members of its ensemble and the methods that ideas call."""

    def __init__(self, config: ModelConfig, vocab_size: int, eod_id: int = 0) -> None:
        super().__init__()
        self.config = config
        self.vocab_size = vocab_size
        self.eod_id = eod_id  # the token that ends a document
        self._add_parts()
        self.max_length = config.max_length  # the most tokens that it reads at once
        alone = replace(config, members=1)
        self.others: Any = nn.ModuleList(Transformer(alone, vocab_size, eod_id) for _ in range(config.members - 1))
        self.hooks = Hooks()
        self.additions = Additions()
        self.requests: list[tuple[list[Tensor], dict[str, Any]]] = []  # from `optimize`, until the idea has returned

    def _add_parts(self) -> None:
        config = self.config
        vocab_size = self.vocab_size
        self.embedding: nn.Module = nn.Embedding(vocab_size, config.d_model)
        self.positions = None if config.rotary else nn.Embedding(config.context, config.d_model)
        self.ple = PerLayerEmbeddings(config, vocab_size) if config.ple else None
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

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def cacheable(self) -> bool:
        """Whether it predicts the same with a key-value cache, and with padding."""
        return self.additions.cacheable

    @property
    def members(self) -> list["Transformer"]:
        """The networks of the ensemble, each of which trains alone."""
        return [self, *self.others]

    @property
    def head_matrix(self) -> Tensor | None:
        """The head's weight, if multiplying by that is all that it takes to make the logits."""
        head = self.head
        kind = type_before_parametrizations(head)
        plain = kind is Head or (kind is nn.Linear and head.bias is None)
        hooked = head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head) or self.hooks.logits
        return head.weight if plain and not hooked else None

    def for_ideas(self) -> "Transformer":
        """Return what an idea is given to edit."""
        return self

    def predict(self, ids: Tensor, **inputs: Any) -> Prediction:
        """Predict with the whole model. `inputs` may have a cache's `cursor`, and a `mask` and `positions` for padding.

        Outside training, the ensemble's members average their logits, and the mixer then adds its experts.
        """
        first = self.predict_alone(ids, **inputs)
        mixer = self.hooks.mixer
        if self.training or not (self.others or mixer.voters):
            return first
        logits = first.logits().float()
        if self.others:
            for other in self.others:
                logits = logits + other.predict_alone(ids, **inputs).logits().float()
            logits = logits / len(self.members)
        return Prediction(first.hidden, mixer(logits, ids, first.hidden, **inputs) if mixer.voters else logits)

    def predict_in_pieces(self, ids: Tensor, cache: Cache | None = None, **inputs: Tensor) -> Iterator[Prediction]:
        """Read a long text one context at a time, which is cheaper. `inputs` has the whole mask and positions."""
        length = ids.size(1)
        size = self.config.context if self.cacheable else length
        if length > size:
            cache = cache or Cache(length)
        for start in range(0, length, size):
            end = start + size
            piece = ids[:, start:end].clone()  # Through a view, an idea could reach later tokens.
            own = {name: value[:, 0 if name == "mask" else start : end] for name, value in inputs.items()}
            yield self.predict(piece, cursor=cache and Cursor(cache, piece), **own)

    def predict_alone(
        self, ids: Tensor, run_block: Callable[..., BlockOutput] = call_block, **inputs: Any
    ) -> Prediction:
        """Predict with this network and the ideas' edits of its logits. `inputs` are those of `new_context`."""
        context = new_context(self.config, self.eod_id, ids, **inputs)
        hidden = context.hidden = self(ids, context, run_block)
        if not self.hooks.logits:
            return Prediction(hidden, hidden, self.logits)
        logits = self.logits(hidden).float()
        for edit in self.hooks.logits:
            logits = call_part(edit, logits, context)
        return Prediction(hidden, logits)

    def trained_state(self) -> dict[str, Tensor]:
        """Return the state without the weights that are frozen under adapters."""
        return {name: value for name, value in self.state_dict().items() if name not in self.additions.frozen}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        self.size_buffers({name: value.shape for name, value in state_dict.items()})
        frozen = {name: self.get_parameter(name) for name in self.additions.frozen}
        return super().load_state_dict({**frozen, **state_dict}, strict, assign)

    def size_buffers(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Give the buffers that ideas have left empty their stored shapes."""
        for name in self.additions.empty_buffers & shapes.keys():
            owner, _, own_name = name.rpartition(".")
            setattr(self.get_submodule(owner), own_name, self.get_buffer(name).new_zeros(shapes[name]))

    def optimize(
        self,
        part: nn.Module | Tensor,
        lr: float | None = None,
        weight_decay: float | None = None,
        adamw: bool = False,
        by_rows: bool = False,
    ) -> None:
        """For an idea: give a parameter, or all of a module's, its own learning rate, weight decay or optimizer."""
        if not isinstance(part, nn.Module | nn.Parameter) or min(lr or 0, weight_decay or 0) < 0:
            raise UserError("model.optimize takes a module or an nn.Parameter, and numbers of 0 or more.")
        if by_rows and (not isinstance(part, nn.Embedding) or lr is None or weight_decay or adamw):
            raise UserError("model.optimize with by_rows=True takes an nn.Embedding and its lr, and nothing else.")
        asked = {"lr": lr, "weight_decay": weight_decay, "matrices": () if adamw else None, "by_rows": by_rows or None}
        parameters: list[Tensor] = list(part.parameters()) if isinstance(part, nn.Module) else [part]
        self.requests.append((parameters, {name: value for name, value in asked.items() if value is not None}))

    def edit_batch(self, edit: Callable[[Batch, Context], Batch]) -> None:
        """For an idea: train on `edit(batch, context)` in place of each step's batch."""
        self.hooks.batch.append(as_module(edit))

    def edit_logits(self, edit: Callable[..., Tensor]) -> None:
        """For an idea: predict by `edit(logits, context)`, of shape (batch, time, vocab_size)."""
        self.hooks.logits.append(as_module(edit))

    def edit_loss(self, edit: Callable[..., Tensor]) -> None:
        """For an idea: train on `edit(chunk, context)`, one loss for each token, in place of the cross-entropy."""
        self.hooks.loss.append(as_module(edit))

    def mix_in(self, vote: ExpertFunction, sets: int) -> None:
        """For an idea: outside training, interpolate with the `sets` expert distributions of `vote(past)`."""
        self.hooks.mixer.add(as_module(vote), sets)

    def read_text(self, read: Reader) -> None:
        """For an idea: call `read(tokens, weights)` on the training text, before the first step."""
        self.hooks.readers.append(read)

    def readers(self) -> list[Reader]:
        return [*(read for member in self.members for read in member.hooks.readers), *self.hooks.mixer.readers]

    def average_weights(self, share: Callable[[int, float], float]) -> None:
        """For an idea: score and keep an average, to which each step's weights add `share(step, progress)`."""
        if self.hooks.averaging or not callable(share):
            raise UserError(
                "model.average_weights takes a function of (step, progress), and only one idea may call it."
            )
        self.hooks.averaging = share
