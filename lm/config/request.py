"""Reading what a command asks for: its overrides, and the experiment or the stored run that they name."""

import itertools
import math
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from lm.config import bundled
from lm.config.groups import Conf, read_yaml, without_suffix, yaml_files
from lm.config.launcher import as_hydra_value, is_hydra_key, launcher_overrides, trials_asked
from lm.config.own_code import plugin_paths
from lm.config.settings import (
    KEYS,
    OPEN_SECTIONS,
    REMOVE,
    RUNS,
    Rank,
    Setting,
    Source,
    canonical,
    dotted,
    latest,
    literal,
    settings_from,
    typed,
)
from lm.config.stored import (
    StoredArm,
    file_source,
    is_in_a_run,
    settings_of_arms,
    stored_arms,
    stored_config,
    stored_run,
    stored_sweep,
)
from lm.console import note_once, warn_once
from lm.errors import UserError, require
from lm.files import user_path
from lm.keys import Kind, flatten, is_option_of, owner, within
from lm.plugins.catalog import Catalog
from lm.schema import PATH_KEYS, is_of, keys_of
from lm.storage.folder import RunFolder
from lm.storage.sweep_record import Interval, read_sweep_record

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
        if len(levels) == 1 and isinstance(levels[0], dict) and within(f"{key}.", *OPEN_SECTIONS):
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
    if key in ("data.template", "wandb.notes"):  # their commas and brackets are text
        return key, [None if value == "null" else _unquote(value)]
    if key in TEXT_KEYS:
        return key, [value] if _is_one_name(value) else [_text(level) for level in _split(value)]
    try:
        return key, _hydra_levels(key, value, conf)
    except (HydraException, OmegaConfBaseException) as error:
        if is_option_of(key, *OPEN_SECTIONS) and not re.match(r"[\[{'\"]|[a-z_]+\(", value):  # such as a path
            return key, literal([value] if _is_one_name(value) else _split(value))
        raise UserError(
            f"The value in '{override}' cannot be read. Give a value, a list such as [1,2], or a sweep such as 1,2."
        ) from error


def _hydra_levels(key: str, value: str, conf: Conf) -> list[Any]:
    parser = OverridesParser.create()
    [parsed] = parser.parse_overrides([f"key={value}"])
    pattern: Any = parsed.value()
    if not parsed.is_sweep_override():
        return [pattern]
    if isinstance(pattern, Glob):
        return pattern.filter(conf.options(key))
    if parsed.is_interval_sweep():
        interval = Interval(pattern.start, pattern.end, "log" in pattern.tags)
        is_sound = (0 if interval.log else -math.inf) < interval.low < interval.high < math.inf
        expected = "interval(LOW,HIGH), or tag(log,interval(LOW,HIGH)) with LOW above 0"
        require(is_sound and pattern.tags <= {"log"}, key, value, expected)
        return [interval]
    if parsed.is_range_sweep() and not pattern.step:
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


Arms = dict[str, list[Setting]]
ARMS = "ablation.arms"
TUNED = "ablation.tuned"
OWN_IDEAS = "ablation.own_ideas"


@dataclass(frozen=True)
class Request:
    """A request has all the settings of a command, by where they stand."""

    experiments: dict[str, list[Setting]]  # Several are the levels of an axis.
    stored_arms: list[StoredArm]  # Each of these has an experiment, under the name of its run.
    arms: Arms
    command_line: list[Setting]
    tuned: list[str]
    launcher: list[str]
    n_trials: int  # of each arm's search; 0 without hydra/sweeper=optuna
    afresh: bool


