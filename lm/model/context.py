"""What every part of the model is told beside its input, and what the model keeps of the tokens seen so far."""

import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lm.errors import UserError
from lm.ops.dropout import swap_random_state

FINISHED = torch.ones((), device="cpu")  # the progress outside training
ambient = threading.local()  # `.context`, for a part that a wrapper calls with x alone


class Cache:
    """Room for `capacity` tokens. A slot holds one tensor's history: the ids, a layer's keys, an idea's values."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.slots: list[Tensor] = []

    def extend(self, slot: int, new: Tensor, dim: int) -> Tensor:
        """Take the new tokens' values, with time along `dim`, and return all of them so far."""
        if slot == len(self.slots):
            self.slots.append(new.new_empty((*new.shape[:dim], self.capacity, *new.shape[dim + 1 :])))
        self.slots[slot].narrow(dim, self.length, new.size(dim)).copy_(new)
        return self.slots[slot].narrow(dim, 0, self.length + new.size(dim))


class Cursor:
    """Deals out the slots in the order of the calls, which is the same in every pass, whatever an idea has added."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.slot = -1

    def extend(self, new: Tensor, dim: int) -> Tensor:
        self.slot += 1
        return self.cache.extend(self.slot, new, dim)


@dataclass
class Context:
    ids: Tensor  # (batch, time)
    positions: Tensor  # (batch or 1, time)
    length: int  # of the text so far, with what is in the cache and within attention's sight
    shared: dict[str, Any] = field(default_factory=dict)  # from one part to later ones, within one pass
    progress: Tensor = field(default_factory=lambda: FINISHED)  # as a float, each step would be compiled anew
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
        """For whole rows, outside the model."""
        return cls(ids, torch.arange(ids.size(1), device=ids.device)[None], ids.size(1), progress=progress)

    def earlier(self, x: Tensor, steps: int = 1) -> Tensor:
        """x, of shape (batch, time, ...), as it was `steps` tokens before. Zero before the text or document starts."""
        if steps < 0:
            raise UserError(f"context.earlier cannot look {-steps} ahead: no position may see later tokens.")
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
        """How many tokens each key lies before each query, as (queries, keys). Negative for later keys."""
        keys = torch.arange(self.length, device=self.ids.device)
        return keys[-self.ids.size(1) :, None] - keys

    def add_loss(self, term: Tensor) -> None:
        """Add one number to the training loss: a mean over the tokens, already times its weight."""
        if not isinstance(term, Tensor) or term.numel() != 1:
            raise UserError("context.add_loss takes a tensor with one number. Use .mean(), and not .item().")
        self.losses.append(term.float().reshape(()))

    def history(self, x: Tensor, dim: int) -> Tensor:
        """x for the last `length` tokens."""
        return x if self.cursor is None else self.cursor.extend(x, dim).narrow(dim, -self.length, self.length)

    def swap_streams(self) -> None:
        """Before and after lm draws its own dropout, so that an idea's draws do not move it."""
        if self.dropout_stream is not None:
            self.dropout_stream = swap_random_state(self.dropout_stream, self.ids.device)

    def fork(self) -> "Context":
        """A copy to write to, so that a block that is computed again starts from what it had the first time."""
        return Context(  # spelt out, since dataclasses.replace is several times slower
            ids=self.ids,
            positions=self.positions,
            length=self.length,
            shared=dict(self.shared),
            progress=self.progress,
            mask=self.mask,
            rotation=self.rotation,
            cursor=self.cursor,
            noise=self.noise,
            ple=self.ple,
            dropout_stream=self.dropout_stream,
        )
