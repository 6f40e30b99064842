"""The decorators, and what they have seen. Importing this needs no torch."""

import functools
import linecache
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, TypeVar

from lm.errors import UserError, require

BUILT_IN_OPTIMIZERS = "muon", "adamw"
BUILT_IN_SCHEDULES = "wsd", "linear", "cosine", "constant"
Decorated = TypeVar("Decorated", bound=Callable[..., Any])
Declared = dict[tuple[str, str], FunctionType]  # by kind and name

# The first is the running script's or notebook's. A plug-in that is being loaded has one of its own on top.
_registers: list[Declared] = [{}]
source_lines: dict[str, list[str]] = {}  # as they were when declared: a script can be edited while it runs


def idea(function: Decorated) -> Decorated:
    """Make `ideas.NAME` of a function that edits a built model in place. Its keyword arguments are its options."""
    return _declare("idea", function)


def optimizer(function: Decorated) -> Decorated:
    """Make `optim=NAME` of a function from `(model, lr, **options)` to a torch optimizer."""
    return _declare("optimizer", function)


def schedule(function: Decorated) -> Decorated:
    """Make `optim.schedule=NAME` of a function from `(progress, **options)` to a multiple of the peak rate."""
    return _declare("schedule", function)


def metric(function: Any = None, *, better: str | None = "lower") -> Any:
    """Make `ablation.score=NAME` of a function from a loaded model to a number, or to one for each example."""
    require(better in ("lower", "higher", None), "@lm.metric's better", better, '"lower" or "higher"')
    if function is None:
        return functools.partial(metric, better=better)
    require(callable(function), "@lm.metric's function", function, 'a function. Write @lm.metric(better="higher")')
    vars(_declare("metric", function)).setdefault("better", better)  # a pickled copy has it already
    return function


def _declare(kind: str, function: Decorated) -> Decorated:
    if not isinstance(function, FunctionType) or not function.__name__.isidentifier():
        raise UserError(f"@lm.{kind} goes, without brackets, on a function made with def. Write one.")
    file = function.__code__.co_filename
    source_lines[file] = linecache.getlines(file)
    if not str(function.__module__).startswith("lm."):
        _registers[-1][kind, function.__name__] = function
    return function


def declared(kind: str) -> dict[str, FunctionType]:
    """The functions of that kind that the running script or notebook has declared."""
    return {name: function for (its_kind, name), function in _registers[0].items() if its_kind == kind}


@contextmanager
def collecting() -> Iterator[Declared]:
    _registers.append({})
    try:
        yield _registers[-1]
    finally:
        _registers.pop()


def loading_plugin() -> bool:
    return len(_registers) > 1
