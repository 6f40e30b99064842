"""Refusing a run that cannot fit this machine, before any of it is built."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from lm.config.schema import Config
from lm.errors import UserError
from lm.model.init import weightless_model
from lm.model.size import parameter_count
from lm.training.hardware import DTYPES, Hardware

BYTES_PER_WEIGHT = 12  # itself, its gradient, and one number of the optimizer's
SMALLEST_VOCABULARY = 256


def memory_limit(device: str) -> int:
    if device == "cuda":
        return torch.cuda.get_device_properties(0).total_memory
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    with suppress(AttributeError):  # Linux has it
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    with suppress(OSError, ValueError):  # a container's
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii")))
    return min(limit for limit in limits if limit > 0)


def require_room(config: Config, hardware: Hardware, vocab_size: int = SMALLEST_VOCABULARY) -> None:
    """From the least that it needs, with one sequence at a time, so that a run which fits is never refused."""
    shape, limit = config.model, memory_limit(hardware.device)
    parameters = parameter_count(weightless_model(shape, vocab_size))
    kept_layers = 1 if config.train.recompute else shape.n_layers
    values = shape.context * kept_layers * (4 * shape.d_model + shape.ff_width)
    for_weights, for_values = BYTES_PER_WEIGHT * parameters, values * DTYPES[hardware.precision].itemsize
    if for_weights + for_values > limit:
        keys = "model.d_model or model.n_layers" if for_weights > for_values else "model.context"
        raise UserError(
            f"Training this model needs over {(for_weights + for_values) / 2**30:,.1f} GB, and there are "
            f"{limit / 2**30:,.1f} here. Lower {keys}; `lm inspect` estimates the need."
        )
