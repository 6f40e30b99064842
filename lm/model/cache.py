"""What the model keeps of the tokens seen so far. The caller owns the cache; the model keeps nothing between calls."""

from torch import Tensor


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
