"""Reading `key=value`. Hydra's grammar reads most values; paths and other text are taken as they were typed."""

import itertools
import os
import re
from collections.abc import Iterable
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Quote, QuotedString
from hydra.errors import HydraException

from lm.config.keys import KEYS, OPEN_SECTIONS, canonical, dotted, literal
from lm.config.precedence import REMOVE, Setting, Source, settings_from
from lm.config.reading.groups import Conf
from lm.errors import UserError
from lm.files import user_path
from lm.keys import Kind, as_typed, is_option_of, within
from lm.schema import PATH_KEYS, keys_of

FOLDERS = "Runs go in <run.root>/<run.name>/, so set those keys."
# By the start of the key. The first that fits counts.
CURES = {
    "hydra.run": FOLDERS,
    "hydra.sweep.": FOLDERS,
    "hydra/output": FOLDERS,
    "hydra.output_subdir": "A run's config is always the config.yaml in its folder.",
    "hydra/sweeper": "A sweep is a grid of key=a,b; list ablation.arms, or tune the rate with optim.lr=auto.",
    "hydra.sweeper": "Give axes as key=a,b or hydra.sweeper.params.KEY=a,b, or list ablation.arms.",
    "hydra.mode": "Add -m for a sweep, and leave it out for one run.",
    "hydra.job.name": "Name the runs with run.name.",
    "hydra.job.chdir": "The working folder never changes. " + FOLDERS,
    "hydra.job.env": "Set the variable in your shell, which jobs inherit, or under Slurm in hydra.launcher.setup.",
    "hydra.job.": FOLDERS,
    "hydra.searchpath": "Add a folder with --config-dir.",
    "hydra.callbacks": "Lightning's callbacks go in callbacks.NAME.",
    "hydra/callbacks": "Lightning's callbacks go in callbacks.NAME.",
}
LOGS = "A job's output is in its train.log, and loggers= adds Lightning's loggers."
OTHERWISE = "Only hydra/launcher, hydra.launcher.* and hydra.sweeper.params.* have an effect."
MOST_JOBS = 10_000
TEXT_KEYS = *keys_of(Kind.TEXT | Kind.PATH), "experiment"
SYMBOL_KEYS = keys_of(Kind.TEXT_LIST)
TEXT_LIST_KEYS = *SYMBOL_KEYS, "ablation.tuned", "ablation.arms."
VERBATIM_KEYS = *SYMBOL_KEYS, "data.template", "data.pattern", "experiment"


def is_hydra_word(word: str) -> bool:
    return word.lstrip("+~").startswith(("hydra.", "hydra/"))


def without_params_prefix(word: str) -> str:
    """An axis is the same with or without it."""
    return re.sub(r"^(?:\+*|(~))hydra\.sweeper\.params\.", r"\1", word)


def as_hydra_value(value: Any) -> str:
    """In the grammar of Hydra's overrides, which escapes otherwise than JSON."""
    if isinstance(value, list):
        return f"[{','.join(map(as_hydra_value, value))}]"
    return QuotedString(value, Quote.double).with_quotes() if isinstance(value, str) else as_typed(value)


def launcher_words(words: Iterable[str], conf: Conf) -> list[str]:
    """Those that choose or set up the launcher. Any other gets a warning."""
    words = list(words)
    kept = []
    launched = any(re.match(r"\+*hydra/launcher=(?!basic$)", word) for word in words)
    for word in words:
        key, _, value = word.lstrip("+~").partition("=")
        if re.match(r"hydra[./]launcher(\.|$)", key) or (launched and key.startswith("hydra.job.env_")):
            # Hydra takes a new entry of a mapping, such as additional_parameters, only with a plus.
            is_entry = word.startswith("hydra.") and (key.count(".") > 2 or value.startswith("{"))
            kept.append(f"++{word}" if is_entry else word)
            if key == "hydra/launcher" and value in conf.options(key):
                folders = [f"file://{folder.absolute()}" for folder in conf.own_folders]
                kept.append(f"hydra.searchpath={as_hydra_value(folders)}")
        elif (key, value) != ("hydra/sweeper", "basic"):
            fallback = LOGS if "logging" in key or key == "hydra.verbose" else OTHERWISE
            cure = next((cure for start, cure in CURES.items() if key.startswith(start)), fallback)
            conf.remarks.warn(f"{key} does nothing in lm. {cure}")
    return kept


