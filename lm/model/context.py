"""The context of a forward pass, which every part of the model gets beside its input, and the key-value cache."""

import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lm.errors import UserError
from lm.model.config import ModelConfig
from lm.ops.attention import causal_mask, rotation_at
from lm.ops.dropout import draw_noise, swap_random_state

FINISHED = torch.ones((), device="cpu")  # the progress outside training
ambient = threading.local()  # `.context`, for a part that a wrapper calls with x alone

BlockOutput = tuple[Tensor, dict[str, Any], list[Tensor], Tensor | None]


class Cache:
    """A key-value cache for `capacity` tokens. A slot holds one history: the ids, a layer's keys, an idea's values."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.slots: list[Tensor] = []

    def extend(self, slot: int, new: Tensor, dim: int) -> Tensor:
        """Store the values of the latest tokens, with time along `dim`, and return those of all the tokens."""
        if slot == len(self.slots):
            self.slots.append(new.new_empty((*new.shape[:dim], self.capacity, *new.shape[dim + 1 :])))
        self.slots[slot].narrow(dim, self.length - new.size(dim), new.size(dim)).copy_(new)
        return self.slots[slot].narrow(dim, 0, self.length)


class Cursor:
    """One forward pass's access to the cache, to which it appends `ids`.

    It deals out the slots in the order of the calls, which is the same in every pass, whatever an idea has added.
    """

    def __init__(self, cache: Cache, ids: Tensor) -> None:
        cache.length += ids.size(1)
        self.cache = cache
        self.slot = 0
        self.all_ids = cache.extend(0, ids, dim=1)

    def extend(self, new: Tensor, dim: int) -> Tensor:
        self.slot += 1
        return self.cache.extend(self.slot, new, dim)


@dataclass
class Context:
    """What each part is told about the forward pass, beside its input."""

    ids: Tensor  # (batch, time)
    positions: Tensor  # (batch or 1, time)
    length: int  # the tokens that attention can see, including those in the cache
    shared: dict[str, Any] = field(default_factory=dict)  # from one part to later ones, within one pass
    progress: Tensor = FINISHED  # from 0 to 1; if it were a float, each step would be compiled anew
    attention_input: Tensor | None = None
    hidden: Tensor | None = None  # what the head was given

    mask: Tensor | None = None
    rotation: Tensor | None = None
    cursor: Cursor | None = None
    noise: tuple[Tensor | None, Tensor | None] = (None, None)
    ple: Tensor | None = None
    losses: list[Tensor] = field(default_factory=list)
    dropout_stream: Tensor | None = None  # lm's own random state, set aside while ideas draw from another

    @classmethod
    def of(cls, ids: Tensor, progress: Tensor) -> "Context":
        """Make the context of whole rows, for an edit that runs outside the model."""
        return cls(ids, torch.arange(ids.size(1), device=ids.device)[None], ids.size(1), progress=progress)

    def earlier(self, x: Tensor, steps: int = 1) -> Tensor:
        """Return x (batch, time, ...) as it was `steps` tokens before, or zero before the text or document."""
        if steps < 0:
            raise UserError(
                f"context.earlier cannot look {-steps} ahead: no position may see later tokens. Give it 0 or more "
                "steps."
            )
        if x.shape[:2] != self.ids.shape:
            raise UserError(
                f"context.earlier takes a tensor that starts with (batch, time) = {tuple(self.ids.shape)}, and got "
                f"{tuple(x.shape)}. Put time second."
            )
        time = x.size(1)
        first = self.length - time - steps
        known = self.history(x, dim=1)[:, max(0, first) : max(0, first + time)]
        if self.mask is not None and known.size(1):
            visible = self.mask[:, 0].diagonal(first, 1, 2)[:, : known.size(1)]
            known = known.masked_fill(~visible.view(*visible.shape, *[1] * (x.dim() - 2)), 0)
        return torch.cat((x.new_zeros((len(x), time - known.size(1), *x.shape[2:])), known), dim=1)

    def distances(self) -> Tensor:
        """Return how many tokens each key lies before each query, as (queries, keys). Later keys are negative."""
        keys = torch.arange(self.length, device=self.ids.device)
        return keys[-self.ids.size(1) :, None] - keys

    def add_loss(self, term: Tensor) -> None:
        """Add one number to the training loss: a mean over the tokens, already times its weight."""
        if not isinstance(term, Tensor) or term.numel() != 1:
            raise UserError("context.add_loss takes a tensor with one number. Use .mean(), and not .item().")
        self.losses.append(term.float().reshape(()))

    def history(self, x: Tensor, dim: int) -> Tensor:
        """Return x for the last `length` tokens, of which the earlier ones come from the cache."""
        return x if self.cursor is None else self.cursor.extend(x, dim).narrow(dim, -self.length, self.length)

    def swap_streams(self) -> None:
        """Call this before and after lm draws its own dropout, so that an idea's draws do not move it."""
        if self.dropout_stream is not None:
            self.dropout_stream = swap_random_state(self.dropout_stream, self.ids.device)

    def draw_noise(self, x: Tensor, rate: float) -> Tensor | None:
        """Draw the noise for dropout on x, unless the rate is 0."""
        if not rate:
            return None
        self.swap_streams()
        noise = draw_noise(x.shape, x.device)
        self.swap_streams()
        return noise

    def fork(self) -> "Context":
        """Return a copy to write to, so that a block that is computed again starts from what it had at first."""
        # copy.copy and dataclasses.replace slow generation measurably.
        own: dict[str, Any] = {"shared": dict(self.shared), "losses": []}
        return Context(**vars(self) | own)


def new_context(
    config: ModelConfig,
    eod_id: int,
    ids: Tensor,
    cursor: Cursor | None = None,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    **fields: Any,
) -> Context:
    """Work out the positions and the attention mask of a pass over `ids`, which follow whatever is in the cache.

    `mask` is true where a key may be seen: (batch, keys) for padding, or (batch, time, keys). It only ever narrows
    causal attention.
    """
    all_ids = cursor.all_ids if cursor else ids
    time = ids.size(1)
    end = all_ids.size(1)
    if end > config.max_length:
        raise UserError(f"{end} tokens do not fit the model's context of {config.max_length}. Pass fewer tokens.")
    if positions is None:
        positions = torch.arange(end - time, end, device=ids.device)[None]
    keys = min(end, time + config.attention_window - 1)  # attention's window slides over a longer text
    if mask is not None:
        mask = (mask[:, None] if mask.dim() == 2 else mask)[..., -keys:].bool()
    if config.doc_mask:
        documents = (all_ids[:, -keys:] == eod_id).cumsum(1)
        same_document = documents[:, -time:, None] == documents[:, None]
        mask = same_document if mask is None else mask & same_document
    mask = causal_mask(time, keys, mask, ids.device, config.attention_window)
    rotation = rotation_at(positions, config.head_size, config.rope_base) if config.rotary else None
    return Context(ids, positions, keys, mask=mask, rotation=rotation, cursor=cursor, **fields)


class AnyCall:
    """Marks a module that may be called with the context or without. Each part is one, once an idea is applied."""


def call_part(part: nn.Module, x: Tensor, context: Context) -> Tensor:
    """Call a part outside the blocks, with the context if it takes one."""
    if not isinstance(part, AnyCall):
        return part(x)
    x = part(x, context)
    ambient.context = None
    return x


def call_block(block: nn.Module, x: Tensor, context: Context) -> BlockOutput:
    """Call a block and return what it wrote. Having no side effects, this can be compiled and computed again."""
    own = context.fork()
    return block(x, own), own.shared, own.losses, own.dropout_stream
