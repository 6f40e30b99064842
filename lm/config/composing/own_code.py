"""What comes from the user's code: ideas, optimizers and schedules. The catalog, which needs torch, is asked last."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lm.config.keys import DEFAULTS, OPTIMIZER_OPTIONS, unknown_key
from lm.config.precedence import Rank, Setting, Source, Winners
from lm.console import Remarks
from lm.errors import UserError
from lm.files import user_path
from lm.keys import Kind, within
from lm.plugins.decorators import BUILT_IN_SCHEDULES, declared
from lm.schema import OPTIMIZERS, Config, OptimConfig, is_of

if TYPE_CHECKING:
    from lm.plugins.catalog import Catalog, Definition

FALLBACK_RATE = 0.002


def plugin_paths(setting: Setting | None) -> list[str]:
    """Files as absolute paths, and modules by name."""
    if setting is None or setting.value in (None, "[]"):
        return []
    if setting.swept:
        together = ",".join(map(str, setting.levels))
        raise UserError(f"plugins cannot be swept. To load several, write 'plugins=[{together}]'.")
    try:
        value: Any = OmegaConf.to_container(OmegaConf.create({"plugins": setting.value}), resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"plugins={setting.value}{setting.source.where} cannot be resolved. Give a path.") from error
    names = value["plugins"] if isinstance(value["plugins"], list) else [value["plugins"]]
    if not all(isinstance(name, str) and name for name in names):
        raise UserError(f"plugins={setting.value} is not valid: it must be a file, a module, or a list of them.")
    return list(dict.fromkeys(_located(name, setting.source) for name in names))


def _located(name: str, source: Source) -> str:
    path = user_path(name)
    if re.fullmatch(r"[\w.]+", name) and path.suffix != ".py":
        return name
    places = [path, source.file.parent / path] if source.file else [path]
    found = next((place for place in places if place.exists()), None)
    if not found and "," in name:
        raise UserError(f"plugins={name}{source.where} is not a file. To load several, write [{name}].")
    return str((found or path).resolve())


class Plugged:
    """One job's plug-ins. Those of a stored config are withheld unless the user has asked to train from it."""

    def __init__(self, setting: Setting | None, training: bool, remarks: Remarks, catalogs: dict[Any, Any]) -> None:
        self.training = training
        self.remarks = remarks
        self._catalogs = catalogs
        named = plugin_paths(setting)
        self.withheld = named if setting and setting.source.stored and not training else []
        self.paths = [] if self.withheld else named
        if self.paths:
            self.catalog()  # so that a bad plug-in is refused at once

    def catalog(self) -> "Catalog":
        from lm.plugins.catalog import Catalog

        if (key := tuple(self.paths)) not in self._catalogs:
            self._catalogs[key] = Catalog(self.paths)
        return self._catalogs[key]

    def has_optimizer(self, name: object) -> bool:
        if not isinstance(name, str) or (name in OPTIMIZERS and not self.paths and name not in declared("optimizer")):
            return False
        return name in self.catalog().optimizers

    def _schedule(self, name: str) -> "Definition | None":
        """None for a built-in one."""
        if name in BUILT_IN_SCHEDULES and not (self.paths or declared("schedule")):
            return None
        return self.catalog().schedule(name)

    def _options_of_schedules(self) -> set[str]:
        """Also of those that this run does not use, which another of the sweep may."""
        schedules = self.catalog().schedules if self.paths or declared("schedule") else {}
        return {name for schedule in schedules.values() for name in schedule.options}

    def refuse_optimizer(self, name: str, options: list[str]) -> NoReturn:
        choices = ", ".join(sorted({*options, *self.catalog().optimizers}))
        raise UserError(
            f"optim={name} is not valid: it must be one of {choices}. For one of your own, add plugins=FILE."
        )

    def _as_stored(self, settings: list[Setting]) -> bool:
        """Whether to take them unchecked, since the code that would check them is not to run."""
        stored = [setting.source.stored for setting in settings]
        return not self.training and any(stored) and (all(stored) or bool(self.withheld))

    def route_optimizer(self, winners: Winners, auto_rate: bool) -> Winners:
        """Give the optimizer the keys that are its own, and refuse those that it would ignore."""
        named = winners.get("optim.name")
        name = str(named.value if named else DEFAULTS["optim.name"])
        options = [setting for key, setting in winners.items() if within(key, OPTIMIZER_OPTIONS)]
        if named and self._as_stored([named, *options]) and (name not in OPTIMIZERS or options):
            return winners
        if (schedule := winners.get("optim.schedule")) and options:
            self._schedule(str(schedule.value))  # so that an unknown one is not blamed on its options
        if name in OPTIMIZERS and not self.has_optimizer(name):
            known = [f"optim.{option}" for option in self._options_of_schedules()]
            for option in options:
                if (key := option.key.replace(OPTIMIZER_OPTIONS, "optim")) not in known:
                    raise unknown_key(key, f"{option.source.where} for {name}", known)
            return winners
        definition = self.catalog().optimizer(name)
        routed = {}
        for key, setting in winners.items():
            if is_of(key, Kind.OF_BUILT_IN_OPTIMIZERS):
                if not self._goes_to_option(setting, winners, name, definition.options):
                    continue
                key = key.replace("optim", OPTIMIZER_OPTIONS)
            routed[key] = setting
        if "optim.lr" not in routed or routed["optim.lr"].source.rank == Rank.DEFAULT_OPTION:
            if definition.default_lr is None and not auto_rate:
                self.remarks.note(f"optim={name} has no default for lr, so it gets {FALLBACK_RATE}. Set optim.lr.")
            rate = FALLBACK_RATE if definition.default_lr is None else definition.default_lr
            routed["optim.lr"] = Setting("optim.lr", [rate], Source(f"optim={name}", Rank.CHOSEN_OPTION))
        return routed

    def _goes_to_option(self, setting: Setting, winners: Winners, name: str, options: dict[str, Any]) -> bool:
        key = setting.key
        source = setting.source
        short = key.removeprefix("optim.")
        untouched = setting.value == DEFAULTS[key]
        explicit = winners.get(f"{OPTIMIZER_OPTIONS}.{short}")
        if source.complete and (untouched or source is not winners["optim.name"].source):
            if not untouched:
                self.remarks.warn(f"{key}={setting.value}{source.where} is not carried over to optim={name}.")
            return False
        # An arm that a report wrote spells out every key in which it differs from a complete config.
        spelled_out = untouched and source.rank == Rank.ARM and any(s.source.complete for s in winners.values())
        if spelled_out and (short not in options or (explicit and explicit.source is source)):
            return False
        if short in options and not source.complete:
            return True
        if source.is_option:
            self.remarks.note(f"optim={name} has no {short}, so {key}{source.where} is left out.")
            return False
        cure = f"Set {OPTIMIZER_OPTIONS}.{short}" if short in options else f"Give its function an argument `{short}`"
        raise UserError(
            f"optim={name} would ignore {key}{source.where}. {cure}, or leave the key out ('~{key}' removes a file's)."
        )

    def bind(self, config: Config, winners: Winners, switches: dict[str, bool]) -> Config:
        """With every option of the optimizer and of the ideas that are on, typed. `config` has those that were set."""
        ideas = {}
        for name, is_on in sorted(switches.items()):
            given = config.ideas.get(name, {})
            settings = [s for key, s in winners.items() if key == f"ideas.{name}" or within(key, f"ideas.{name}")]
            definition = None if self._as_stored(settings) else self.catalog().idea(name)
            if is_on:
                ideas[name] = definition.bind(given) if definition else given
        optim = config.optim
        settings = [
            s for k, s in winners.items() if k in ("optim.name", "optim.schedule") or within(k, OPTIMIZER_OPTIONS)
        ]
        if not self._as_stored(settings):
            optim = replace(optim, options=self._bound_options(optim))
        return replace(config, plugins=self.paths, ideas=ideas, optim=optim)

    def _bound_options(self, optim: OptimConfig) -> dict[str, Any]:
        bound = {}
        if self.has_optimizer(optim.name):
            optimizer = self.catalog().optimizer(optim.name)
            others = self._options_of_schedules() - optimizer.options.keys()
            bound = optimizer.bind({name: value for name, value in optim.options.items() if name not in others})
        if schedule := self._schedule(optim.schedule):
            for name in schedule.options:
                if name in bound or f"optim.{name}" in DEFAULTS:
                    raise UserError(
                        f"optim.{name} is taken, so the schedule {schedule.name} cannot have that option. Rename it."
                    )
            bound |= schedule.bind({name: optim.options[name] for name in schedule.options.keys() & optim.options})
        return bound
