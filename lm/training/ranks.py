"""This process's place among those that train one run."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass
class Ranks:
    rank: int = 0
    count: int = 1
    launcher: str | None = None  # "torchrun" also for the processes that we start, which get the same variables

    @property
    def leads(self) -> bool:
        """The leader alone prints and writes."""
        return self.rank == 0

    @functools.cached_property
    def _on_host(self) -> dist.ProcessGroup:
        """Agreeing through the CPU keeps a GPU's queue running."""
        return dist.new_group(backend="gloo")

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, "SUM")

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, "MAX")

    def wait_for_all(self) -> None:
        self.sum([0])

    def _reduce(self, values: Sequence[float], operation: str) -> list[float]:
        if self.count == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(shared, getattr(dist.ReduceOp, operation), self._on_host)
        return shared.tolist()