def read_request(overrides: Sequence[str], config_file: Path | None, conf: Conf, training: bool) -> Request:
    # An axis is the same with or without Hydra's prefix.
    overrides = [re.sub(r"^(?:\+*|(~))hydra\.sweeper\.params\.", r"\1", override) for override in overrides]
    source = Source("the command line", Rank.COMMAND_LINE)
    given = from_command_line([override for override in overrides if not is_hydra_key(override)], source, conf)
    if latest(given, "optim.name"):
        raise UserError("optim.name alone would keep another optimizer's learning rate. Write optim=NAME.")
    for folder in conf.own_folders:
        path = folder / "config.yaml"
        if path.is_file() and path.read_bytes() != (conf.ours / "config.yaml").read_bytes():
            override = shlex.quote(f"experiment={path}")
            note_once(f"{path} is not read by itself. If it holds settings for lm, add {override}.")

    experiments = _experiments(given, config_file, conf)
    first = next(iter(experiments.values()))
    if any(_for_hydra(settings) != _for_hydra(first) for settings in experiments.values()):
        warn_once("Only the first experiment's hydra settings count, since a sweep has one launcher.")
    tuned = latest([*first, *given], TUNED)
    for_hydra = [*_for_hydra(first), *filter(is_hydra_key, overrides)]
    if stored := stored_arms(first):
        below = settings_of_arms(stored, given, bool(config_file) and _only_repeats(given), training)
        experiments = {run: [*settings, *(s for s in first if s.key != RUNS)] for run, settings in below.items()}
    return Request(
        experiments={name: _of_runs(settings) for name, settings in experiments.items()},
        stored_arms=stored,
        launcher=launcher_overrides(for_hydra, conf),
        n_trials=trials_asked(for_hydra),
        arms=_with_own_ideas(_arms(first, given, conf), [*first, *given], conf),
        command_line=[setting for setting in _of_runs(given) if setting.key != "experiment"],
        tuned=[key for keys in tuned.levels for key in keys] if tuned else [],
        afresh=bool(config_file) and not latest(given, "run.resume") and not latest(given, "run.extend"),
    )


def _only_repeats(given: list[Setting]) -> bool:
    return all(s.key == "seed" or (is_of(s.key, Kind.INCIDENTAL | Kind.PATH) and not s.swept) for s in given)


def _of_runs(settings: list[Setting]) -> list[Setting]:
    """The settings without those that only shape or launch the sweep."""
    return [s for s in settings if owner(s.key) not in (ARMS, TUNED, OWN_IDEAS) and not is_hydra_key(s.key)]


def _for_hydra(settings: list[Setting]) -> list[str]:
    """A file's settings of Hydra's own, as overrides. The name of a group's option takes no quotes."""
    return [f"{s.key}={s.value if '/' in s.key else as_hydra_value(s.value)}" for s in settings if is_hydra_key(s.key)]


def _experiments(given: list[Setting], config_file: Path | None, conf: Conf) -> dict[str, list[Setting]]:
    """The settings of each experiment that the command names, or of the stored run that it starts from."""
    named = latest(given, "experiment")
    names = [typed(str(name)) for name in named.levels if name] if named else []
    continued = {key: run.value for key in ("run.resume", "run.extend") if (run := latest(given, key)) and run.value}
    if len(continued) > 1:
        raise UserError("run.resume continues a run, and run.extend starts a longer one from it. Give one of them.")
    for key, run in continued.items():
        if names or config_file:
            warn_once(f"{key} takes every setting from that run, so --config and experiment= are not read.")
        return {"": stored_run(run)}
    if config_file:
        if names:
            raise UserError("--config gives every setting, so experiment= has nothing to add. Leave one of them out.")
        if record := read_sweep_record(config_file):
            return {"": stored_sweep(config_file, record)}
        return {"": stored_config(config_file, same_steps=_only_repeats(given))}

    experiments = {name: load_experiment(name, conf) for name in names}
    for name, settings in experiments.items():
        if len(experiments) > 1:
            if any(
                within(setting.key, ARMS) or setting.key == RUNS or setting.source.rank == Rank.AXIS
                for setting in settings
            ):
                raise UserError(f"experiment={name} is a sweep of its own, and cannot be a level of one. Run it alone.")
            settings[:] = [setting for setting in settings if setting.key != "run.name"]
        extended = latest([*settings, *given], "run.extend")
        if extended and extended.value and not extended.source.complete:
            experiments[name] = stored_run(extended.value) + settings
    return experiments or {"": []}


