"""Gathering a command's settings: its overrides, its arms, and the experiments or stored runs that it names."""

import itertools
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lm.config import bundled
from lm.config.groups import Conf, read_yaml, without_suffix, yaml_files
from lm.config.launcher import as_hydra_value, is_hydra_key, launcher_overrides, trials_asked
from lm.config.overrides import from_command_line, from_file
from lm.config.own_code import plugin_paths
from lm.config.settings import (
    RUNS,
    Rank,
    Setting,
    Source,
    dotted,
    latest,
    literal,
    settings_from,
    typed,
)
from lm.config.stored import (
    file_source,
    run_of,
    settings_of_arms,
    stored_arms,
    stored_config,
    stored_run,
    stored_sweep,
)
from lm.console import note_once, warn_once
from lm.errors import UserError, require
from lm.files import user_path
from lm.keys import Kind, flatten, owner, within
from lm.plugins.catalog import Catalog
from lm.schema import is_of
from lm.storage.sweep_record import read_sweep_record

Arms = dict[str, list[Setting]]
ARMS = "ablation.arms"
TUNED = "ablation.tuned"
OWN_IDEAS = "ablation.own_ideas"


class Request:
    """All the settings of a command, grouped by where they come from."""

    def __init__(self, overrides: Sequence[str], config_file: Path | None, conf: Conf, training: bool) -> None:
        self.conf = conf
        # An axis is the same with or without Hydra's prefix.
        overrides = [re.sub(r"^(?:\+*|(~))hydra\.sweeper\.params\.", r"\1", override) for override in overrides]
        given = from_command_line(itertools.filterfalse(is_hydra_key, overrides), conf)
        if latest(given, "optim.name"):
            raise UserError("optim.name alone would keep another optimizer's learning rate. Write optim=NAME instead.")
        for folder in conf.own_folders:
            if (path := folder / "config.yaml").is_file():
                override = shlex.quote(f"experiment={path}")
                note_once(f"lm does not read {path} by default. If it holds settings for lm, add {override}.")

        only_repeats = bool(config_file) and all(
            s.key == "seed" or (is_of(s.key, Kind.INCIDENTAL | Kind.PATH) and not s.swept) for s in given
        )
        experiments = _experiments(given, config_file, conf, only_repeats)
        first = next(iter(experiments.values()))
        if any(_for_hydra(settings) != _for_hydra(first) for settings in experiments.values()):
            warn_once("A sweep has one launcher, so only the first experiment's hydra settings are used.")
        for_hydra = [*_for_hydra(first), *filter(is_hydra_key, overrides)]
        self.launcher = launcher_overrides(for_hydra, conf)
        self.n_trials = trials_asked(for_hydra)

        # A replay or a confirmation has one experiment for each stored arm, under the name of that arm's run.
        self.stored_arms = stored_arms(first)
        if self.stored_arms:
            below = settings_of_arms(self.stored_arms, given, only_repeats, training)
            experiments = {run: [*settings, *(s for s in first if s.key != RUNS)] for run, settings in below.items()}
        self.experiments = {name: _of_runs(settings) for name, settings in experiments.items()}
        self.arms = _arms(first, given, conf)
        self.command_line = [setting for setting in _of_runs(given) if setting.key != "experiment"]
        tuned = latest(first + given, TUNED)
        self.tuned = [key for keys in tuned.levels for key in keys] if tuned else []
        self.afresh = bool(config_file) and not latest(given, "run.resume") and not latest(given, "run.extend")


def _of_runs(settings: list[Setting]) -> list[Setting]:
    """Return the settings that go into a run's config, and not those that define or launch the sweep."""
    return [s for s in settings if owner(s.key) not in (ARMS, TUNED, OWN_IDEAS) and not is_hydra_key(s.key)]


def _for_hydra(settings: list[Setting]) -> list[str]:
    """Return a file's hydra.* settings as overrides. The name of a group's option takes no quotes."""
    return [f"{s.key}={s.value if '/' in s.key else as_hydra_value(s.value)}" for s in settings if is_hydra_key(s.key)]


