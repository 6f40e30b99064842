"""Composing one run's config. Its layers of settings are resolved, and OmegaConf makes them a typed `Config`."""

import functools
import glob
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lm.config.auto import Recipe, choose, round_up, rules_in_force, take_rules
from lm.config.groups import DEFAULT_OPTIONS, OUR_GROUPS, Conf, OptionFile
from lm.config.own_code import Plugins
from lm.config.settings import (
    DEFAULTS,
    TARGET_SECTIONS,
    Layers,
    Rank,
    Resolved,
    Setting,
    Source,
    is_key,
    is_switch,
    latest,
    literal,
    settings_from,
    unknown_key,
    value_of,
)
from lm.config.starting_model import (
    LAYOUT_KEYS,
    find_start,
    fine_tuning_rate,
    fitting_layout,
    inherited_values,
    lowered_rate,
)
from lm.config.sweep import RunSpec
from lm.data.config import DataConfig
from lm.data.corpus import prepare
from lm.errors import UserError, require
from lm.files import user_path
from lm.keys import AUTO, Kind, as_list, describe_type, is_option_of, owner, within
from lm.model.config import ModelConfig
from lm.plugins.catalog import Catalog
from lm.privacy import HUB, without_credentials
from lm.schema import PATH_KEYS, Config, is_of, type_of
from lm.storage.listing import one_run


@contextmanager
def _explaining() -> Iterator[None]:
    """Turn OmegaConf's error into one message. If a resolver raised a UserError, use that one's message."""
    try:
        yield
    except OmegaConfBaseException as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, UserError):
            cause = cause.__context__
        problem = f"{error.full_key} has no usable value ({str(error).splitlines()[0]}). Give it one."
        raise UserError(str(cause or problem)) from error


@functools.cache
def _pickled_defaults() -> bytes:
    """Unpickling a config is several times as quick as making or copying one."""
    return pickle.dumps(OmegaConf.structured(Config))


def _draft(resolved: Resolved) -> DictConfig:
    """Return a config from which one value can be read, even if its values are not yet valid together."""
    draft = pickle.loads(_pickled_defaults())
    if any(setting.is_budget for setting in resolved.values()):
        draft.train.steps = None
    for key, setting in resolved.items():
        value = setting.value
        whole = key in DEFAULTS and isinstance(value, float) and value.is_integer()  # This lets tokens=2e6 work.
        try:
            OmegaConf.update(draft, key, int(value) if whole else value, merge=False)
        except (OmegaConfBaseException, ValueError, TypeError) as error:
            expected = describe_type(type_of(key))
            raise UserError(f"{key}={value}{setting.source.where} is not valid: it must be {expected}.") from error
    return draft


def _data_of(draft: DictConfig) -> DataConfig:
    with _explaining():
        data: Any = OmegaConf.to_object(draft.data)
    return replace(data, path=_absolute(data.path), val_path=_absolute(data.val_path))


def _d_ff_matching_ple(*, _root_: Any) -> int:
    """`${d_ff_matching_ple:}` is the feed-forward width that adds as many parameters as PLE would."""
    from lm.model.init import parameter_count, weightless_model

    plain = ModelConfig(**{key: _root_.model[key] for key in _root_.model if key not in ("d_ff", "ple")})
    if _root_.train.init_from:
        vocabulary = find_start(_root_.train.init_from).vocab_size
    else:  # A short text can give a smaller vocabulary than the one that was asked for.
        tokenizer: Any = OmegaConf.to_object(_root_.tokenizer)
        vocabulary = prepare(_data_of(_root_), tokenizer).tokenizer.vocab_size
    shapes = plain, replace(plain, ple=True), replace(plain, d_ff=plain.ff_width + 1)
    base, with_ple, one_wider = (parameter_count(weightless_model(shape, vocabulary)) for shape in shapes)
    return plain.ff_width + round((with_ple - base) / (one_wider - base))


def _absolute(path: Any) -> Any:
    """Make a path absolute, so that a stored config means the same from any folder."""
    if isinstance(path, list):
        return [_absolute(item) for item in path]
    if not path or re.match(r"\w+://", path):
        return without_credentials(path)
    is_pattern = glob.has_magic(path) and not user_path(path).exists()
    return str(Path(glob.escape(str(Path.cwd())), user_path(path)) if is_pattern else user_path(path).absolute())


