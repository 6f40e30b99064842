"""Resolving the `hardware` settings on this machine, checking that a run fits its memory, and the ranks of DDP."""

import functools
import os
import platform
import re
import socket
import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from lm.errors import UserError, require
from lm.keys import AUTO
from lm.model.init import parameter_count, weightless_model
from lm.ops.devices import best_device, can_compile, gpu_fault, memory_limit, require_compiler
from lm.schema import Config, HardwareConfig
from lm.training.process import keep_freed_memory, peak_resident_bytes

# From these training FLOPs on, compiling saves more time than it takes.
COMPILE_PAYS_FROM = {"cpu": 2e13, "cuda": 2e15}
COMPILE_PAYS_FROM_MINUTES = 5  # about the same, for a budget in time
# Dense bf16 FLOP/s from NVIDIA's data sheets. The first name that matches counts.
PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "A100": 312e12,
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
BYTES_PER_WEIGHT = 12  # itself, its gradient, and one number of the optimizer's
SMALLEST_VOCABULARY = 256


class MissingDeviceError(UserError):
    """The run asks for a device that this machine lacks."""


@dataclass(frozen=True)
class Hardware:
    """The kind of device that a job runs on, and the precision that it uses there."""

    device: str  # as torch names it: cpu, cuda or mps
    name: str
    precision: str
    native_bf16: bool

    @property
    def peak_flops(self) -> float | None:
        rates = (rate for name, rate in PEAK_FLOPS.items() if re.search(rf"\b{name}\b", self.name))
        return next(rates, None) if self.precision != "fp32" else None


def resolve_hardware(config: HardwareConfig) -> Hardware:
    kind = best_device() if config.device == AUTO else config.device
    if kind != "cpu":
        if kind == "gpu" and (fault := gpu_fault()):
            raise MissingDeviceError(fault)
        present = torch.cuda.device_count() if kind == "gpu" else int(torch.backends.mps.is_available())
        if not present:
            raise MissingDeviceError(f"hardware={kind}: torch finds no such device here. Use hardware=auto or cpu.")
        if present < config.devices:
            raise MissingDeviceError(f"hardware.devices={config.devices}, but torch finds only {present}. Lower it.")
    if kind == "gpu":
        bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return Hardware("cuda", torch.cuda.get_device_name(), _precision(config, "bf16" if bf16 else "fp16"), bf16)
    cpu = torch.cpu.get_capabilities()
    name = str(cpu.get("cpu_name") or platform.machine())
    has_instructions = kind == "cpu" and any(map(cpu.get, ("avx512_bf16", "amx_bf16", "bf16")))
    bf16 = has_instructions and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return Hardware(kind, name, _precision(config, "bf16" if bf16 else "fp32"), bf16)


def assumed_hardware(config: HardwareConfig) -> Hardware:
    """Describe the hardware of a job that is planned here and runs on another machine."""
    require(config.device != AUTO, "hardware", config.device, "cpu or gpu for jobs that go to another machine")
    device, fastest = ("cuda", "bf16") if config.device == "gpu" else (config.device, "fp32")
    return Hardware(device, "", _precision(config, fastest), native_bf16=False)


def _precision(config: HardwareConfig, fastest: str) -> str:
    return fastest if config.precision == AUTO else config.precision


def should_compile(choice: bool | str, device: str, training_flops: float, minutes: float | None = None) -> bool:
    if choice == AUTO:
        pays = minutes >= COMPILE_PAYS_FROM_MINUTES if minutes else training_flops >= COMPILE_PAYS_FROM.get(device, 0)
        # Other systems often have a compiler that torch cannot use. Apple's lacks OpenMP.
        return sys.platform == "linux" and can_compile(device) and pays
    if choice:
        require_compiler(device, "hardware.compile=true")
    return bool(choice)


def tune_process(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.backends.cuda.matmul.allow_tf32 = True
    keep_freed_memory()


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.accelerator.synchronize()


def peak_memory_bytes(device: str) -> int:
    """Return the peak memory of the tensors on a GPU, or of the whole process on a CPU."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return torch.mps.driver_allocated_memory() if device == "mps" else peak_resident_bytes()


def require_room(config: Config, hardware: Hardware, vocab_size: int = SMALLEST_VOCABULARY) -> None:
    """Refuse a run that cannot fit in memory. The estimate is a lower bound, with one sequence at a time."""
    shape = config.model
    limit = memory_limit(hardware.device == "cuda")
    parameters = parameter_count(weightless_model(shape, vocab_size))
    kept_layers = 1 if config.train.recompute else shape.n_layers
    values = shape.context * kept_layers * (4 * shape.d_model + shape.ff_width)
    for_weights = (
        torch.float32.itemsize if config.train.lora or config.train.frozen else BYTES_PER_WEIGHT
    ) * parameters
    for_values = values * DTYPES[hardware.precision].itemsize
    if for_weights + for_values > limit:
        smaller = "Lower model.d_model or model.n_layers"
        if config.train.init_from:
            smaller = "Set train.lora, or start from a smaller model"
        hint = smaller if for_weights > for_values else "Lower model.context"
        raise UserError(
            f"Training this model needs over {(for_weights + for_values) / 2**30:,.1f} GB of memory, and only "
            f"{limit / 2**30:,.1f} GB are here. {hint}. `lm inspect` estimates the memory that a run needs."
        )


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
        """Exchanging numbers on the CPU does not make the host wait for a GPU."""
        return dist.new_group(backend="gloo")

    def sum(self, values: Any, operation: str = "SUM") -> Any:
        """Add up the values of all the ranks, and return a numpy array of the same shape."""
        shared = torch.tensor(values, dtype=torch.float64)
        if self.count > 1:
            dist.all_reduce(shared, getattr(dist.ReduceOp, operation), self._on_host)
        return shared.numpy()

    def max(self, values: list[float]) -> list[float]:
        return self.sum(values, "MAX").tolist()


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
        raise UserError(
            f"hardware.nodes={config.nodes} needs torchrun, srun or hydra.launcher.nodes to start a process on each "
            "node. Use one of them."
        )


def rank_variables(devices: int) -> list[dict[str, str]]:
    """Return each rank's environment, as torchrun sets it. One device needs none, nor do ranks from srun."""
    if devices == 1 or current_ranks().count > 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(devices), "GROUP_RANK": "0"}
    shared["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(devices)]
