"""Which devices and cores this machine has, and whether torch.compile has what it needs."""

import importlib.util
import math
import os
import re
import shutil
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from lm.console import warn_once
from lm.errors import UserError

INSTALL = "install torch with --index-url https://download.pytorch.org/whl/"


def best_device() -> str:
    """Return the fastest usable device, as hardware.device names it."""
    if fault := gpu_fault():
        warn_once(f"{fault} Until then lm uses the CPU.")
    elif torch.cuda.device_count():
        return "gpu"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def gpu_fault() -> str | None:
    """Say why torch cannot use the NVIDIA card that is there, if it cannot."""
    if not torch.cuda.device_count():  # the count includes unusable cards
        return None
    try:
        major, minor = torch.cuda.get_device_capability()
    except RuntimeError as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        builds = "cu128 for a Blackwell card such as an RTX 50, and else cu126"
        return f"torch cannot start the GPU ({reason}). Update its driver. Or {INSTALL}BUILD, where BUILD is {builds}."
    architectures = torch.cuda.get_arch_list()
    built_for = [int(found[1]) for name in architectures if (found := re.match(r"sm_(\d+)", name))]
    if 10 * major + minor < min(built_for, default=0):
        return f"This GPU is too old for this torch. To use it, {INSTALL}cu126."
    can_translate = any(name.startswith("compute_") for name in architectures)  # for a later card, by the driver
    if built_for and major > max(built_for) // 10 and not can_translate:
        return f"This GPU is too new for this build of torch. To use it, {INSTALL}cu130."
    return None


def usable_cores() -> int:
    """Return torch's own number of threads, unless torchrun has lowered that to one without being asked."""
    parent = psutil.Process().parent()
    if "TORCHELASTIC_RUN_ID" in os.environ and parent and "OMP_NUM_THREADS" not in parent.environ():
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
        return int(min(allowed, psutil.cpu_count(logical=False) or 1))
    return torch.get_num_threads()


def memory_limit(on_cuda: bool) -> int:
    """Return the bytes that the GPU has, or else that this process may use."""
    if on_cuda:
        return torch.cuda.get_device_properties(0).total_memory
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    with suppress(AttributeError):  # Linux has it
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    with suppress(OSError, ValueError):  # a container's
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii")))
    return min(limit for limit in limits if limit > 0)


TRITONS_LEAST_CAPABILITY = 7


def can_compile(device: str) -> bool:
    headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    compiler = shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))
    if not (headers and compiler):
        return False
    if device != "cuda":
        return device == "cpu"
    # A plan for another machine has no card to ask.
    is_too_old = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] < TRITONS_LEAST_CAPABILITY
    return bool(importlib.util.find_spec("triton")) and not is_too_old


def require_compiler(device: str, request: str) -> None:
    if not can_compile(device):
        raise UserError(
            f"{request} needs a C++ compiler and Python's headers. On a GPU it also needs Triton, and a Volta card or "
            "newer. Install them, or leave it out."
        )
