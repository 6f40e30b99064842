"""Keeping the user's text as it is where OmegaConf would interpolate it."""

import re
from typing import Any


def literal(value: Any) -> Any:
    """With every "${" escaped. OmegaConf reads the backslashes before one in pairs."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def typed(text: str) -> str:
    """The reverse of `literal`."""
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)
