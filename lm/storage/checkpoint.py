"""Checkpoints: tensors and plain values only, so that they load with `weights_only=True` on any device."""

import io
import pickle
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lm.errors import UserError
from lm.files import atomic, check_version

FORMAT_VERSION = 3
HINT = "Restore it from a copy, or delete it to train from the start."


@dataclass
class TrainingState:
    """The training state: the step, the times and the best scores so far."""

    step: int = 0
    train_seconds: float = 0.0
    val_seconds: float = 0.0
    best_val_bpb: float = float("inf")
    peak_memory_bytes: int = 0
    stopped_early: bool = False  # by a callback
    restarted_at: int = 0  # the step from which a finished run was extended
    best_val_bpb_trained: float = float("inf")
    best_weighted_bpb: float = float("inf")  # the mean of the sources' scores, by data.weights
    logged_step: int = 0  # of the latest row of metrics.jsonl
    part_nats: list[float] = field(default_factory=list)  # the latest validation's loss on each part of the text
    block_nats: list[float] = field(default_factory=list)  # and on each block
    unscored_row: dict[str, float] = field(default_factory=dict)  # of this step's metrics, while its validation is due


def require_storable(state: Any, whose: str) -> Any:
    """Check what the user's code wants kept, since a checkpoint that could not be read again would lose the run."""
    stored = io.BytesIO()
    try:
        torch.save(state, stored)
        return torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise UserError(
            f"{whose} holds objects that a checkpoint cannot store. Keep only tensors, numbers and text."
        ) from None


def save_checkpoint(path: Path, content: dict[str, Any]) -> None:
    with atomic(path) as draft, draft.open("wb") as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **tree_map_only(Tensor, Tensor.cpu, content)}, file)
        except RuntimeError as error:  # torch buries a full disk under its own failure to close the archive
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load skips the checksums
            if archive.testzip():
                raise zipfile.BadZipFile("a checksum is wrong")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, ValueError) as error:
        raise UserError(f"The checkpoint {path} is damaged. {HINT}") from error
    check_version(path, content, FORMAT_VERSION, HINT)
    return content
