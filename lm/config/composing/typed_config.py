"""From the values that won to a typed `Config`: OmegaConf converts them and resolves `${...}`."""

import functools
import glob
import pickle
import re
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lm.config.composing.auto import round_up
from lm.config.composing.starting_model import fine_tuning_rate
from lm.config.keys import DEFAULTS
from lm.config.precedence import Winners
from lm.data.config import DataConfig
from lm.errors import UserError
from lm.files import user_path
from lm.keys import Kind
from lm.model.config import ModelConfig
from lm.privacy import without_credentials
from lm.schema import PATH_KEYS, Config, is_of
from lm.storage.choosing import one_run


class Builder:
    """For the jobs of one command, which share what it has learnt about their texts."""

    def __init__(self) -> None:
        self._vocabularies: dict[str, int] = {}
        self._failure: UserError | None = None
        self._now = datetime.now().astimezone()  # one moment for all the jobs, so that they share a folder

    def build(self, winners: Winners) -> Config:
        draft = self._draft(winners)
        try:
            config: Any = OmegaConf.to_object(OmegaConf.unsafe_merge(pickle.loads(_pickled_defaults()), draft))
        except OmegaConfBaseException as error:
            problem = f"{error.full_key} has no usable value ({str(error).splitlines()[0]}). Give it one."
            raise self._failure or UserError(problem) from error
        for key in PATH_KEYS:
            section, name = key.split(".")
            path = getattr(getattr(config, section), name)
            if path and is_of(key, Kind.RUN):
                path = str(one_run(path))
            setattr(getattr(config, section), name, absolute(path))
        config.run.root = str(user_path(config.run.root))
        return config

    def peek(self, winners: Winners, key: str) -> Any:
        """One value, before the others need to be valid together."""
        if key not in winners or winners[key].value is None:
            return None
        try:
            return OmegaConf.select(self._draft(winners), key, throw_on_missing=True)
        except OmegaConfBaseException as error:
            raise UserError(f"{key} has no usable value ({str(error).splitlines()[0]}). Give it one.") from error

    def data(self, winners: Winners) -> DataConfig:
        self.peek(winners, "data.path")  # says so if that has no usable value
        return _data(self._draft(winners))

    def _draft(self, winners: Winners) -> DictConfig:
        OmegaConf.register_new_resolver("now", self._now.strftime, replace=True)
        OmegaConf.register_new_resolver("round_up", round_up, replace=True)
        OmegaConf.register_new_resolver("d_ff_matching_ple", self._d_ff_matching_ple, replace=True)
        OmegaConf.register_new_resolver("fine_tuning_rate", self._fine_tuning_rate, replace=True)
        draft = pickle.loads(_pickled_defaults())
        if any(setting.is_budget for setting in winners.values()):
            draft.train.steps = None
        for key, setting in winners.items():
            value = setting.value
            whole = key in DEFAULTS and isinstance(value, float) and value.is_integer()  # so that tokens=2e6 works
            try:
                OmegaConf.update(draft, key, int(value) if whole else value, merge=False)
            except (OmegaConfBaseException, ValueError, TypeError) as error:
                raise UserError(
                    f"{key}={value}{setting.source.where} is not valid: it must be {_kind(key)}."
                ) from error
        return draft

    def _d_ff_matching_ple(self, *, _root_: DictConfig) -> int:
        """`${d_ff_matching_ple:}`: the feed-forward width that adds as many parameters as PLE would."""
        from lm.model.init import weightless_model
        from lm.model.size import parameter_count

        try:
            plain = ModelConfig(**{str(key): _root_.model[key] for key in _root_.model if key not in ("d_ff", "ple")})
            vocabulary = self._vocabulary(_root_)
        except UserError as error:
            self._failure = error  # OmegaConf would bury the message
            raise

        def added_by(**change: Any) -> int:
            counts = [parameter_count(weightless_model(c, vocabulary)) for c in (replace(plain, **change), plain)]
            return counts[0] - counts[1]

        return plain.ff_width + round(added_by(ple=True) / added_by(d_ff=plain.ff_width + 1))

    def _fine_tuning_rate(self, *, _root_: DictConfig) -> float:
        try:
            return fine_tuning_rate(_root_.train.init_from)
        except UserError as error:
            self._failure = error
            raise

    def _vocabulary(self, root: DictConfig) -> int:
        """The size that the text gives, which can be smaller than the one asked for."""
        from lm.data.corpus import prepare
        from lm.storage.model_folder import find_model

        if root.train.init_from:
            return find_model(root.train.init_from).vocab_size
        data = _data(root)
        tokenizer: Any = OmegaConf.to_object(root.tokenizer)
        if (key := repr((data, tokenizer))) not in self._vocabularies:
            self._vocabularies[key] = prepare(data, tokenizer).tokenizer.vocab_size
        return self._vocabularies[key]


@functools.cache
def _pickled_defaults() -> bytes:
    """Unpickling a config is several times as quick as making or copying one."""
    return pickle.dumps(OmegaConf.structured(Config))


def _data(root: DictConfig) -> DataConfig:
    data: Any = OmegaConf.to_object(root.data)
    return replace(data, path=absolute(data.path), val_path=absolute(data.val_path))


def _kind(key: str) -> str:
    if key not in DEFAULTS:
        return "a number, text, a list or a mapping"
    *section, name = key.split(".")
    annotation = str(type(getattr(Config(), section[0]) if section else Config()).__annotations__[name])
    words = {"list": "a list, such as [a,b]", "bool": "true or false", "int": "a whole number", "float": "a number"}
    return next((word for kind, word in words.items() if kind in annotation), "text")


def absolute(path: Any) -> Any:
    """So that a stored config means the same from any folder."""
    if isinstance(path, list):
        return [absolute(item) for item in path]
    if not path or re.match(r"\w+://", path):
        return without_credentials(path)
    is_pattern = glob.has_magic(path) and not user_path(path).exists()
    return str(Path(glob.escape(str(Path.cwd())), user_path(path)) if is_pattern else user_path(path).absolute())