def _arms(experiment: list[Setting], given: list[Setting], conf: Conf) -> Arms:
    """`ablation.arms=` replaces the experiment's arms, `ablation.arms.NAME=` adds one, and `~` removes."""
    arms: Arms = {}
    for setting in *experiment, *sorted(given, key=lambda setting: within(setting.key, ARMS)):
        name = setting.key.removeprefix(f"{ARMS}.")
        if setting.key in (ARMS, "ablation") and setting.removes:
            arms = {}
        elif setting.key == ARMS:
            arms = _read_arms(setting.value or {}, conf, setting.source.file)
        elif not within(setting.key, ARMS):
            continue
        elif setting.swept:
            raise UserError(f"An arm is one list of settings. Write '{setting.key}=[key=value,key=value]'.")
        elif not setting.removes:
            arms |= _read_arms({name: setting.value}, conf, setting.source.file)
        elif arms.pop(name, None) is None:
            raise UserError(f"~{setting.key} names no arm. The arms are: {', '.join(arms) or 'none'}.")
    return arms


def _read_arms(arms: dict[Any, Any], conf: Conf, file: Path | None = None) -> Arms:
    place = f" of {file}" if file else ""
    try:
        return {
            str(name): from_file(settings or {}, Source(f"the arm {name}{place}", Rank.ARM, file), conf)
            for name, settings in arms.items()
        }
    except (AttributeError, TypeError, IndexError):
        raise UserError(
            f"ablation.arms{place} maps names to settings. Write one as 'ablation.arms.NAME=[key=value]'."
        ) from None


def _with_own_ideas(arms: Arms, outside: list[Setting], conf: Conf) -> Arms:
    """`ablation.own_ideas=true` adds an arm for each idea, optimizer and schedule of the user's not yet named."""
    wanted = setting.levels if (setting := latest(outside, OWN_IDEAS)) else [False]
    require(wanted in ([True], [False]), OWN_IDEAS, ",".join(map(str, wanted)), "true or false")
    if wanted == [False]:
        return arms
    catalog = Catalog(plugin_paths(latest(outside, "plugins")))
    arms = arms or {"baseline": []}
    for definition in catalog.listed():
        name = definition.name
        if definition.built_in:
            continue
        if _chooses(outside, *definition.setting):
            note_once(
                f"{name} is set outside the arms, so it gets none of its own. For one with options, write "
                f"'{ARMS}.{name}=[{definition.override},...]'."
            )
        elif not any(_chooses(arm, *definition.setting) for arm in arms.values()):
            arms |= _read_arms({f"own_{name}" if name in arms else name: dict([definition.setting])}, conf)
    return arms


def _chooses(settings: list[Setting], key: str, value: object) -> bool:
    """An idea is also chosen by any of its options."""
    last = latest(settings, key)
    has_options = value is True and any(within(setting.key, key) and not setting.removes for setting in settings)
    return has_options or bool(last and value in last.levels)


def experiment_folders(conf: Conf) -> list[Path]:
    """The folders that hold experiments. A file in an earlier one hides those of its name in the others."""
    given = [folder / "experiment" for folder in conf.own_folders if folder != Path("conf")]
    return [*given, Path("experiments"), Path("conf/experiment"), bundled("experiments")]


def experiment_files(conf: Conf) -> dict[str, Path]:
    folders = reversed(experiment_folders(conf))
    return {name: file for folder in folders for name, file in yaml_files(folder).items()}


