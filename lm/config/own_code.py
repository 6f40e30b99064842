"""The settings that concern the user's own code: `plugins`, and the options of ideas, optimizers and schedules."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lm.config.settings import (
    DEFAULTS,
    OPTIMIZER_OPTIONS,
    TARGET_SECTIONS,
    Rank,
    Resolved,
    Setting,
    Source,
    is_switch,
    unknown_key,
    value_of,
)
from lm.console import note_once, warn_once
from lm.errors import UserError
from lm.files import user_path
from lm.keys import Kind, as_list, owner, within
from lm.plugins.catalog import Catalog
from lm.plugins.decorators import BUILT_IN_OPTIMIZERS
from lm.privacy import without_credentials
from lm.schema import Config, is_of

FALLBACK_RATE = 0.002


def plugin_paths(setting: Setting | None) -> list[str]:
    """Return the plug-ins that the setting names, with files as absolute paths and modules by name."""
    if setting is None or setting.value in (None, "[]"):
        return []
    if setting.swept:
        together = ",".join(map(str, setting.levels))
        raise UserError(f"plugins cannot be swept. To load several, write 'plugins=[{together}]'.")
    try:
        value: Any = OmegaConf.to_container(OmegaConf.create({"plugins": setting.value}), resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"plugins={setting.value}{setting.source.where} cannot be resolved. Give a path.") from error
    names = as_list(value["plugins"])
    if not all(isinstance(name, str) and name for name in names):
        raise UserError(f"plugins={setting.value} is not valid: it must be a file, a module, or a list of them.")
    paths = []
    for name in names:
        path = user_path(name)
        if not re.fullmatch(r"[\w.]+", name) or path.suffix == ".py":
            if not path.exists() and (file := setting.source.file) and (file.parent / path).exists():
                path = file.parent / path
            name = str(path.resolve())
        paths.append(name)
    return list(dict.fromkeys(paths))


class Plugins:
    """One run's plug-ins. Those that a stored config names are run only if the user trains from that config."""

    def __init__(self, setting: Setting | None, training: bool, catalog: Callable[..., Catalog]) -> None:
        self.training = training
        named = plugin_paths(setting)
        self.withheld = named if setting and setting.source.stored and not training else []
        self.paths = [] if self.withheld else named
        self.catalog = catalog(tuple(self.paths))
        self.optimizers = self.catalog.names("optimizer")

    def _options_of_schedules(self) -> set[str]:
        """Return the options of all the user's schedules, since another run of the sweep may use any of them."""
        return {name for schedule in self.catalog.all_own("schedule") for name in schedule.options}

    def _is_unchecked(self, settings: list[Setting]) -> bool:
        """Whether to take the settings as they were stored, since the code that checks them must not run."""
        stored = [setting.source.stored for setting in settings]
        return not self.training and any(stored) and (all(stored) or bool(self.withheld))

    def route_optimizer(self, resolved: Resolved, auto_rate: bool) -> Resolved:
        """Pass keys such as optim.weight_decay to the user's optimizer, and refuse those that it would ignore."""
        named = resolved.get("optim.name")
        name = str(value_of(resolved, "optim.name"))
        options = [setting for key, setting in resolved.items() if within(key, OPTIMIZER_OPTIONS)]
        if named and self._is_unchecked([named, *options]) and (name not in BUILT_IN_OPTIMIZERS or options):
            return resolved
        if options:  # If the schedule is unknown, the error should be about it, and not about its options.
            self.catalog.find("schedule", str(value_of(resolved, "optim.schedule")))
        optimizer = self.catalog.find("optimizer", name)
        if not optimizer:
            known = [f"optim.{option}" for option in self._options_of_schedules()]
            for option in options:
                if (key := option.key.replace(OPTIMIZER_OPTIONS, "optim")) not in known:
                    raise unknown_key(key, f"{option.source.where} for {name}", known)
            return resolved

        routed = {}
        for key, setting in resolved.items():
            if not is_of(key, Kind.OF_BUILT_IN_OPTIMIZERS):
                routed[key] = setting
                continue
            source = setting.source
            short = key.removeprefix("optim.")
            target = f"{OPTIMIZER_OPTIONS}.{short}"
            has_option = short in optimizer.options
            untouched = setting.value == DEFAULTS[key]
            # In an earlier lm's confirm.yaml, each arm lists every key in which it differs from a complete config.
            spelled_out = source.rank == Rank.ARM and any(s.source.complete for s in resolved.values())
            is_set_directly = target in resolved and resolved[target].source is source
            if untouched and (source.complete or (spelled_out and (is_set_directly or not has_option))):
                continue
            if source.complete and source is not resolved["optim.name"].source:
                warn_once(f"{key}={setting.value}{source.where} is not carried over to optim={name}.")
            elif has_option and not source.complete:
                routed[target] = setting
            elif source.is_option:
                note_once(f"optim={name} has no argument {short}, so {key}{source.where} is not used.")
            else:
                hint = f"Set {target}" if has_option else f"Give its function an argument `{short}`"
                raise UserError(
                    f"optim={name} would ignore {key}{source.where}. {hint}, or leave the key out, "
                    f"with '~{key}' if a file sets it."
                )
        if "optim.lr" not in routed or routed["optim.lr"].source.rank == Rank.DEFAULT_OPTION:
            rate = optimizer.default_lr
            if rate is None:
                rate = FALLBACK_RATE
                if not auto_rate:
                    note_once(f"optim={name} has no default for lr, so lm uses {rate}. Set optim.lr to choose another.")
            routed["optim.lr"] = Setting("optim.lr", [rate], Source(f"optim={name}", Rank.CHOSEN_OPTION))
        return routed

    def bind(self, config: Config, resolved: Resolved) -> Config:
        """Fill in and check every option of the optimizer and of the ideas that are on, and hide any credentials."""
        ideas = {}
        for key in sorted(filter(is_switch, resolved)):
            switch = resolved[key]
            if not isinstance(switch.value, bool):
                raise UserError(
                    f"{key}={switch.value}{switch.source.where} is not valid: it must be true or false. "
                    f"Set an option as {key}.OPTION=value."
                )
            name = key.removeprefix("ideas.")
            given = config.ideas.get(name, {})
            settings = [setting for setting in resolved.values() if owner(setting.key) == key]
            idea = None if self._is_unchecked(settings) else self.catalog.idea(name)
            if switch.value:
                ideas[name] = idea.bind(given) if idea else given
        keys = "optim.name", "optim.schedule", OPTIMIZER_OPTIONS
        settings = [setting for key, setting in resolved.items() if owner(key) in keys]
        optim = config.optim
        options = optim.options
        if not self._is_unchecked(settings):
            options = {}
            if optimizer := self.catalog.own("optimizer", optim.name):
                others = self._options_of_schedules() - optimizer.options.keys()
                options = optimizer.bind({name: value for name, value in optim.options.items() if name not in others})
            if schedule := self.catalog.find("schedule", optim.schedule):
                for name in schedule.options:
                    if name in options or f"optim.{name}" in DEFAULTS:
                        raise UserError(
                            f"The key optim.{name} exists. Rename that argument of the schedule {schedule.name}."
                        )
                options |= schedule.bind(
                    {name: optim.options[name] for name in schedule.options.keys() & optim.options}
                )
        return replace(
            config,
            plugins=self.paths,
            ideas=without_credentials(ideas),
            optim=replace(optim, options=without_credentials(options)),
            **{name: without_credentials(getattr(config, name)) for name in TARGET_SECTIONS},
        )
