"""This process's memory as the operating system sees it. It needs no torch."""

import ctypes
import gc
import platform
import sys
from typing import Any

M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def peak_resident_bytes(usage: Any = None) -> int:
    """Return the peak resident memory of this process, or of the one whose `usage` os.wait4 gave."""
    import resource  # Windows lacks it, and lm does not train there

    peak = (usage or resource.getrusage(resource.RUSAGE_SELF)).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def keep_freed_memory() -> None:
    """Stop malloc from handing large tensors back to the system, or every step would fault their pages in."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(M_MMAP_MAX, 0)


def release_memory() -> None:
    """Hand back what a model has left behind, or it would lie beside the next one."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
