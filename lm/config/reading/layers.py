"""Gathering all that a command says: its words, and the experiment or the stored run that they name."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm.config.composing.own_code import plugin_paths
from lm.config.keys import typed
from lm.config.precedence import Rank, Setting, Source, latest
from lm.config.reading.experiments import Arms, Experiment, load_experiment, read_arms, stored_run
from lm.config.reading.groups import Conf
from lm.config.reading.words import from_command_line, is_hydra_word, launcher_words, without_params_prefix
from lm.errors import UserError, require
from lm.keys import Kind, as_typed, within
from lm.schema import is_of
from lm.storage.choosing import one_run

ARMS = "ablation.arms"
TUNED = "ablation.tuned"
OWN_IDEAS = "ablation.own_ideas"


@dataclass(frozen=True)
class Layers:
    """All the settings of a command, by where they stand."""

    experiments: dict[str, list[Setting]]  # by name; several are the levels of an axis
    arms: Arms
    typed: list[Setting]
    tuned: list[str]
    launcher: list[str]
    afresh: bool


def gather(words: Sequence[str], config_file: Path | None, conf: Conf) -> Layers:
    words = [without_params_prefix(word) for word in words]
    source = Source("the command line", Rank.COMMAND_LINE)
    given = from_command_line([word for word in words if not is_hydra_word(word)], source, conf)
    if latest(given, "optim.name"):
        raise UserError("optim.name alone would keep another optimizer's learning rate. Write optim=NAME.")
    _point_out_primary_configs(conf)
    experiments = _experiments(given, config_file, conf)
    first, *others = experiments.values()
    if any(other.hydra != first.hydra for other in others):
        conf.remarks.warn("Only the first experiment's hydra settings count, since a sweep has one launcher.")
    launcher = launcher_words([*first.hydra, *filter(is_hydra_word, words)], conf)

    tuned = first.tuned
    arms = _with_own_ideas(_arms(first.arms, given, conf), [*first.settings, *given], conf)
    for setting in given:
        if setting.key == TUNED or (setting.key == "ablation" and setting.removes):
            tuned = [] if setting.removes else [key for keys in setting.levels for key in keys]
    rest = [s for s in given if s.key not in ("experiment", ARMS, TUNED, OWN_IDEAS) and not within(s.key, ARMS)]
    settings = {name: [s for s in each.settings if s.key != OWN_IDEAS] for name, each in experiments.items()}
    afresh = bool(config_file) and any(s.source.file == config_file for s in first.settings)
    return Layers(settings, arms, rest, tuned, launcher, afresh)


def _experiments(given: list[Setting], config_file: Path | None, conf: Conf) -> dict[str, Experiment]:
    named = latest(given, "experiment")
    names = [typed(str(name)) for name in named.levels if name] if named else []
    continued = {key: run.value for key in ("run.resume", "run.extend") if (run := latest(given, key)) and run.value}
    if len(continued) > 1:
        raise UserError("run.resume continues a run, and run.extend starts a longer one from it. Give one of them.")
    for key, run in continued.items():
        if names or config_file:
            unread = "--config" if config_file else "experiment="
            conf.remarks.warn(f"{key} takes every setting from that run, so {unread} is not read.")
        return {"": _stored(run)}
    if config_file:
        if names:
            raise UserError("--config gives every setting, so experiment= has nothing to add. Leave one of them out.")
        changes = [s for s in given if s.key != "seed" and (s.swept or not is_of(s.key, Kind.INCIDENTAL | Kind.PATH))]
        return {"": stored_run(config_file, same_steps=not changes)}

    experiments = {name: load_experiment(name, conf) for name in names}
    for name, experiment in experiments.items():
        if len(experiments) > 1:
            if experiment.arms or any(s.source.rank == Rank.AXIS for s in experiment.settings):
                raise UserError(f"experiment={name} is a sweep of its own, and cannot be a level of one. Run it alone.")
            experiment.settings = [setting for setting in experiment.settings if setting.key != "run.name"]
        extended = latest([*experiment.settings, *given], "run.extend")
        if extended and extended.value and not extended.source.complete:
            experiments[name] = _stored(extended.value).then(experiment)
    return experiments or {"": Experiment()}


def _stored(run: Any) -> Experiment:
    return stored_run(one_run(typed(str(run))) / "config.yaml")


def _arms(arms: Arms, given: list[Setting], conf: Conf) -> Arms:
    """`ablation.arms=` replaces the experiment's, `ablation.arms.NAME=` adds one, and `~` removes."""
    for setting in given:
        if setting.key == ARMS or (setting.key == "ablation" and setting.removes):
            replacement = {} if setting.removes else setting.value or {}
            try:
                arms = read_arms(replacement, conf)
            except (AttributeError, TypeError, IndexError):
                raise UserError(
                    "ablation.arms maps names to settings. Write one as 'ablation.arms.NAME=[key=value]'."
                ) from None
    for setting in given:
        if within(setting.key, ARMS):
            name = setting.key.removeprefix(f"{ARMS}.")
            if setting.swept:
                raise UserError(f"An arm is one list of settings. Write '{setting.key}=[key=value,key=value]'.")
            if not setting.removes:
                arms = arms | read_arms({name: setting.value}, conf)
            elif name in arms:
                arms = {other: settings for other, settings in arms.items() if other != name}
            else:
                raise UserError(f"~{setting.key} names no arm. The arms are: {', '.join(arms) or 'none'}.")
    for setting in (setting for settings in arms.values() for setting in settings):
        if setting.key == "run.extend":
            raise UserError(f"run.extend{setting.source.where} concerns every arm. Set it outside the arms.")
    return arms


def _with_own_ideas(arms: Arms, outside: list[Setting], conf: Conf) -> Arms:
    """`ablation.own_ideas=true` adds an arm for each idea, optimizer and schedule of the user's not yet named."""
    wanted = setting.levels if (setting := latest(outside, OWN_IDEAS)) else [False]
    require(wanted in ([True], [False]), OWN_IDEAS, ",".join(map(str, wanted)), "true or false")
    if wanted == [False]:
        return arms
    from lm.plugins.catalog import Catalog

    catalog = Catalog(plugin_paths(latest(outside, "plugins")))
    ideas = [(name, f"ideas.{name}", True) for name, idea in catalog.ideas.items() if not idea.built_in]
    arms = dict(arms or {"baseline": []})
    optimizers = [(name, "optim", name) for name in catalog.optimizers]
    schedules = [(name, "optim.schedule", name) for name in catalog.schedules]
    for name, key, value in *ideas, *optimizers, *schedules:
        if _chooses(outside, key, value):
            conf.remarks.note(
                f"{name} is set outside the arms, so it gets none of its own. For one with options, write "
                f"'{ARMS}.{name}=[{key}={as_typed(value)},...]'."
            )
        elif not any(_chooses(arm, key, value) for arm in arms.values()):
            arms |= read_arms({f"own_{name}" if name in arms else name: {key: value}}, conf)
    return arms


def _chooses(settings: list[Setting], key: str, value: object) -> bool:
    """An idea is also chosen by any of its options."""
    last = latest(settings, key)
    has_options = value is True and any(within(setting.key, key) and not setting.removes for setting in settings)
    return has_options or bool(last and value in last.levels)


def _point_out_primary_configs(conf: Conf) -> None:
    for folder in conf.own_folders:
        path = folder / "config.yaml"
        if path.is_file() and path.read_bytes() != (conf.ours / "config.yaml").read_bytes():
            word = shlex.quote(f"experiment={path}")
            conf.remarks.note(f"{path} is not read by itself. If it holds settings for lm, add {word}.")
