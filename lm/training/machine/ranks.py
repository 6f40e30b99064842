"""This process's place among those that train one run, from the variables that torchrun and srun set."""

import functools
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from lm.errors import UserError
from lm.schema import HardwareConfig


@dataclass
class Ranks:
    """One process among those that train a run, and how they agree on numbers."""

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


def current_ranks() -> Ranks:
    if "LOCAL_RANK" in os.environ:
        return Ranks(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), "torchrun")
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return Ranks(int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"]), "srun")
    return Ranks()


def check_launch(config: HardwareConfig) -> None:
    ranks = current_ranks()
    if ranks.count not in (1, config.ranks):
        raise UserError(
            f"{ranks.launcher} started {ranks.count} processes, but hardware.devices={config.devices} times "
            f"hardware.nodes={config.nodes} is {config.ranks}. Make them agree."
        )
    if ranks.launcher == "srun" and ranks.count > 1 and os.environ.get("SLURM_NTASKS_PER_NODE") != str(config.devices):
        raise UserError(f"hardware.devices={config.devices} needs Slurm's --ntasks-per-node={config.devices}. Add it.")
    if ranks.count == 1 and config.nodes > 1:
        raise UserError(f"hardware.nodes={config.nodes} needs torchrun, srun or hydra.launcher.nodes.")


def rank_variables(devices: int) -> list[dict[str, str]]:
    """Return each rank's environment, as torchrun sets it. One device needs none, nor do ranks from srun."""
    if devices == 1 or current_ranks().count > 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(devices), "GROUP_RANK": "0"}
    shared["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(devices)]
