"""Reading `key=value`. Hydra's grammar reads most values; paths and other text are taken as they were typed."""

import itertools
import os
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from lm.config import group_options
from lm.config.escaping import literal
from lm.errors import UserError
from lm.files import user_path

MOST_JOBS = 10_000
PATH_KEYS = "data.path", "data.val_path", "tokenizer.path", "train.init_from", "run.resume"
TEXT_KEYS = (
    *PATH_KEYS,
    "experiment",
    "data.text_field",
    "data.sha256",
    "run.root",
    "run.name",
    "wandb.project",
    "wandb.entity",
)
TEXT_LIST_KEYS = "tokenizer.symbols", "loss.ignore_symbols", "loss.ignore_roles", "ablation.tuned", "ablation.arms."

# Each key's levels. More than one makes the key an axis of a sweep.
Overrides = dict[str, list[Any]]


def parse_override(text: str) -> tuple[str, list[Any]]:
    key, equals, value = text.partition("=")
    key = key.lstrip("+")
    if not equals or key.startswith("~"):
        raise UserError(f"'{text}' is not a setting. Write key=value, such as model=tiny; --help shows more.")
    if key.startswith(TEXT_LIST_KEYS):
        return key, [_items(level) or ([] if level == "[]" else [_unquote(level)]) for level in _split(value)]
    if key in TEXT_KEYS:
        return key, [value] if _is_one_name(value) else [_text(level) for level in _split(value)]
    try:
        return key, _hydra_levels(key, value)
    except HydraException as error:
        raise UserError(
            f"The value in '{text}' cannot be read. Give a value, a list such as [1,2], or a sweep such as 1,2."
        ) from error


def _hydra_levels(key: str, value: str) -> list[Any]:
    parser = OverridesParser.create()
    [override] = parser.parse_overrides([f"key={value}"])
    if not override.is_sweep_override():
        return [override.value()]
    if isinstance(pattern := override.value(), Glob):
        return pattern.filter(group_options(key))
    levels = itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1)
    return [level.value() for level in parser.parse_overrides([f"key={level}" for level in levels])]


def _is_one_name(value: str) -> bool:
    """Commas and brackets are the name's own in a file that exists, or in a single URL."""
    return bool(os.path.exists(user_path(value)) or re.fullmatch(r"https?://(?!.*,https?://).*", value))  # noqa: PTH110 - Path.exists raises on a very long value


def _text(level: str) -> Any:
    return None if level == "null" else _items(level) or _unquote(level)


def _items(level: str) -> list[str]:
    is_list = level.startswith("[") and level.endswith("]")
    return [_unquote(item) for item in _split(level[1:-1]) if item] if is_list else []


def _unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def _split(text: str) -> list[str]:
    """At the commas outside brackets and quotes. Only a quote that opens an item counts, so it's stays plain."""
    parts, depth = [""], 0
    for token in re.findall(r"""(?:^|(?<=[,\[]))\s*(?:'[^']*'|"[^"]*")|.""", text, re.DOTALL):
        depth += (token == "[") - (token == "]")
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def from_command_line(arguments: list[str]) -> Overrides:
    overrides = dict(map(parse_override, arguments))
    is_text = (*TEXT_KEYS, *TEXT_LIST_KEYS[:3])
    return {key: literal(levels) if key in is_text else levels for key, levels in overrides.items()}
