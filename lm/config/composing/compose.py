"""One job's config: the options of its groups, the starting model and its own settings, put together."""

from dataclasses import dataclass, replace
from typing import Any

from lm.config.composing.auto import Recipe, choose
from lm.config.composing.by_passes import Rules, rules_in_force, take_rules
from lm.config.composing.own_code import Plugged
from lm.config.composing.starting_model import LAYOUT_KEYS, fitting_layout, starting_model, with_fine_tuning_optimizer
from lm.config.composing.typed_config import Builder, absolute
from lm.config.keys import TARGET_SECTIONS, is_key, literal, unknown_key
from lm.config.precedence import (
    Rank,
    Setting,
    Source,
    Winners,
    is_given,
    latest,
    over_options,
    settings_from,
    without_auto,
)
from lm.config.reading.groups import OUR_GROUPS, Conf, OptionFile
from lm.errors import UserError
from lm.keys import AUTO, Kind, is_option_of, owner, within
from lm.privacy import without_credentials
from lm.schema import Config, is_of

OptionFiles = dict[str, list[OptionFile]]  # by group
AUTO_PRESET = "model/auto.yaml"


@dataclass(frozen=True)
class Composed:
    """One run's config, and how it came about."""

    config: Config
    choices: dict[str, str]
    chosen_ranks: dict[str, Rank]  # of what chose each group's option
    auto_rate: bool
    winners: Winners  # with the settings of ideas that are off, and of callbacks and loggers that are not there
    withheld_plugins: list[str]
    by_passes: Rules
    is_auto: bool  # model=auto, or an option that builds on it
    recipe: Recipe | None


