"""The decorators such as `@lm.idea`, and the functions that they have registered. Importing this needs no torch."""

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

# The first register belongs to the running script or notebook. A plug-in gets its own while it is being loaded.
_registers: list[Declared] = [{}]
source_lines: dict[str, list[str]] = {}  # These are kept at once, since a script can be edited while it runs.


def idea(function: Decorated) -> Decorated:
    """Register a function that edits a model in place, as `ideas.NAME`. Its keyword arguments are its options."""
    return _declare("idea", function)


def optimizer(function: Decorated) -> Decorated:
    """Register a function that takes `(model, lr, **options)` and returns a torch optimizer, as `optim=NAME`."""
    return _declare("optimizer", function)


def schedule(function: Decorated) -> Decorated:
    """Register a learning rate schedule, as `optim.schedule=NAME`.

    It takes `(progress, **options)`, where progress runs from 0 to 1, and returns a multiple of `optim.lr`.
    """
    return _declare("schedule", function)


def metric(function: Any = None, *, better: str | None = "lower") -> Any:
    """Register a measure, as `ablation.score=NAME`. It takes a model, and returns a number or one for each example."""
    require(better in ("lower", "higher", None), "@lm.metric's better", better, '"lower" or "higher"')
    if function is None:
        return functools.partial(metric, better=better)
    require(callable(function), "@lm.metric's function", function, 'a function. Write @lm.metric(better="higher")')
    vars(_declare("metric", function)).setdefault("better", better)  # A pickled copy already has it.
    return function


def _declare(kind: str, function: Decorated) -> Decorated:
    if not isinstance(function, FunctionType) or not function.__name__.isidentifier():
        raise UserError(f"@lm.{kind} works only on a function made with def. Put it above one, without brackets.")
    file = function.__code__.co_filename
    source_lines[file] = linecache.getlines(file)
    if not str(function.__module__).startswith("lm."):
        _registers[-1][kind, function.__name__] = function
    return function


def declared(kind: str) -> dict[str, FunctionType]:
    """Return the functions of that kind that the running script or notebook has declared."""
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
