"""Reading a stored JSON object back into its dataclass, so that damage is found at the file and not later."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from lm.errors import UserError
from lm.files import check_version, read_json
from lm.runs.arm_id import ArmId

ANY_VERSION = 2**63
Record = TypeVar("Record")


class Damaged(UserError):
    """A file that cannot be used. One from a newer lm is sound, and is not this."""


def read_record(path: Path, version: int, kind: type[Record], cure: str) -> Record:
    try:
        content = read_json(path, ANY_VERSION)
    except FileNotFoundError:
        raise Damaged(f"{path} is missing. {cure}") from None
    except UserError as error:
        raise Damaged(f"{path} is damaged ({error.__cause__ or 'it has no format_version'}). {cure}") from error
    check_version(path, content, version)
    try:
        return _as(kind, content, "")
    except TypeError as error:
        raise Damaged(f"{path} is damaged: {error}. {cure}") from error


def _as(kind: Any, value: Any, name: str) -> Any:
    if isinstance(kind, UnionType):  # always X | None
        return None if value is None else _as(get_args(kind)[0], value, name)
    if kind is ArmId:
        return ArmId(_as(dict[str, Any], value, name))
    outer = dict if is_dataclass(kind) else int | float if kind in (int, float) else get_origin(kind) or kind
    if kind is not Any and not isinstance(value, outer):
        raise TypeError(f"'{name}' is {'null' if value is None else 'of the wrong type'}")
    if is_dataclass(kind):
        return _filled(kind, value)
    if outer is list:
        return [_as(get_args(kind)[0], item, name) for item in value]
    if outer is dict:
        return {key: _as(get_args(kind)[1], item, key) for key, item in value.items()}
    return value


def _filled(kind: Any, content: Mapping[str, Any]) -> Any:
    """A field that an older file lacks gets its default."""
    given = {}
    for part in fields(kind):
        if part.name in content:
            given[part.name] = _as(part.type, content[part.name], part.name)
        elif part.default is MISSING and part.default_factory is MISSING:
            raise TypeError(f"it lacks '{part.name}'")
    return kind(**given)