class Composer:
    """For the runs of one command, which share its conf folders and plug-ins."""

    def __init__(self, conf: Conf, training: bool) -> None:
        self.conf = conf
        self.training = training
        self.builder = Builder()
        self.options_seen: Winners = {}  # what the options and starting models of all the jobs so far have set
        self._catalogs: dict[Any, Any] = {}
        self._recipes: dict[str, Recipe] = {}

    def compose(self, given: list[Setting]) -> Composed:
        """`given` has the weakest first, each at one level."""
        run = self._compose(given, None)
        if run.is_auto:
            return self._compose(given, self._recipe(run))
        return run

    def _recipe(self, run: Composed) -> Recipe:
        """The same for every seed, and worked out once."""
        config = replace(run.config, seed=0)
        given = frozenset(key for key in run.winners if is_given(run.winners, key)) - {"seed"}
        if (key := repr((config, sorted(given)))) not in self._recipes:
            self._recipes[key] = choose(config, given)
        return self._recipes[key]

    def _compose(self, given: list[Setting], recipe: Recipe | None) -> Composed:
        rate = latest(given, "optim.lr")
        auto_rate = bool(rate and rate.value == AUTO)
        given = without_auto(given, "optim.lr") if auto_rate else given
        chosen = self._chosen(given)

        # Plug-ins and a starting model bring settings of their own, and any option may name them. The optimizer comes
        # last, since it may be a plug-in's.
        others = {group: setting for group, setting in chosen.items() if group != "optim"}
        plugged = self._plugged(self._settle(given, others, self._options(others))) if "optim" in chosen else None
        options = self._options(chosen, plugged)
        autos = [file for files in options.values() for file in files if file.path == self.conf.ours / AUTO_PRESET]
        if recipe:
            options = {
                group: [replace(file, values=file.values | recipe.values) if file in autos else file for file in files]
                for group, files in options.items()
            }
        winners = self._settle(given, chosen, options)
        plugged = self._plugged(winners)
        if init_from := self._new_start(winners):
            if not winners["train.init_from"].source.complete:  # a stored config describes another start
                given = [s for s in given if not (s.source.complete and is_of(s.key, Kind.OF_THE_START))]
            winners = self._settle(given, chosen, options, self._inherited(winners, init_from))
            is_chosen = any(file.group == "optim" for group in chosen for file in options[group])
            if not (is_chosen or is_given(winners, "optim.name")):
                options["optim"] = self.conf.compose("optim", "finetune")
                winners = with_fine_tuning_optimizer(winners, init_from, options["optim"][-1].values)
            elif not plugged.has_optimizer(winners["optim.name"].value if "optim.name" in winners else None):
                winners = with_fine_tuning_optimizer(winners, init_from, None)
        winners = plugged.route_optimizer({k: s for k, s in winners.items() if k not in chosen}, auto_rate)

        active, rules = take_rules(_active(winners))
        config = plugged.bind(self.builder.build(active), winners, _switches(winners))
        config = _without_credentials(config)
        if auto_rate and (config.run.resume or config.run.extend):
            raise UserError("optim.lr=auto finds a rate for a new run, but this one has its own. Leave it out.")
        ranks = {group: setting.source.rank for group, setting in chosen.items()}
        choices = _choices(chosen, options, winners)
        rules = rules_in_force(rules, config)
        return Composed(config, choices, ranks, auto_rate, winners, plugged.withheld, rules, bool(autos), recipe)

    def _chosen(self, given: list[Setting]) -> Winners:
        """The settings that choose a group's option. A group keeps the place where it was last chosen."""
        others = [setting for setting in given if not is_key(setting.key) and setting is latest(given, setting.key)]
        for setting in others:
            if not self.conf.is_group(setting.key):
                raise unknown_key(setting.key, setting.source.where, self.conf.groups())
        return {setting.key: setting for setting in others}

    def _plugged(self, winners: Winners) -> Plugged:
        return Plugged(winners.get("plugins"), self.training, self.conf.remarks, self._catalogs)

    def _options(self, chosen: Winners, plugged: Plugged | None = None) -> OptionFiles:
        """In the order of the groups. One option can bring another group's, unless that group is chosen itself."""
        options: OptionFiles = {}
        for group in dict.fromkeys([*OUR_GROUPS, *chosen]):
            if group in chosen:
                files = self._files(chosen[group], plugged)
                options[group] = [file for file in files if file.group == group or file.group not in chosen]
        brought = {file.group for files in options.values() for file in files}
        defaults = {
            group: name for group, name in self.conf.default_choices.items() if group not in {*brought, *chosen}
        }
        return {group: self.conf.compose(group, name) for group, name in defaults.items()} | options

    def _files(self, choice: Setting, plugged: Plugged | None) -> list[OptionFile]:
        group = choice.key
        name = choice.value
        if group in TARGET_SECTIONS:
            return [file for one in _names(choice) for file in self.conf.compose(group, one)]
        if name is None and group not in self.conf.default_choices:
            return []
        if group == "optim" and plugged and isinstance(name, str):
            file = self.conf.find(f"optim/{name}")
            is_own_file = file and not file.is_relative_to(self.conf.ours)
            if not is_own_file and plugged.has_optimizer(name):
                return [OptionFile(group, name, None, {"optim.name": name})]
            if not file:
                plugged.refuse_optimizer(name, self.conf.options(group))
        return self.conf.compose(group, name)

    def _settle(
        self, given: list[Setting], chosen: Winners, options: OptionFiles, inherited: list[Setting] | None = None
    ) -> Winners:
        below = list(inherited or [])
        claimed = set()
        for group, files in options.items():
            rank = Rank.CHOSEN_OPTION if group in chosen else Rank.DEFAULT_OPTION
            for file in files:
                is_ours = not file.path or file.path.is_relative_to(self.conf.ours)
                source = Source(
                    f"{file.group}={file.name}" if is_ours else str(file.path), rank, file.path, is_default=is_ours
                )
                below += settings_from(file.values, source)
                if group in chosen and chosen[group].source.rank > Rank.EXPERIMENT:
                    claimed |= {*file.values, *(["optim.lr"] if "optim.name" in file.values else [])}
        self.options_seen |= {setting.key: setting for setting in below}
        return over_options(given, below, claimed)

    def _new_start(self, winners: Winners) -> str | None:
        """train.init_from, unless the run has started before."""
        if "train.init_from" not in winners:
            return None
        plain = _plain(winners)
        init_from = self.builder.peek(plain, "train.init_from")
        if not init_from or self.builder.peek(plain, "run.resume") or self.builder.peek(plain, "run.extend"):
            return None
        return absolute(init_from)

    def _inherited(self, winners: Winners, init_from: str) -> list[Setting]:
        lists_its_ideas = any(setting.source.complete for setting in winners.values())
        values = starting_model(init_from, with_ideas=not lists_its_ideas)
        layout = {name: values.pop(key) for name in LAYOUT_KEYS if (key := f"data.{name}") in values}
        if layout := {name: value for name, value in layout.items() if not is_given(winners, f"data.{name}")}:
            fitting = fitting_layout(self.builder.data(_plain(winners)), layout, self.conf.remarks)
            values |= {f"data.{name}": value for name, value in fitting.items()}
        values = literal(values)
        if rows := values.get("train.batch_size"):
            values["train.batch_size"] = f"${{round_up:{rows},${{hardware.devices}},${{hardware.nodes}}}}"
        source = Source(f"train.init_from={init_from}", Rank.STARTING_MODEL, stored=True, is_default=True)
        return settings_from(values, source)


