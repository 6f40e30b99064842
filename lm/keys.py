"""Helpers for dotted config keys, and the marks that the schema can put on a key."""

import json
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import Field, fields
from enum import Flag, auto
from types import UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from lm.errors import require_choice

AUTO = "auto"  # This stands for a value that lm chooses.
PLAIN_TYPES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}


class Kind(Flag):
    """A kind marks a field of the schema, as `Annotated[TYPE, Kind.X]`. A section's kind holds for all its keys."""

    SPEED = auto()  # It changes only time and memory.
    RECORDING = auto()  # It changes only what is logged and saved.
    SURROUNDINGS = auto()  # It says where a run is kept, which loggers watch it, or where its code is found.
    INDIRECT = auto()  # What counts is not its value, but the file's content or the hardware that it selects.
    BUDGET = auto()  # A run has exactly one of these.
    COST = auto()  # Under this budget, arms are meant to see different numbers of tokens.
    PATH = auto()  # It is stored as an absolute path.
    RUN = auto()  # It names one run, perhaps by a pattern.
    TEXT = auto()  # It is taken as it was typed, and is not parsed by Hydra's grammar.
    TEXT_LIST = auto()
    SECRET = auto()  # It may hold a credential.
    OF_THE_START = auto()  # It depends on the starting model, so it is chosen again for another train.init_from.
    OF_BUILT_IN_OPTIMIZERS = auto()

    INCIDENTAL = SPEED | RECORDING | SURROUNDINGS  # These cannot change the result.


class OneOf(tuple[str, ...]):
    """A key's choices, as `Annotated[str, OneOf(...)]`."""

    def __new__(cls, *choices: str) -> "OneOf":
        return super().__new__(cls, choices)


class Unit(NamedTuple):
    """The words that a report uses for a budget."""

    holds_equal: str
    one: str
    several: str


def marks_of(field: Field[Any]) -> tuple[object, ...]:
    return getattr(field.type, "__metadata__", ())


def require_choices(section: str, settings: Any) -> None:
    for field in fields(settings):
        value = getattr(settings, field.name)
        for mark in marks_of(field):
            if isinstance(mark, OneOf) and value is not None:
                require_choice(f"{section}.{field.name}", value, mark)


def within(key: str, *sections: str) -> bool:
    return key.startswith(tuple(f"{section}." for section in sections))


def is_option_of(key: str, *sections: str) -> bool:
    return within(key, *sections) and key.count(".") > 1


def owner(key: str) -> str:
    """Return the first two parts of a key, such as "ideas.NAME" for "ideas.NAME.OPTION"."""
    return ".".join(key.split(".")[:2])


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn {"model": {"ple": True}} into {"model.ple": True}."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def as_typed(value: Any) -> str:
    """Write the value as a user would type it after `key=`."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_typed, value))}]"
    if isinstance(value, float) and abs(value) >= 1e6:  # as 4e9 and 1.6e10
        return re.sub(r"\.?0*e\+0?", "e", f"{value:.9e}")
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, bool | dict | None):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
    return str(value)


def describe_type(kind: Any) -> str:
    """Describe the type in words, for a message."""
    origin = get_origin(kind) or kind
    if origin in (Union, UnionType):
        return " or ".join(map(describe_type, get_args(kind)))
    if origin is Literal:
        return "one of " + ", ".join(map(as_typed, get_args(kind)))
    if origin in (list, tuple, Sequence):
        return f"a list in brackets that fits {kind}" if get_args(kind) else "a list, such as [1,2]"
    return PLAIN_TYPES.get(origin, "a number, text, true, false, null or a list")


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def hashable(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(hashable, value))
    return value if isinstance(value, bool | int | float | str | None) else str(value)
