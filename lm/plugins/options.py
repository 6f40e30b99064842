"""A function's keyword arguments as config keys, typed by their annotations or defaults and checked by pydantic."""

import difflib
import dis
import inspect
import math
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ConfigDict, PydanticSchemaGenerationError, TypeAdapter
from pydantic_core import to_jsonable_python

from lm.errors import UserError
from lm.keys import as_typed

REQUIRED: Any = inspect.Parameter.empty
PLAIN_TYPES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}


@dataclass(frozen=True)
class Option:
    """An option is one keyword argument of an idea, an optimizer or a schedule."""

    name: str
    kind: Any
    default: Any = REQUIRED

    def __str__(self) -> str:
        return f"{self.name} (required)" if self.default is REQUIRED else f"{self.name}={as_typed(self.default)}"

    def stored(self, value: Any, key: str) -> Any:
        """The value as a config holds it."""
        try:
            return _convert(value, self.kind)
        except ValueError:
            fraction = self.kind is int and isinstance(value, float)
            hint = f" For fractions, declare it as `{self.name}: float`." if fraction else ""
            raise UserError(f"{key}={as_typed(value)} is not valid: it must be {_expected(self.kind)}.{hint}") from None

    def passed(self, value: Any) -> Any:
        """The value as the function gets it, since a config has lists only."""
        wants_tuple = isinstance(self.default, tuple) or (typing.get_origin(self.kind) or self.kind) is tuple
        return tuple(value) if wants_tuple and isinstance(value, list) else value


def read_options(function: Callable[..., Any], skip: int) -> dict[str, Option]:
    """The arguments after the first `skip`. One with a default that no config could hold is no option."""
    hints: dict[str, Any] = {}
    for name, annotation in inspect.unwrap(function).__annotations__.items():
        with suppress(Exception):  # one at a time, as another may name what only a type checker imports
            holder = types.SimpleNamespace(__annotations__={name: annotation})
            hints |= typing.get_type_hints(holder, inspect.unwrap(function).__globals__)
    return {
        name: Option(name, _kind(hints.get(name), parameter.default), parameter.default)
        for name, parameter in list(inspect.signature(function).parameters.items())[skip:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and (parameter.default is REQUIRED or _is_plain(parameter.default))
    }


def unread_arguments(function: Callable[..., Any]) -> set[str]:
    code = inspect.unwrap(function).__code__
    if {"locals", "vars", "eval"} & {*code.co_names}:
        return set()
    loads = [step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname]
    read = {name for names in loads for name in (names if isinstance(names, tuple) else [names])}
    return {*code.co_varnames} - read - {*code.co_cellvars}


def bind(options: Mapping[str, Option], given: Mapping[str, Any], prefix: str, takes_any: bool) -> dict[str, Any]:
    """Every option's value, in a fixed order. `prefix` makes a key of an option's name."""
    extra = {name: Option(name, Any) for name in sorted(given) if name not in options}
    if extra and not takes_any:
        name = next(iter(extra))
        similar = difflib.get_close_matches(name, options, n=1)
        known = f"The options are {', '.join(options)}." if options else "Add it to the function as an argument."
        hint = f"Did you mean {prefix}{similar[0]}?" if similar else known
        raise UserError(f"There is no key '{prefix}{name}'. {hint}")
    bound = {}
    for name, option in {**options, **extra}.items():
        if name not in given and option.default is REQUIRED:
            raise UserError(f"{prefix}{name} has no default. Set it, or give the argument a default.")
        bound[name] = option.stored(given.get(name, option.default), prefix + name)
    return bound


def _kind(annotation: Any, default: Any) -> Any:
    if annotation is not None:
        return typing.Optional[annotation] if default is None else annotation  # noqa: UP045 - `|` takes only types
    return Any if default is None or default is REQUIRED else type(default)


def _items(value: Any) -> list[Any]:
    """A value, or the items of a list at any depth."""
    return [item for part in value for item in _items(part)] if isinstance(value, list | tuple) else [value]


def _is_plain(value: Any) -> bool:
    return all(type(item) in PLAIN_TYPES for item in _items(value))


def _convert(value: Any, kind: Any) -> Any:
    try:
        adapter = TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True))
    except PydanticSchemaGenerationError:  # No config could hold an instance of that class.
        adapter = TypeAdapter(Any)
    converted = to_jsonable_python(adapter.validate_python(value))
    for old, new in zip(_items(value), _items(converted), strict=True):
        is_nan = isinstance(new, float) and math.isnan(new)
        # pydantic would take true for 1, and 1 for true.
        if is_nan or not _is_plain(old) or isinstance(old, bool) != isinstance(new, bool):
            raise ValueError
    return converted


def _expected(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_expected, arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(as_typed, arguments))
    if origin in (list, tuple, Sequence):
        return f"a list, such as [1,2], that fits {kind}" if arguments else "a list, such as [1,2]"
    return PLAIN_TYPES.get(origin, "a number, text, true, false, null or a list")