def _plain(winners: Winners) -> Winners:
    """What a builder can look into, before the groups and the rules have been taken out."""
    return take_rules({key: setting for key, setting in _active(winners).items() if is_key(key)})[0]


def _without_credentials(config: Config) -> Config:
    sections = {name: without_credentials(getattr(config, name)) for name in ("ideas", *TARGET_SECTIONS)}
    return replace(config, optim=replace(config.optim, options=without_credentials(config.optim.options)), **sections)


def _names(choice: Setting) -> list[Any]:
    """The options that `callbacks=` or `loggers=` names."""
    names = choice.value if isinstance(choice.value, list) else [choice.value]
    return [name for name in names if name is not None and (name != "none" or choice.key not in TARGET_SECTIONS)]


def _switches(winners: Winners) -> dict[str, bool]:
    switches = {}
    for key, setting in winners.items():
        if within(key, "ideas") and key == owner(key):
            if not isinstance(setting.value, bool):
                raise UserError(
                    f"{key}={setting.value}{setting.source.where} is not valid: it must be true or false. "
                    f"Set an option as {key}.OPTION=value."
                )
            switches[key.removeprefix("ideas.")] = setting.value
    return switches


def _active(winners: Winners) -> Winners:
    """What goes into the config as it is. A callback's arguments do so only where the callback is there."""
    active = {}
    for key, setting in winners.items():
        if is_option_of(key, *TARGET_SECTIONS):
            target = winners.get(f"{owner(key)}._target_")
            if target and not (isinstance(target.value, str) and "." in target.value):
                raise UserError(f"{target.key}={target.value} is not valid: it must be such as package.module.Class.")
            if not target:
                continue
        elif within(key, *TARGET_SECTIONS):
            raise UserError(
                f"{key}{setting.source.where} needs a class. Write {key}._target_=package.module.Class, "
                f"or choose a ready one with {key.replace('.', '=')}."
            )
        elif key == "plugins" or (within(key, "ideas") and key == owner(key)):
            continue
        active[key] = setting
    return active


def _choices(chosen: Winners, options: OptionFiles, winners: Winners) -> dict[str, str]:
    choices: dict[str, str] = {}
    for group, files in options.items():
        if group in chosen:
            choices |= {file.group: file.name for file in files if file.group in OUR_GROUPS}
            if names := _names(chosen[group]):
                choices[group] = "+".join(names)
        # A default that was overridden says nothing about the run.
        elif all(winners[key].source.is_option for file in files for key in file.values if key in winners):
            choices[group] = files[-1].name
    return {group: choices[group] for group in dict.fromkeys([*OUR_GROUPS, *choices]) if group in choices}
