"""The decoder of every family: token ids in, hidden states out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lm.errors import UserError
from lm.model.additions import Additions
from lm.model.blocks import Block
from lm.model.config import ModelConfig
from lm.model.context import FINISHED, Cache, Context, Cursor, ambient
from lm.model.hooks import Batch, Hooks, Reader
from lm.model.layers import Head, Linear, RMSNorm, as_module, make_norm
from lm.model.mixer import NO_TOKEN, Past, Voter
from lm.ops.attention import causal_mask
from lm.ops.dropout import draw_noise, dropout
from lm.ops.rotary import rotation_at

BlockOutput = tuple[Tensor, dict[str, Any], list[Tensor], Tensor | None]


def call_block(block: nn.Module, x: Tensor, context: Context) -> BlockOutput:
    """With no side effects, so that it can be compiled and computed again: what the block writes is returned."""
    own = context.fork()
    return block(x, own), own.shared, own.losses, own.dropout_stream


def _without_padding(text: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return text
    return text.where((mask if mask.dim() == 2 else mask[:, -1]).bool(), NO_TOKEN)


class PerLayerEmbeddings(nn.Module):
    """A small embedding of each token for each layer: looked up, projected from the main embedding, or both."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.d_ple = config.d_ple
        width = config.n_layers * config.d_ple
        self.table = nn.Embedding(vocab_size, width) if config.ple_source != "projection" else None
        self.projection = Linear(config.d_model, width, bias=False) if config.ple_source != "table" else None
        self.norm = RMSNorm(config.d_ple, config.norm_eps, gain=config.arch != "gemma" or self.projection is not None)

    def forward(self, ids: Tensor, x: Tensor) -> Sequence[Tensor]:
        parts = [self.table(ids) * self.d_ple**0.5] if self.table else []
        parts += [self.projection(x)] if self.projection else []
        return self.norm(sum(parts[1:], parts[0]).unflatten(-1, (-1, self.d_ple))).unbind(2)


class GemmaPerLayerEmbeddings(PerLayerEmbeddings):
    """Normalises the projection alone, where the other families normalise the sum."""

    def forward(self, ids: Tensor, x: Tensor) -> Sequence[Tensor]:
        by_layer = -1, self.d_ple
        parts = [self.table(ids).unflatten(-1, by_layer) * self.d_ple**0.5] if self.table else []
        if self.projection:
            parts.append(self.norm(self.projection(x).unflatten(-1, by_layer) * x.size(-1) ** -0.5))
        return (sum(parts[1:], parts[0]) * 0.5**0.5).unbind(2)


