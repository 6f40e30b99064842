"""Failures that the user can fix. Entry points print these as one message, with no traceback."""

import importlib
import math
from collections.abc import Collection
from types import ModuleType


class UserError(ValueError):
    """The message names the file or key at fault, and how to fix it."""


class Damaged(UserError):
    """A stored file is missing or corrupt. A file from a newer lm raises a plain UserError instead."""


class Diverged(UserError):
    """The loss is no longer finite. That counts as the run's result, since a repeat would diverge too."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


class Interrupted(UserError):
    """Someone stopped the job, or edited its files. Unlike a crash, that does not count against its arm."""


class Stopped(BaseException):
    """A signal ended the work, with nothing lost."""

    def __init__(self, signal_number: int, message: str = "Stopped. Repeat the command to go on.") -> None:
        super().__init__(signal_number, message)
        self.signal_number = signal_number
        self.message = message


def require(holds: object, key: str, value: object, expected: str) -> None:
    if not holds:
        raise UserError(f"{key}={value} is not valid: it must be {expected}.")


def require_choice(key: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, key, value, "one of " + ", ".join(choices))


def require_positive(section: str, settings: object, *names: str) -> None:
    """Check those of the named fields that are set."""
    for name in names:
        value = getattr(settings, name)
        require(value is None or 0 < value < math.inf, f"{section}.{name}", value, "above 0")


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"This needs {module}. Install lm again with its '{extra}' extra, "
            f"as in: pip install './path/to/clone[{extra}]'"
        ) from error