class Composer:
    """A composer makes the runs of one command, which share its conf folders and plug-ins."""

    def __init__(self, conf: Conf, training: bool) -> None:
        self.conf = conf
        self.training = training
        self.defaults_seen: Resolved = {}  # These are the settings below the overrides, of all the runs so far.
        self._catalog = functools.cache(Catalog)
        self._recipes: dict[str, Recipe] = {}
        resolvers: dict[str, Any] = {
            "now": datetime.now().astimezone().strftime,  # All the runs get the same time, so that they share a folder.
            "round_up": round_up,
            "d_ff_matching_ple": _d_ff_matching_ple,
            "fine_tuning_rate": lambda *, _root_: fine_tuning_rate(_root_.train),
        }
        for name, resolver in resolvers.items():
            OmegaConf.register_new_resolver(name, resolver, replace=True)

    def compose(self, overrides: list[Setting]) -> RunSpec:
        """Return the run that the overrides describe. The weakest comes first, and each is pinned to one value."""
        rate = latest(overrides, "optim.lr")
        auto_rate = bool(rate and rate.value == AUTO)
        if auto_rate:  # The search starts at the learning rate that the run would have had.
            overrides = [s for s in overrides if s.key != "optim.lr" or not (s.swept or s.value == AUTO)]
        # These settings choose a group's option. The groups are ordered by where each was last chosen.
        chosen = {s.key: s for s in overrides if not is_key(s.key) and s is latest(overrides, s.key)}
        for group, setting in chosen.items():
            if not self.conf.is_group(group):
                raise unknown_key(group, setting.source.where, self.conf.groups())

        # The optimizer may come from a plug-in that another group's option names, so the other groups are read first.
        others = {group: setting for group, setting in chosen.items() if group != "optim"}
        layers = self._layers(overrides, chosen, self._plugins(self._layers(overrides, others)))
        plugins = self._plugins(layers)
        defaults = {group: name for group, name in DEFAULT_OPTIONS.items() if group not in layers.choices}
        preset = self.conf.ours / "model/auto.yaml"
        is_auto = any(setting.source.file == preset for setting in layers.defaults)
        if init_from := self._inherit(layers):
            # The preset describes a new model, so only its budget applies here.
            layers.chosen_options = [s for s in layers.chosen_options if s.source.file != preset or s.is_budget]
            if "optim" in defaults and "optim.name" not in layers.given_keys:
                defaults["optim"] = "finetune"
                values = self.conf.compose("optim", "finetune")[-1].values
            else:
                values = lowered_rate(layers.resolve(), init_from, plugins.optimizers)
            layers.fill_in(values, "the defaults for train.init_from")

        spec = self._build(layers, plugins, auto_rate)
        if is_auto:
            not_its_own = {key for key, source in spec.sources.items() if source.file != preset}
            given = layers.given_keys if init_from else not_its_own
            key = repr((replace(spec.config, seed=0), sorted(given - {"seed"})))  # One recipe serves every seed.
            recipe = self._recipes[key] = self._recipes.get(key) or choose(spec.config, given)
            layers.fill_in(recipe.values, "model=auto")
            spec = replace(self._build(layers, plugins, auto_rate), recipe=recipe)
        self.defaults_seen |= {setting.key: setting for setting in layers.defaults}

        # A default option is recorded as the run's choice only if none of its values was overridden.
        choices = dict(layers.choices)
        for group, name in defaults.items():
            keys = {key for file in self.conf.compose(group, name) for key in file.values}
            if all(spec.sources[key].is_option for key in keys & spec.sources.keys()):
                choices[group] = name
        return replace(spec, choices={group: choices[group] for group in [*OUR_GROUPS, *choices] if group in choices})

    def _layers(self, overrides: list[Setting], chosen: Resolved, plugins: Plugins | None = None) -> Layers:
        """Read the groups' options. An option can bring another group's option, unless the user has chosen one."""
        layers = Layers(overrides)
        for group in dict.fromkeys([*OUR_GROUPS, *chosen]):
            if group not in chosen:
                continue
            for file in self._files(chosen[group], plugins):
                if file.group == group or file.group not in chosen:
                    layers.chosen_options += self._settings(file, Rank.CHOSEN_OPTION, chosen[group].source.rank)
                    if file.group in OUR_GROUPS:
                        layers.choices[file.group] = file.name
            if names := _names(chosen[group]):
                layers.choices[group] = "+".join(names)
        for group, name in DEFAULT_OPTIONS.items():
            if group not in layers.choices:
                for file in self.conf.compose(group, name):
                    layers.default_options += self._settings(file, Rank.DEFAULT_OPTION, Rank.DEFAULT_OPTION)
        return layers

    def _files(self, choice: Setting, plugins: Plugins | None) -> list[OptionFile]:
        group = choice.key
        name = choice.value
        if group in TARGET_SECTIONS:
            return [file for one in _names(choice) for file in self.conf.compose(group, one)]
        if name is None and group not in DEFAULT_OPTIONS:
            return []
        if group == "optim" and plugins:
            file = self.conf.find(f"optim/{name}")
            is_own_file = file and not file.is_relative_to(self.conf.ours)
            if name in plugins.optimizers and not is_own_file:
                return [OptionFile(group, name, None, {"optim.name": name})]
            if not file:
                known = ", ".join(sorted({*self.conf.options(group), *plugins.optimizers}))
                raise UserError(
                    f"optim={name} is not valid: it must be one of {known}. To use your own, add plugins=FILE."
                )
        return self.conf.compose(group, name)

    def _settings(self, file: OptionFile, rank: Rank, chosen_by: Rank) -> list[Setting]:
        is_ours = not file.path or file.path.is_relative_to(self.conf.ours)
        name = f"{file.group}={file.name}" if is_ours else str(file.path)
        return settings_from(file.values, Source(name, rank, file.path, is_default=is_ours, chosen_by=chosen_by))

    def _plugins(self, layers: Layers) -> Plugins:
        return Plugins(layers.resolve().get("plugins"), self.training, self._catalog)

    def _inherit(self, layers: Layers) -> str | None:
        """Add the settings that come from train.init_from, and return its path. A resumed run inherits nothing."""
        resolved = layers.resolve()
        if not value_of(resolved, "train.init_from"):
            return None
        draft = _draft(take_rules(_active(resolved))[0])
        with _explaining():
            init_from = _absolute(draft.train.init_from)
            has_started = draft.run.resume or draft.run.extend
            if init_from and (draft.train.lora or not has_started):  # A LoRA checkpoint needs its base model too.
                from lm.convert.importing.models import fetch  # It imports torch, which is slow.

                fetch(init_from)
            if not init_from or has_started:
                return None
        if not resolved["train.init_from"].source.complete:  # The stored config was for another starting model.
            layers.overrides = [
                s for s in layers.overrides if not (s.source.complete and is_of(s.key, Kind.OF_THE_START))
            ]

        lists_its_ideas = any(setting.source.complete for setting in resolved.values())
        values = inherited_values(init_from, with_ideas=not lists_its_ideas)
        layout = {name: values.pop(key) for name in LAYOUT_KEYS if (key := f"data.{name}") in values}
        if layout := {name: value for name, value in layout.items() if f"data.{name}" not in layers.given_keys}:
            values |= fitting_layout(_data_of(draft), layout)
        values = literal(values)
        if rows := values.get("train.batch_size"):
            values["train.batch_size"] = f"${{round_up:{rows},${{hardware.devices}},${{hardware.nodes}}}}"
        source = Source(f"train.init_from={init_from}", Rank.STARTING_MODEL, stored=True, is_default=True)
        layers.starting_model = settings_from(values, source)
        return init_from

    def _build(self, layers: Layers, plugins: Plugins, auto_rate: bool) -> RunSpec:
        resolved = plugins.route_optimizer(layers.resolve(), auto_rate)
        active, rules = take_rules(_active(resolved))
        with _explaining():
            config: Any = OmegaConf.to_object(OmegaConf.unsafe_merge(pickle.loads(_pickled_defaults()), _draft(active)))
        for key in PATH_KEYS:
            section, name = key.split(".")
            path = getattr(getattr(config, section), name)
            if path and is_of(key, Kind.RUN) and not path.startswith(HUB):
                path = str(one_run(path))
            setattr(getattr(config, section), name, _absolute(path))
        config.run.root = str(user_path(config.run.root))
        config = plugins.bind(config, resolved)
        if auto_rate and (config.run.resume or config.run.extend):
            raise UserError("optim.lr=auto is only for a new run, and this one keeps its learning rate. Leave it out.")
        return RunSpec(
            config,
            auto_rate=auto_rate,
            sources={key: setting.source for key, setting in resolved.items() if is_key(key) or key in TARGET_SECTIONS},
            withheld_plugins=plugins.withheld,
            by_passes=rules_in_force(rules, config),
        )


def _names(choice: Setting) -> list[Any]:
    """Return the options that a choice names. `callbacks=` and `loggers=` can name several, or none."""
    names = as_list(choice.value)
    return [name for name in names if name is not None and (name != "none" or choice.key not in TARGET_SECTIONS)]


def _active(resolved: Resolved) -> Resolved:
    """Return the settings that go straight into the config. A callback's arguments do so only if it has a class."""
    active = {}
    for key, setting in resolved.items():
        if is_option_of(key, *TARGET_SECTIONS):
            target = resolved.get(f"{owner(key)}._target_")
            if not target:
                continue
            is_class = isinstance(target.value, str) and "." in target.value
            require(is_class, target.key, target.value, "such as package.module.Class")
        elif within(key, *TARGET_SECTIONS):
            raise UserError(
                f"{key}{setting.source.where} needs a class. Write {key}._target_=package.module.Class, "
                f"or choose a built-in one with {key.replace('.', '=')}."
            )
        elif key == "plugins" or is_switch(key) or not is_key(key):
            continue
        active[key] = setting
    return active
