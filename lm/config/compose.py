"""One job's config: Hydra composes the groups over the schema, and the settings go on top."""

import copy
import difflib
import functools
import glob
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lm.config import bundled, group_options
from lm.config.overrides import PATH_KEYS
from lm.config.schema import BUDGET_KEYS, Config
from lm.errors import UserError, require_choice
from lm.files import user_path
from lm.model.config import ModelConfig
from lm.runs.folder import GROUPS, flatten

KEYS = tuple(flatten(asdict(Config())))


def check_key(key: str) -> None:
    known = [*KEYS, *GROUPS, "experiment", "ablation.arms", "ablation.tuned"]
    if key not in known:
        similar = [k for k in known if k.endswith(f".{key}") or k.startswith(f"{key}.")]
        similar = similar or difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {' or '.join(similar)}?" if similar else "`python -m lm.train --cfg job` lists them all."
        raise UserError(f"There is no key '{key}'. {hint}")


@functools.cache
def _compose(name: str, *overrides: str) -> tuple[DictConfig, dict[str, str]]:
    ConfigStore.instance().store("schema", Config)
    OmegaConf.register_new_resolver("d_ff_matching_ple", _d_ff_matching_ple, replace=True)
    with initialize_config_dir(str(bundled("conf")), version_base="1.3"):
        composed = compose(name, list(overrides), return_hydra_config=True)
    choices = {group: option for group, option in composed.hydra.runtime.choices.items() if group in GROUPS and option}
    return OmegaConf.masked_copy(composed, [key for key in map(str, composed) if key != "hydra"]), choices


def _keys_set_by(group: str, option: str) -> set[str]:
    require_choice(group, option, group_options(group))
    content: Any = OmegaConf.to_container(_compose(f"{group}/{option}")[0])
    return set(flatten(content))


def compose_config(base: dict[str, Any], chosen: dict[str, Any]) -> tuple[Config, dict[str, str]]:
    """The config and its group choices. `chosen` beats `base`, also where it only picks a group that sets the key."""
    beaten = {key for group in GROUPS if group in chosen for key in _keys_set_by(group, chosen[group])}
    kept = {key: value for key, value in base.items() if key not in beaten}
    settings = _with_one_budget(kept) | _with_one_budget(chosen)
    groups = {group: settings.pop(group) for group in GROUPS if group in settings}
    set_by_groups = {key for group, option in groups.items() for key in _keys_set_by(group, option)}
    composed, choices = _compose("config", *(f"{group}={option}" for group, option in groups.items()))
    config = _apply(composed, settings)
    if config.train.init_from and not config.run.resume:
        inherited = _inherited_settings(config.train.init_from)
        settings = {key: inherited[key] for key in inherited.keys() - set_by_groups} | settings
        config = _apply(composed, settings)
    # A default that was overridden says nothing about the run.
    return config, {
        g: option for g, option in choices.items() if g in groups or _keys_set_by(g, option).isdisjoint(settings)
    }


def _inherited_settings(init_from: str) -> dict[str, Any]:
    """The config keys that default to the starting model's values."""
    from lm.runs.model_folder import find_model

    stored = asdict(find_model(init_from).config)
    return {f"model.{name}": value for name, value in stored.items() if "dropout" not in name}


def _with_one_budget(settings: dict[str, Any]) -> dict[str, Any]:
    """Setting a budget replaces any that was there."""
    return dict.fromkeys(BUDGET_KEYS) | settings if any(settings.get(key) for key in BUDGET_KEYS) else settings


def _apply(composed: DictConfig, settings: dict[str, Any]) -> Config:
    draft = copy.deepcopy(composed)
    for key, value in settings.items():
        check_key(key)
        try:
            whole = isinstance(value, float) and value.is_integer()  # so that train.tokens=2e6 works
            OmegaConf.update(draft, key, int(value) if whole else value, merge=False)
        except OmegaConfBaseException as error:
            raise UserError(f"{key}={value} is not valid: it must be {_expected(key)}.") from error
    try:
        config: Any = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), draft))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key} has no usable value ({str(error).splitlines()[0]}). Give it one.") from error
    for key in PATH_KEYS:
        section, name = key.split(".")
        setattr(getattr(config, section), name, _absolute(getattr(getattr(config, section), name)))
    config.run.root = str(user_path(config.run.root))
    return config


def _expected(key: str) -> str:
    *section, name = key.split(".")
    annotation = str(type(getattr(Config(), section[0]) if section else Config()).__annotations__[name])
    words = {"list": "a list, such as [a,b]", "bool": "true or false", "int": "a whole number", "float": "a number"}
    return next((word for kind, word in words.items() if kind in annotation), "text")


def _absolute(path: Any) -> Any:
    """So that a stored config means the same from any folder."""
    if isinstance(path, list):
        return [_absolute(item) for item in path]
    if not path or re.match(r"\w+://", path):
        return path
    is_pattern = glob.has_magic(path) and not user_path(path).exists()
    return str(Path(glob.escape(str(Path.cwd())), user_path(path)) if is_pattern else user_path(path).absolute())


def _d_ff_matching_ple(*, _root_: DictConfig) -> int:
    """`${d_ff_matching_ple:}`: the feed-forward width that adds as many parameters as PLE would."""
    from lm.model.init import weightless_model
    from lm.model.size import parameter_count

    plain = ModelConfig(**{str(key): _root_.model[key] for key in _root_.model if key not in ("d_ff", "ple")})

    def added_by(**change: Any) -> int:
        counts = [
            parameter_count(weightless_model(c, _root_.tokenizer.vocab_size)) for c in (replace(plain, **change), plain)
        ]
        return counts[0] - counts[1]

    return plain.ff_width + round(added_by(ple=True) / added_by(d_ff=plain.ff_width + 1))