def _experiments(given: list[Setting], config_file: Path | None, conf: Conf, only_repeats: bool) -> Arms:
    """Return the settings of each experiment that the command names, or of the stored run that it starts from."""
    named = latest(given, "experiment")
    names = [typed(str(name)) for name in named.levels if name] if named else []
    continued = {key: run.value for key in ("run.resume", "run.extend") if (run := latest(given, key)) and run.value}
    if len(continued) > 1:
        raise UserError("run.resume continues a run, and run.extend starts a longer one from it. Give one of them.")
    for key, run in continued.items():
        if names or config_file:
            warn_once(f"{key} takes every setting from that run, so lm ignores --config and experiment=.")
        return {"": stored_run(run)}
    if config_file:
        if names:
            raise UserError("--config gives every setting, so experiment= has nothing to add. Leave one of them out.")
        if record := read_sweep_record(config_file):
            return {"": stored_sweep(config_file, record)}
        return {"": stored_config(config_file, only_repeats)}

    experiments = {name: load_experiment(name, conf) for name in names}
    for name, settings in experiments.items():
        if len(experiments) > 1:
            if any(
                within(setting.key, ARMS) or setting.key == RUNS or setting.source.rank == Rank.AXIS
                for setting in settings
            ):
                raise UserError(
                    f"experiment={name} is itself a sweep, so it cannot be compared with others. Run it alone."
                )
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

    # `ablation.own_ideas=true` adds an arm for each of the user's ideas, optimizers and schedules that has none.
    outside = experiment + given
    wanted = own_ideas.levels if (own_ideas := latest(outside, OWN_IDEAS)) else [False]
    require(wanted in ([True], [False]), OWN_IDEAS, ",".join(map(str, wanted)), "true or false")
    if wanted == [False]:
        return arms
    arms = arms or {"baseline": []}
    for definition in Catalog(plugin_paths(latest(outside, "plugins"))).listed():
        name = definition.name
        if definition.built_in:
            continue
        if _chooses(outside, *definition.setting):
            note_once(
                f"{name} is set outside the arms, so it gets no arm of its own. For an arm with options, write "
                f"'{ARMS}.{name}=[{definition.override},...]'."
            )
        elif not any(_chooses(arm, *definition.setting) for arm in arms.values()):
            arms |= _read_arms({f"own_{name}" if name in arms else name: dict([definition.setting])}, conf)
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
            f"ablation.arms{place} must map names to settings. Write each arm as 'ablation.arms.NAME=[key=value]'."
        ) from None


def _chooses(settings: list[Setting], key: str, value: object) -> bool:
    """Whether the settings give the key that value. Setting an option of an idea also turns the idea on."""
    last = latest(settings, key)
    has_options = value is True and any(within(setting.key, key) and not setting.removes for setting in settings)
    return has_options or bool(last and value in last.levels)


def experiment_folders(conf: Conf) -> list[Path]:
    """Return the folders that hold experiments. A file in an earlier one hides a file of that name in a later one."""
    given = [folder / "experiment" for folder in conf.own_folders if folder != Path("conf")]
    return [*given, Path("experiments"), Path("conf/experiment"), bundled("experiments")]


def experiment_files(conf: Conf) -> dict[str, Path]:
    folders = reversed(experiment_folders(conf))
    return {name: file for folder in folders for name, file in yaml_files(folder).items()}


def load_experiment(name: str, conf: Conf, included_by: tuple[Path, ...] = ()) -> list[Setting]:
    """Return an experiment's settings, after those of the experiments that it builds on."""
    path = user_path(name)
    stem = without_suffix(path.name)
    found = [file for folder in experiment_folders(conf) if (file := yaml_files(folder / path.parent).get(stem))]
    if found and (name == stem or not path.is_file()):
        path, *others = found
        if hidden := [file for file in others if file.read_bytes() != path.read_bytes()]:
            note_once(f"lm uses {path} instead of {hidden[0]}.")
    elif not path.is_file():
        known = ", ".join(sorted(experiment_files(conf)))
        why = " A report writes confirm.yaml only if it has a result to confirm." if path.stem == "confirm" else ""
        raise UserError(f"There is no experiment {name}.{why} Give the path of a file, or choose one of {known}.")
    if path.resolve() in included_by:
        raise UserError(f"{path} includes itself through its defaults list. Remove that entry.")

    run = run_of(path)
    body = literal(run.config()) if run else read_yaml(path)
    if not body:
        warn_once(f"{path} sets nothing.")
    try:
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
        axes = from_file(axes, Source(f"the axes of {path}", Rank.AXIS, path), conf)
    except (AttributeError, KeyError, TypeError) as error:
        example = bundled("experiments") / "ple.yaml"
        raise UserError(f"{path} does not have the layout of an experiment. Compare it with {example}.") from error
    for group, choice in choices.items():
        if (other := values.get(group)) not in (None, choice):
            if not isinstance(other, list) and other not in conf.options(group):
                raise UserError(
                    f"`{group}: {other}` in {path} is not a setting. Write `key: value` lines, with plain spaces."
                )
            warn_once(f"{path} chooses {group}={choice} in its defaults list, so `{group}: {other}` is not used.")
    values = choices | values | choices
    values.setdefault("run.name", literal(path.stem))
    inherited = [s for parent in parents for s in load_experiment(parent, conf, (*included_by, path.resolve()))]
    return inherited + settings_from(values, file_source(path, values, stored=bool(run))) + axes


def _defaults(entries: list[Any], path: Path, conf: Conf) -> tuple[list[str], dict[str, Any]]:
    """Return the experiments that a defaults list names, and the option that it chooses for each group."""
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
