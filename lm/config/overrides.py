"""Reading overrides such as `key=value`. Hydra's grammar reads most values, but paths and text are taken as typed."""

import itertools
import os
import re
from collections.abc import Iterable
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException

from lm.config.groups import Conf
from lm.config.keys import KEYS, OPEN_SECTIONS, canonical, dotted, literal
from lm.config.precedence import REMOVE, Setting, Source, settings_from
from lm.errors import UserError
from lm.files import user_path
from lm.keys import Kind, is_option_of, within
from lm.schema import PATH_KEYS, keys_of

MOST_JOBS = 10_000
TEXT_KEYS = *keys_of(Kind.TEXT | Kind.PATH), "experiment"
SYMBOL_KEYS = keys_of(Kind.TEXT_LIST)
TEXT_LIST_KEYS = *SYMBOL_KEYS, "ablation.tuned", "ablation.arms."
VERBATIM_KEYS = *SYMBOL_KEYS, "data.template", "data.pattern", "experiment"


def from_command_line(overrides: Iterable[str], source: Source, conf: Conf) -> list[Setting]:
    return [
        Setting(s.key, _escaped(s.key, s.levels), source) if s.key in (*TEXT_KEYS, *SYMBOL_KEYS) else s
        for s in from_overrides(overrides, source, conf)
    ]


def _escaped(key: str, value: Any) -> Any:
    """Text stays as it was typed, unless it calls a resolver or names a key, as `${now:%Y}` and `${model.arch}` do."""
    if isinstance(value, list):
        return [_escaped(key, item) for item in value]
    names = re.findall(r"\$\{([\w.]+)", str(value))
    refers = any(name.startswith("oc.") or name in ("now", "hydra", *KEYS) for name in names)
    is_file = key in PATH_KEYS and ("seed" in names or os.path.exists(user_path(str(value))))  # noqa: PTH110
    return value if refers and not is_file and key not in VERBATIM_KEYS else literal(value)


def from_overrides(overrides: Iterable[str], source: Source, conf: Conf) -> list[Setting]:
    settings = []
    for key, levels in (_parse(override, conf) for override in overrides):
        if len(levels) == 1 and isinstance(levels[0], dict) and (key in OPEN_SECTIONS or within(key, *OPEN_SECTIONS)):
            settings += settings_from(dotted({key: levels[0]}), source)
        else:
            settings.append(Setting(key, levels, source))
    return settings


def from_file(given: dict[str, Any] | list[str] | str, source: Source, conf: Conf) -> list[Setting]:
    """Read an arm or the axes, as a mapping or as overrides. Text with commas is a sweep, as on the command line."""
    if not isinstance(given, dict):
        return from_overrides(given.split() if isinstance(given, str) else given, source, conf)
    settings = []
    for key, value in dotted({str(key).lstrip("+"): value for key, value in given.items()}).items():
        if key.startswith("~"):
            settings += from_overrides([key], source, conf)
        elif isinstance(value, str) and (key not in TEXT_KEYS or "," in value):
            settings += from_overrides([f"{key}={value}"], source, conf)
        else:
            settings.append(Setting(key, [value], source))
    return settings


def _parse(override: str, conf: Conf) -> tuple[str, list[Any]]:
    key, equals, value = override.partition("=")
    if key.startswith("~") and key != "~":
        if equals:
            raise UserError(f"'{override}' removes a setting, so it takes no value. Write {key} alone.")
        return canonical(key[1:]), [REMOVE]
    if not equals:
        raise UserError(f"'{override}' is not a setting. Write key=value, such as model=tiny; --help shows more.")
    key = canonical(key.lstrip("+"))
    if key in PATH_KEYS and not value:  # as when a shell's variable is not set
        raise UserError(f"'{override}' names no path. Give one, or write {key}=null for none.")
    if key.startswith(TEXT_LIST_KEYS):
        return key, [_items(level) or ([] if level == "[]" else [_unquote(level)]) for level in _split(value)]
    if key == "data.template":  # its commas and brackets are text
        return key, [None if value == "null" else _unquote(value)]
    if key in TEXT_KEYS:
        return key, [value] if _is_one_name(value) else [_text(level) for level in _split(value)]
    try:
        return key, _hydra_levels(key, value, conf)
    except HydraException as error:
        if is_option_of(key, *OPEN_SECTIONS) and not re.match(r"[\[{'\"]|[a-z_]+\(", value):  # such as a path
            return key, literal([value] if _is_one_name(value) else _split(value))
        raise UserError(
            f"The value in '{override}' cannot be read. Give a value, a list such as [1,2], or a sweep such as 1,2."
        ) from error


def _hydra_levels(key: str, value: str, conf: Conf) -> list[Any]:
    parser = OverridesParser.create()
    [parsed] = parser.parse_overrides([f"key={value}"])
    if not parsed.is_sweep_override():
        return [parsed.value()]
    if isinstance(pattern := parsed.value(), Glob):
        return pattern.filter(conf.options(key))
    if parsed.is_interval_sweep():
        raise UserError(f"{key}={value} has no levels to compare. List them, as in {key}=1,2.")
    if parsed.is_range_sweep() and not pattern.step:  # type: ignore[union-attr]
        raise UserError(f"{key}={value} has a step of 0, so it never ends. Give a step such as 1.")
    levels = itertools.islice(parsed.sweep_string_iterator(), MOST_JOBS + 1)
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
    """Split at the commas outside brackets and quotes. Only a quote that opens an item counts, so it's stays plain."""
    parts = [""]
    depth = 0
    for token in re.findall(r"""(?:^|(?<=[,\[]))\s*(?:'[^']*'|"[^"]*")|\$\{[^{}]*\}|.""", text, re.DOTALL):
        depth += (token == "[") - (token == "]")
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]