def from_command_line(words: Iterable[str], source: Source, conf: Conf) -> list[Setting]:
    return [
        Setting(s.key, _escaped(s.key, s.levels), source) if s.key in (*TEXT_KEYS, *SYMBOL_KEYS) else s
        for s in from_words(words, source, conf)
    ]


def _escaped(key: str, value: Any) -> Any:
    """Text stays as it was typed, unless it calls a resolver or names a key, as `${now:%Y}` and `${model.arch}` do."""
    if isinstance(value, list):
        return [_escaped(key, item) for item in value]
    names = re.findall(r"\$\{([\w.]+)", str(value))
    refers = any(name.startswith("oc.") or name in ("now", "hydra", *KEYS) for name in names)
    is_file = key in PATH_KEYS and ("seed" in names or os.path.exists(user_path(str(value))))  # noqa: PTH110
    return value if refers and not is_file and key not in VERBATIM_KEYS else literal(value)


def from_words(words: Iterable[str], source: Source, conf: Conf) -> list[Setting]:
    settings = []
    for key, levels in (_parse(word, conf) for word in words):
        if len(levels) == 1 and isinstance(levels[0], dict) and (key in OPEN_SECTIONS or within(key, *OPEN_SECTIONS)):
            settings += settings_from(dotted({key: levels[0]}), source)
        else:
            settings.append(Setting(key, levels, source))
    return settings


def from_file(given: dict[str, Any] | list[str] | str, source: Source, conf: Conf) -> list[Setting]:
    """An arm or the axes, as a mapping or as words. Text with commas is a sweep, as on the command line."""
    if not isinstance(given, dict):
        return from_words(given.split() if isinstance(given, str) else given, source, conf)
    settings = []
    for key, value in dotted({str(key).lstrip("+"): value for key, value in given.items()}).items():
        if key.startswith("~"):
            settings += from_words([key], source, conf)
        elif isinstance(value, str) and (key not in TEXT_KEYS or "," in value):
            settings += from_words([f"{key}={value}"], source, conf)
        else:
            settings.append(Setting(key, [value], source))
    return settings


def _parse(word: str, conf: Conf) -> tuple[str, list[Any]]:
    key, equals, value = word.partition("=")
    if key.startswith("~") and key != "~":
        if equals:
            raise UserError(f"'{word}' removes a setting, so it takes no value. Write {key} alone.")
        return canonical(key[1:]), [REMOVE]
    if not equals:
        raise UserError(f"'{word}' is not a setting. Write key=value, such as model=tiny; --help shows more.")
    key = canonical(key.lstrip("+"))
    if key in PATH_KEYS and not value:  # as when a shell's variable is not set
        raise UserError(f"'{word}' names no path. Give one, or write {key}=null for none.")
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
            f"The value in '{word}' cannot be read. Give a value, a list such as [1,2], or a sweep such as 1,2."
        ) from error


def _hydra_levels(key: str, value: str, conf: Conf) -> list[Any]:
    parser = OverridesParser.create()
    [override] = parser.parse_overrides([f"key={value}"])
    if not override.is_sweep_override():
        return [override.value()]
    if isinstance(pattern := override.value(), Glob):
        return pattern.filter(conf.options(key))
    if override.is_interval_sweep():
        raise UserError(f"{key}={value} has no levels to compare. List them, as in {key}=1,2.")
    if override.is_range_sweep() and not pattern.step:  # type: ignore[union-attr]
        raise UserError(f"{key}={value} has a step of 0, so it never ends. Give a step such as 1.")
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
    parts = [""]
    depth = 0
    for token in re.findall(r"""(?:^|(?<=[,\[]))\s*(?:'[^']*'|"[^"]*")|\$\{[^{}]*\}|.""", text, re.DOTALL):
        depth += (token == "[") - (token == "]")
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]
