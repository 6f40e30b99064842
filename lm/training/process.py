"""This process's memory as the operating system sees it, and a quicker import of Lightning. It needs no torch."""

import ctypes
import importlib.metadata
import importlib.util
import logging
import platform
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def peak_resident_bytes(usage: Any = None) -> int:
    """Return the peak resident memory of this process, or of the one whose `usage` os.wait4 gave."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = (usage or resource.getrusage(resource.RUSAGE_SELF)).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def host_memory_limit() -> int:
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    with suppress(AttributeError):  # Linux has it
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    with suppress(OSError, ValueError):  # a container's
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii")))
    return min(limit for limit in limits if limit > 0)


def keep_freed_memory() -> None:
    """Stop malloc from handing large tensors back to the system, or every step would fault their pages in."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(M_MMAP_MAX, 0)


def defer_torchmetrics() -> None:
    """Lightning needs two of its classes, but the whole package brings in transformers and much of scipy.

    That is a quarter of a command's start. So the rest is imported when a user's callback first asks for it.
    """
    spec = None if "torchmetrics" in sys.modules else importlib.util.find_spec("torchmetrics")
    if not (spec and (loader := spec.loader)):
        return
    package: Any = importlib.util.module_from_spec(spec)
    package.__version__ = importlib.metadata.version(spec.name)
    package._logger = logging.getLogger(spec.name)
    sys.modules[spec.name] = package

    def import_the_rest(name: str) -> Any:
        del package.__getattr__
        loader.exec_module(package)
        return getattr(package, name)

    try:
        importlib.import_module("torchmetrics.utilities")  # it and the next import each other, so it comes first
        package.Metric = importlib.import_module("torchmetrics.metric").Metric
        package.MetricCollection = importlib.import_module("torchmetrics.collections").MetricCollection
        package.__getattr__ = import_the_rest
    except ImportError:  # another release may be laid out in another way
        loader.exec_module(package)