class Transformer(nn.Module):
    """`eod_id` is the token that starts a new document, for `doc_mask`."""

    def __init__(self, config: ModelConfig, vocab_size: int, eod_id: int = 0) -> None:
        super().__init__()
        self.config, self.vocab_size, self.eod_id = config, vocab_size, eod_id
        self.embedding: nn.Module = nn.Embedding(vocab_size, config.d_model)
        self.positions = None if config.rotary else nn.Embedding(config.context, config.d_model)
        per_layer = GemmaPerLayerEmbeddings if config.arch == "gemma" else PerLayerEmbeddings
        self.ple = per_layer(config, vocab_size) if config.ple else None
        self.blocks: Any = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm = make_norm(config)
        self.head: Any = Head(self.embedding)
        if not config.tied_head:
            self.head.weight = nn.Parameter(torch.zeros(vocab_size, config.d_model))  # type: ignore[misc]
        alone = replace(config, members=1)
        self.others: Any = nn.ModuleList(Transformer(alone, vocab_size, eod_id) for _ in range(config.members - 1))
        self.hooks = Hooks()
        self.additions = Additions()
        self.requests: list[tuple[list[Tensor], dict[str, Any]]] = []  # from `optimize`, until the idea has returned

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def members(self) -> list["Transformer"]:
        """Each trains alone. Outside training, the model predicts by the mean of their logits."""
        return [self, *self.others]

    @property
    def head_matrix(self) -> Tensor | None:
        """The head's weight, if multiplying by that is all that it takes to make the logits."""
        head = self.head
        plain = type(head) is Head or (type(head) is nn.Linear and head.bias is None)
        hooked = head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head) or self.hooks.logits
        return head.weight if plain and not hooked else None

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        self.size_buffers({name: value.shape for name, value in state_dict.items()})
        return super().load_state_dict(state_dict, strict, assign)

    def size_buffers(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """A buffer that an idea has left empty may take any size."""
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
        """For an idea: give a parameter, or all of a module's, its own peak rate, decay or optimizer."""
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

    def mix_in(self, vote: Voter, sets: int) -> None:
        """For an idea: outside training, mix the prediction with the `sets` sets of votes of `vote(past)`."""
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

    def logits(self, hidden: Tensor) -> Tensor:
        """Of any rows of what `forward` gave. An edit or a mix needs whole texts, so there it has made them."""
        return hidden if self._makes_logits else self.head(hidden)

    def forward(
        self,
        ids: Tensor,
        *,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        cache: Cache | None = None,
        run_block: Callable[..., BlockOutput] = call_block,
        losses: list[Tensor] | None = None,
        dropout_stream: Tensor | None = None,
        progress: Tensor = FINISHED,
    ) -> Tensor:
        """Hidden states (batch, time, d_model) for ids (batch, time) that follow whatever is in `cache`.

        `mask` is true where a key may be seen: (batch, keys) for padding, or (batch, time, keys). It only ever narrows
        causal attention. The rest is for training: `run_block` compiles and recomputes, `losses` receives the ideas'
        terms, and `dropout_stream` is the random state for lm's dropout, where ideas draw from the current one.
        """
        if (end := (cache.length if cache else 0) + ids.size(1)) > self.config.reach:
            raise UserError(f"{end} tokens do not fit the model's context of {self.config.reach}. Pass fewer.")
        cursor = Cursor(cache) if cache else None
        text = cursor.extend(ids, dim=1) if cursor else ids
        context = self._context(ids, text, mask, positions, cursor)
        context.losses = [] if losses is None else losses
        context.dropout_stream = dropout_stream
        context.progress = progress
        x = hidden = self._hidden(context, run_block)
        if self._makes_logits:
            x = self._logits(hidden, context)
        if self.others and not self.training:
            for member in self.others:
                own = replace(context, shared={})
                x = x + member._logits(member._hidden(own, run_block), own)
            x = x / self.config.members
        if self._mixes:
            every_hidden = cursor.extend(hidden, dim=1) if cursor else hidden
            x = self.hooks.mixer(x, Past(_without_padding(text, mask), every_hidden.float(), ids.size(1)))
        if cache:
            cache.length = text.size(1)
        return x

    def _hidden(self, context: Context, run_block: Callable[..., BlockOutput]) -> Tensor:
        ids = context.ids
        x = self._call(self.embedding, ids, context)
        if self.config.arch == "gemma":
            x = x * self.config.d_model**0.5
        if self.positions:
            x = x + self.positions(context.positions)
        x = dropout(x, self._noise(x, context), self.config.dropout)
        ple = self.ple(ids, x) if self.ple else [None]
        for layer, block in enumerate(self.blocks):
            context.noise = self._noise(x, context), self._noise(x, context)
            context.ple = ple[layer % len(ple)]
            # A fork, since a block that is computed again later is handed the same object.
            x, context.shared, added, context.dropout_stream = run_block(block, x, context.fork())
            context.losses.extend(added)
        return self._call(self.norm, x, context)

    def _logits(self, hidden: Tensor, context: Context) -> Tensor:
        context.hidden = hidden
        logits = self.head(hidden).float()
        for edit in self.hooks.logits:
            logits = self._call(edit, logits, context)
        return logits

    def in_pieces(self, ids: Tensor, cache: Cache | None = None, **of_all: Tensor) -> Iterator[Tensor]:
        """What `forward` gives, a context at a time, which is cheaper. `of_all` has its mask and positions."""
        length = ids.size(1)
        size = self.config.context if self.additions.cacheable else length
        if length <= size:
            yield self(ids, cache=cache, **of_all)
            return
        cache = cache or Cache(length)
        for start in range(0, length, size):
            end = start + size
            options = {name: value[:, 0 if name == "mask" else start : end] for name, value in of_all.items()}
            yield self(ids[:, start:end].clone(), cache=cache, **options)  # a copy, or an idea could reach later tokens

    @property
    def _mixes(self) -> bool:
        return bool(self.hooks.mixer.voters) and not self.training

    @property
    def _makes_logits(self) -> bool:
        return bool(self.hooks.logits) or self._mixes or bool(self.others and not self.training)

    def _context(
        self, ids: Tensor, text: Tensor, mask: Tensor | None, positions: Tensor | None, cursor: Cursor | None
    ) -> Context:
        end = text.size(1)
        start = end - ids.size(1)
        if positions is None:
            positions = torch.arange(start, end, device=ids.device)[None]
        first_seen = max(0, start + 1 - self.config.context)
        context = Context(ids, positions, end - first_seen, cursor=cursor)
        context.mask = self._attention_mask(ids, text[:, first_seen:], None if mask is None else mask[..., first_seen:])
        if self.config.rotary:
            context.rotation = rotation_at(positions, self.config.head_size, self.config.rope_base)
        return context

    def _call(self, part: nn.Module, x: Tensor, context: Context) -> Tensor:
        if not self.additions.ideas:
            return part(x)
        x = part(x, context)
        ambient.context = None
        return x

    def _attention_mask(self, ids: Tensor, all_ids: Tensor, mask: Tensor | None) -> Tensor | None:
        if mask is not None:
            mask = mask.bool()[:, None] if mask.dim() == 2 else mask.bool()
        if self.config.doc_mask:
            documents = (all_ids == self.eod_id).cumsum(1)
            same_document = documents[:, -ids.size(1) :, None] == documents[:, None]
            mask = same_document if mask is None else mask & same_document
        return causal_mask(ids.size(1), all_ids.size(1), mask, ids.device, self.config.context)

    def _noise(self, x: Tensor, context: Context) -> Tensor | None:
        if not (self.training and self.config.dropout):
            return None
        context.swap_streams()
        noise = draw_noise(x.shape, x.device)
        context.swap_streams()
        return noise
