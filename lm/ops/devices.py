"""Which devices and cores this machine has."""

import math
import os
import re
import warnings

import psutil
import torch

from lm.console import note_once


def best_device() -> str:
    """As hardware.device names it."""
    if fault := gpu_fault():
        note_once(f"{fault} Until then lm uses the CPU.", "Warning")
    elif torch.cuda.device_count():
        return "gpu"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def gpu_fault() -> str | None:
    """Why torch cannot use the NVIDIA card that is there."""
    cure = "Install a build of torch for it, such as with --index-url https://download.pytorch.org/whl/cu126."
    if not torch.cuda.device_count():  # the count includes unusable cards
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            major, minor = torch.cuda.get_device_capability()
    except RuntimeError as error:
        reason = str(error).splitlines()[0].split(". ")[0]
        return f"torch cannot start the GPU ({reason}). Update its driver. Or: {cure}"
    built_for = [int(found[1]) for name in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", name))]
    return f"This GPU is too old for this torch. {cure}" if 10 * major + minor < min(built_for, default=0) else None


def usable_cores() -> int:
    """torch's own count, unless torchrun has lowered that to one without being asked."""
    parent = psutil.Process().parent()
    if "TORCHELASTIC_RUN_ID" in os.environ and parent and "OMP_NUM_THREADS" not in parent.environ():
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
        return int(min(allowed, psutil.cpu_count(logical=False) or 1))
    return torch.get_num_threads()
