"""Whether torch.compile has what it needs here."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from lm.errors import UserError


def can_compile(device: str) -> bool:
    headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    compiler = shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++"))
    backend = device == "cpu" or (device == "cuda" and importlib.util.find_spec("triton"))
    return bool(headers and compiler and backend)


def require_compiler(device: str, request: str) -> None:
    if not can_compile(device):
        raise UserError(
            f"{request} needs a C++ compiler and Python's headers, and Triton on a GPU. Install them, or leave it out."
        )
