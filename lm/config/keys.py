"""Which keys a command may set, and how nested settings become dotted ones."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from lm.errors import UserError
from lm.keys import is_option_of, owner, within
from lm.schema import DEFAULTS, Config
from lm.storage.folder import GROUPS

KEYS = tuple(DEFAULTS)
SECTIONS = tuple(asdict(Config()))
TARGET_SECTIONS = "callbacks", "loggers"  # also groups, of which several options can be chosen
OPTIMIZER_OPTIONS = "optim.options"
OPEN_SECTIONS = "ideas", *TARGET_SECTIONS, OPTIMIZER_OPTIONS  # the user names what is in these
QUESTION_KEYS = tuple(f"ablation.{name}" for name in ("by", "metric", "margin", "ladder", "confirms", "minutes"))
SWEEP_KEYS = "experiment", "ablation.arms", "ablation.tuned", "ablation.own_ideas", *QUESTION_KEYS


def literal(value: Any) -> Any:
    """The value with every "${" escaped. OmegaConf reads the backslashes before one in pairs."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def typed(text: str) -> str:
    """The text as it was typed, which is the reverse of `literal`."""
    return re.sub(r"(?<!\\)((?:\\\\)*+)\\\$\{", lambda found: found[1][::2] + "${", text)


def canonical(key: str) -> str:
    """optim.OPTION is short for optim.options.OPTION."""
    is_short = within(key, "optim") and key.count(".") == 1 and key not in DEFAULTS and key != OPTIMIZER_OPTIONS
    return key.replace("optim", OPTIMIZER_OPTIONS, 1) if is_short else key


def dotted(nested: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """As `flatten`, but an option's or argument's value stays whole, and `ideas: {NAME: {}}` turns that idea on."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        key = canonical(f"{prefix}{name}")
        if not isinstance(value, Mapping) or is_option_of(key, *OPEN_SECTIONS):
            flat[key] = value
        elif value or not within(key, "ideas", *TARGET_SECTIONS):
            flat |= dotted(value, f"{key}.")
        else:
            flat[key] = True if within(key, "ideas") else {}
    return flat


def is_key(key: str) -> bool:
    return key in DEFAULTS or (within(key, *OPEN_SECTIONS) and all(key.split(".")))


def is_switch(key: str) -> bool:
    """Whether it is `ideas.NAME`, which turns an idea on or off."""
    return within(key, "ideas") and key == owner(key)


def unknown_key(key: str, where: str = "", also: Iterable[str] = ()) -> UserError:
    known = [*KEYS, *GROUPS, *TARGET_SECTIONS, *SWEEP_KEYS, *also]
    similar = [k for k in known if k.endswith(f".{key}") or within(k, key)]
    similar = similar or difflib.get_close_matches(key, known, n=1)
    hint = f"Did you mean {' or '.join(similar)}?" if similar else "`python -m lm.train --cfg job` lists them all."
    if key == "ideas":
        hint = "Turn an idea on with ideas.NAME=true; `lm ideas` lists them."
    elif key == OPTIMIZER_OPTIONS:
        hint = f"Set one option at a time, as {OPTIMIZER_OPTIONS}.OPTION=value."
    elif key in known:
        hint = "It cannot be set there. Give it on the command line."
    return UserError(f"There is no key '{key}'{where}. {hint}")
