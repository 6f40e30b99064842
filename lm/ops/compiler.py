"""Whether torch.compile has what it needs here."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from lm.errors import UserError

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
