"""A value means the same whether it came from JSON, from Parquet or from the cell of a table."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from lm.data.formats import MAX_RECORD_CHARACTERS, TOO_LONG, BadRecord, Number, parse_json

MAX_PYTHON_CHARACTERS = 1_000_000  # Python's parser takes a hundred times the memory
_NOT_PYTHON = ValueError, TypeError, SyntaxError, MemoryError, RecursionError
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_OPENS_OBJECTS = re.compile(r"""\s*(\{\s*["'}]|\[\s*[\[\]{])""")


def clean(text: str) -> str:
    """Line ends become what they are in a text file."""
    if len(text) > MAX_RECORD_CHARACTERS:
        raise BadRecord(TOO_LONG)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(f"{text[error.start]!a} is half of a character, such as a cut emoji. Remove it") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def unpacked(value: Any, required: bool = False) -> Any:
    """The objects that a cell holds as JSON, or as Python spells them, which is how pandas saves them."""
    if not (isinstance(value, str) and _OPENS_OBJECTS.match(value)):
        return value
    try:
        return parse_json(value)
    except BadRecord:
        with suppress(*_NOT_PYTHON), warnings.catch_warnings(action="ignore"):
            if len(value) <= MAX_PYTHON_CHARACTERS:
                return ast.literal_eval(value.strip())
        if required and re.match(r"\s*\[\s*\{", value):
            raise
        return value


def as_text(value: Any) -> str:
    """A list of texts is one on each line, and any other structure is JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(item, str | int | float) for item in value):
        return "\n".join(map(as_text, value))
    return as_json(value) if isinstance(value, dict | list | tuple | bool) else str(value)


def as_json(value: Any, nulls: bool = False) -> str:
    """Usually without null fields, which Parquet adds to give all objects the same keys."""
    if isinstance(value, dict):
        kept = ((as_json(str(key)), as_json(item, nulls)) for key, item in value.items() if nulls or item is not None)
        return "{" + ", ".join(f"{key}: {item}" for key, item in kept) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(as_json(item, nulls) for item in value) + "]"
    return value if isinstance(value, Number) else _ENCODER.encode(value)


def is_false(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")


def is_zero(value: Any) -> bool:
    return isinstance(value, str | int | float) and re.fullmatch(r"0+([.,]0*)?", str(value).strip()) is not None


def is_partial_weight(value: Any) -> bool:
    try:
        return float(value) not in (0, 1)
    except (TypeError, ValueError):
        return False