def _find(name: str, conf: Conf) -> Path:
    path = user_path(name)
    found = [
        file
        for folder in experiment_folders(conf)
        if (file := yaml_files(folder / path.parent).get(without_suffix(path.name)))
    ]
    is_bare_name = name == without_suffix(path.name)
    if path.is_file() and not (found and is_bare_name):
        return path
    if not found:
        known = ", ".join(sorted(experiment_files(conf)))
        raise UserError(f"experiment={name} is not a file, nor one of {known}. Choose one of those.")
    if hidden := [file for file in found[1:] if file.read_bytes() != found[0].read_bytes()]:
        note_once(f"{found[0]} hides {hidden[0]}.")
    return found[0]


def load_experiment(name: str, conf: Conf, included_by: tuple[Path, ...] = ()) -> list[Setting]:
    """An experiment's settings, after those of the experiments that it builds on."""
    path = _find(name, conf)
    if path.resolve() in included_by:
        raise UserError(f"{path} includes itself through its defaults. Remove that entry.")
    try:
        settings, parents = _read(path, conf)
    except (AttributeError, KeyError, TypeError) as error:
        example = bundled("experiments") / "ple.yaml"
        raise UserError(f"{path} is not laid out as an experiment. Compare it with {example}.") from error
    inherited = [s for parent in parents for s in load_experiment(parent, conf, (*included_by, path.resolve()))]
    return inherited + settings


def _read(path: Path, conf: Conf) -> tuple[list[Setting], list[str]]:
    """The file's own settings, and the experiments that it builds on."""
    body = literal(RunFolder(path.parent).config()) if is_in_a_run(path) else read_yaml(path)
    if not body:
        warn_once(f"{path} sets nothing.")
    parents, choices = _defaults(body.pop("defaults", None) or [], path, conf)
    hydra = body.pop("hydra", None) or {}
    ablation = body.pop("ablation", None) or {}
    axes = (hydra.get("sweeper") or {}).pop("params", None) or {}
    arms = ablation.pop("arms", None) or {}
    tuned = ablation.pop("tuned", None)

    values = dotted({**body, "ablation": ablation}) | flatten(hydra, "hydra.")
    values |= {f"{ARMS}.{name}": arm for name, arm in arms.items()}
    values.pop("hydra.sweeper", None)
    if tuned:
        values[TUNED] = [tuned] if isinstance(tuned, str) else [*map(str, tuned)]
    for group, name in choices.items():
        if (other := values.get(group)) not in (None, name):
            if not isinstance(other, list) and other not in conf.options(group):
                raise UserError(
                    f"`{group}: {other}` in {path} is no setting. Write `key: value` lines, with plain spaces."
                )
            warn_once(f"{path} chooses {group}={name} in its defaults, so `{group}: {other}` is not used.")
    values = choices | values | choices
    values.setdefault("run.name", literal(path.stem))
    settings = settings_from(values, file_source(path, values, stored=is_in_a_run(path)))
    settings += from_file(axes, Source(f"the axes of {path}", Rank.AXIS, path), conf)
    return settings, parents


def _defaults(entries: list[Any], path: Path, conf: Conf) -> tuple[list[str], dict[str, Any]]:
    """The experiments that a defaults list names, and its choices of groups, which count as `group=option` does."""
    parents = []
    choices = {}
    for entry in [entries] if isinstance(entries, str) else entries:
        if isinstance(entry, str):
            group, _, name = entry.removeprefix("/").rpartition("/")
            beside = path.parent / f"{entry.removesuffix('.yaml')}.yaml"
            if beside.is_file() and beside != path:
                entry = {"experiment": str(beside)}
            elif group == "experiment" or conf.is_group(group):
                entry = {group: without_suffix(name)}
            else:
                entry = {} if entry == "_self_" else {"experiment": entry}
        for phrase, name in entry.items():
            *keywords, group = phrase.split()
            group = group.lstrip("/")
            if group == "experiment":
                parents.append(name)
            elif "optional" not in keywords or name in conf.options(group):
                choices[group] = name
    return parents, choices
