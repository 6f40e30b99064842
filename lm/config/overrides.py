"""Parsing overrides, such as `model.ple=false,true`, into settings. Most values follow Hydra's grammar."""

import itertools
import math
import os
import re
from collections.abc import Iterable
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from lm.config.groups import Conf
from lm.config.settings import (
    KEYS,
    OPEN_SECTIONS,
    REMOVE,
    Rank,
    Setting,
    Source,
    canonical,
    dotted,
    literal,
    settings_from,
)
from lm.errors import UserError, require
from lm.files import user_path
from lm.keys import Kind, is_option_of, within
from lm.schema import PATH_KEYS, keys_of
from lm.storage.sweep_record import Interval

MOST_JOBS = 10_000
TEXT_KEYS = *keys_of(Kind.TEXT | Kind.PATH), "experiment"
SYMBOL_KEYS = keys_of(Kind.TEXT_LIST)
TEXT_LIST_KEYS = *SYMBOL_KEYS, "ablation.tuned", "ablation.arms."
VERBATIM_KEYS = *SYMBOL_KEYS, "data.template", "data.pattern", "experiment"


def from_command_line(overrides: Iterable[str], conf: Conf) -> list[Setting]:
    source = Source("the command line", Rank.COMMAND_LINE)
    return [
        Setting(s.key, _escaped(s.key, s.levels), source) if s.key in (*TEXT_KEYS, *SYMBOL_KEYS) else s
        for s in _from_overrides(overrides, source, conf)
    ]


def _escaped(key: str, value: Any) -> Any:
    """Text stays as it was typed, unless it calls a resolver or names a key, as `${now:%Y}` and `${model.arch}` do."""
    if isinstance(value, list):
        return [_escaped(key, item) for item in value]
    names = re.findall(r"\$\{([\w.]+)", str(value))
    refers = any(name.startswith("oc.") or name in ("now", "hydra", *KEYS) for name in names)
    is_file = key in PATH_KEYS and ("seed" in names or os.path.exists(user_path(str(value))))  # noqa: PTH110
    return value if refers and not is_file and key not in VERBATIM_KEYS else literal(value)


def _from_overrides(overrides: Iterable[str], source: Source, conf: Conf) -> list[Setting]:
    settings = []
    for key, levels in (_parse(override, conf) for override in overrides):
        if len(levels) == 1 and isinstance(levels[0], dict) and within(f"{key}.", *OPEN_SECTIONS):
            settings += settings_from(dotted({key: levels[0]}), source)
        else:
            settings.append(Setting(key, levels, source))
    return settings


def from_file(given: dict[str, Any] | list[str] | str, source: Source, conf: Conf) -> list[Setting]:
    """Read an arm or the axes from a mapping or a list of overrides. Commas make a sweep, as on the command line."""
    if not isinstance(given, dict):
        return _from_overrides(given.split() if isinstance(given, str) else given, source, conf)
    settings = []
    for key, value in dotted({str(key).lstrip("+"): value for key, value in given.items()}).items():
        if key.startswith("~"):
            settings += _from_overrides([key], source, conf)
        elif isinstance(value, str) and (key not in TEXT_KEYS or "," in value):
            settings += _from_overrides([f"{key}={value}"], source, conf)
        else:
            settings.append(Setting(key, [value], source))
    return settings


def _parse(override: str, conf: Conf) -> tuple[str, list[Any]]:
    """Return the override's key, and its list of values."""
    key, equals, value = override.partition("=")
    if key.startswith("~") and key != "~":
        if equals:
            raise UserError(f"'{override}' removes a setting, so it takes no value. Write {key} alone.")
        return canonical(key[1:]), [REMOVE]
    if not equals:
        raise UserError(f"'{override}' is not a setting. Write key=value, such as model=tiny; --help shows more.")
    key = canonical(key.lstrip("+"))
    if key in PATH_KEYS and not value:  # This happens when a shell variable is not set.
        raise UserError(f"'{override}' names no path. Give one, or write {key}=null for none.")
    if key.startswith(TEXT_LIST_KEYS):
        return key, [_items(level) or ([] if level == "[]" else [_unquote(level)]) for level in _split(value)]
    if key in ("data.template", "wandb.notes"):  # Their commas and brackets are plain text.
        return key, [None if value == "null" else _unquote(value)]
    if key in TEXT_KEYS:
        if _is_one_name(value):
            return key, [value]
        return key, [None if level == "null" else _items(level) or _unquote(level) for level in _split(value)]

    parser = OverridesParser.create()
    try:
        [parsed] = parser.parse_overrides([f"key={value}"])
        found: Any = parsed.value()
        if not parsed.is_sweep_override():
            return key, [found]
        if isinstance(found, Glob):
            return key, found.filter(conf.options(key))
        if parsed.is_interval_sweep():
            log = "log" in found.tags
            is_sound = (0 if log else -math.inf) < found.start < found.end < math.inf and found.tags <= {"log"}
            require(is_sound, key, value, "interval(LOW,HIGH), or tag(log,interval(LOW,HIGH)) with LOW above 0")
            return key, [Interval(found.start, found.end, log)]
        if parsed.is_range_sweep() and not found.step:
            raise UserError(f"{key}={value} has a step of 0, so it never ends. Give a step such as 1.")
        levels = itertools.islice(parsed.sweep_string_iterator(), MOST_JOBS + 1)
        return key, [level.value() for level in parser.parse_overrides([f"key={level}" for level in levels])]
    except (HydraException, OmegaConfBaseException) as error:
        if is_option_of(key, *OPEN_SECTIONS) and not re.match(r"[\[{'\"]|[a-z_]+\(", value):  # It may be a path.
            return key, literal([value] if _is_one_name(value) else _split(value))
        raise UserError(
            f"The value in '{override}' cannot be read. Give a value, a list such as [1,2], or a sweep such as 1,2."
        ) from error


def _is_one_name(value: str) -> bool:
    """Whether it is an existing file or a single URL, whose commas and brackets are part of its name."""
    exists = os.path.exists(user_path(value))  # noqa: PTH110 - Path.exists raises on a very long value.
    return exists or bool(re.fullmatch(r"https?://(?!.*,https?://).*", value))


def _items(level: str) -> list[str]:
    is_list = level.startswith("[") and level.endswith("]")
    return [_unquote(item) for item in _split(level[1:-1]) if item] if is_list else []


def _unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def _split(text: str) -> list[str]:
    """Split at the commas outside brackets and quotes. A quote counts only at the start of an item."""
    parts = [""]
    depth = 0
    for token in re.findall(r"""(?:^|(?<=[,\[]))\s*(?:'[^']*'|"[^"]*")|\$\{[^{}]*\}|.""", text, re.DOTALL):
        depth += (token == "[") - (token == "]")
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]
