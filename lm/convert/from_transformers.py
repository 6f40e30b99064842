"""Letting transformers read a model's files. It is never allowed to run code that came with them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lm.errors import UserError, import_extra


@contextmanager
def reading(folder: Path, what: str) -> Iterator[Any]:
    """Yield transformers, kept quiet, and turn its many kinds of failure into one message."""
    transformers = import_extra("transformers", "hf")
    log = transformers.logging
    verbosity, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity(logging.CRITICAL)
    log.disable_progress_bar()
    try:
        yield transformers
    except UserError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{folder} does not hold {what} that can be read. Get it again. ({reason})") from error
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()


def read_model(folder: Path, class_name: str, what: str, is_weight: Callable[[str], bool]) -> Any:
    """In fp32, with every weight accounted for. `is_weight` tells a stored tensor that must not be left over."""
    with reading(folder, what) as transformers:
        model, report = getattr(transformers, class_name).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
        )
    spare = filter(is_weight, report["unexpected_keys"])
    if unread := [*report["missing_keys"], *spare, *(name for name, *_ in report["mismatched_keys"])]:
        raise UserError(f"The weights in {folder} do not fit its config.json at {min(unread)}. Get the model again.")
    return model
