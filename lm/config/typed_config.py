"""From the resolved settings to a typed `Config`. OmegaConf converts the values and interpolates `${...}`."""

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

from lm.config.composing.auto import round_up
from lm.config.composing.starting_model import fine_tuning_rate
from lm.config.keys import DEFAULTS
from lm.config.precedence import Resolved
from lm.data.config import DataConfig
from lm.errors import UserError
from lm.files import user_path
from lm.keys import Kind
from lm.model.config import ModelConfig
from lm.privacy import without_credentials
from lm.schema import PATH_KEYS, Config, is_of
from lm.storage.choosing import one_run


@contextmanager
def explaining() -> Iterator[None]:
    """Turn OmegaConf's errors into one message. A resolver's own message lies buried in their chain."""
    try:
        yield
    except OmegaConfBaseException as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, UserError):
            cause = cause.__context__
        problem = f"{error.full_key} has no usable value ({str(error).splitlines()[0]}). Give it one."
        raise UserError(str(cause or problem)) from error


class Builder:
    """A builder makes the configs of one command, which share what it has learnt about their texts."""

    def __init__(self) -> None:
        self._vocabularies: dict[str, int] = {}
        self._now = datetime.now().astimezone()  # All the runs have one moment, so that they share a folder.

    def build(self, resolved: Resolved) -> Config:
        with explaining():
            merged = OmegaConf.unsafe_merge(pickle.loads(_pickled_defaults()), self.draft(resolved))
            config: Any = OmegaConf.to_object(merged)
        for key in PATH_KEYS:
            section, name = key.split(".")
            path = getattr(getattr(config, section), name)
            if path and is_of(key, Kind.RUN):
                path = str(one_run(path))
            setattr(getattr(config, section), name, absolute(path))
        config.run.root = str(user_path(config.run.root))
        return config

    def data(self, draft: DictConfig) -> DataConfig:
        with explaining():
            data: Any = OmegaConf.to_object(draft.data)
        return replace(data, path=absolute(data.path), val_path=absolute(data.val_path))

    def draft(self, resolved: Resolved) -> DictConfig:
        """A config from which one value can be read, before the others need to be valid together."""
        OmegaConf.register_new_resolver("now", self._now.strftime, replace=True)
        OmegaConf.register_new_resolver("round_up", round_up, replace=True)
        OmegaConf.register_new_resolver("d_ff_matching_ple", self._d_ff_matching_ple, replace=True)
        OmegaConf.register_new_resolver(
            "fine_tuning_rate", lambda *, _root_: fine_tuning_rate(_root_.train.init_from), replace=True
        )
        draft = pickle.loads(_pickled_defaults())
        if any(setting.is_budget for setting in resolved.values()):
            draft.train.steps = None
        for key, setting in resolved.items():
            value = setting.value
            whole = key in DEFAULTS and isinstance(value, float) and value.is_integer()  # so that tokens=2e6 works
            try:
                OmegaConf.update(draft, key, int(value) if whole else value, merge=False)
            except (OmegaConfBaseException, ValueError, TypeError) as error:
                raise UserError(
                    f"{key}={value}{setting.source.where} is not valid: it must be {_expected(key)}."
                ) from error
        return draft

    def _d_ff_matching_ple(self, *, _root_: DictConfig) -> int:
        """`${d_ff_matching_ple:}` is the feed-forward width that adds as many parameters as PLE would."""
        from lm.model.init import weightless_model
        from lm.model.size import parameter_count

        plain = ModelConfig(**{str(key): _root_.model[key] for key in _root_.model if key not in ("d_ff", "ple")})
        vocabulary = self._vocabulary(_root_)

        def added_by(**change: Any) -> int:
            counts = [parameter_count(weightless_model(c, vocabulary)) for c in (replace(plain, **change), plain)]
            return counts[0] - counts[1]

        return plain.ff_width + round(added_by(ple=True) / added_by(d_ff=plain.ff_width + 1))

    def _vocabulary(self, root: DictConfig) -> int:
        """The size that the text gives, which can be smaller than the one asked for."""
        from lm.data.corpus import prepare
        from lm.storage.model_folder import find_model

        if root.train.init_from:
            return find_model(root.train.init_from).vocab_size
        data = self.data(root)
        tokenizer: Any = OmegaConf.to_object(root.tokenizer)
        if (key := repr((data, tokenizer))) not in self._vocabularies:
            self._vocabularies[key] = prepare(data, tokenizer).tokenizer.vocab_size
        return self._vocabularies[key]


@functools.cache
def _pickled_defaults() -> bytes:
    """Unpickling a config is several times as quick as making or copying one."""
    return pickle.dumps(OmegaConf.structured(Config))


def _expected(key: str) -> str:
    """What the key's value must be, for a message."""
    if key not in DEFAULTS:
        return "a number, text, a list or a mapping"
    *section, name = key.split(".")
    annotation = str(type(getattr(Config(), section[0]) if section else Config()).__annotations__[name])
    phrases = {"list": "a list, such as [a,b]", "bool": "true or false", "int": "a whole number", "float": "a number"}
    return next((phrase for kind, phrase in phrases.items() if kind in annotation), "text")


def absolute(path: Any) -> Any:
    """Make a path absolute, so that a stored config means the same from any folder."""
    if isinstance(path, list):
        return [absolute(item) for item in path]
    if not path or re.match(r"\w+://", path):
        return without_credentials(path)
    is_pattern = glob.has_magic(path) and not user_path(path).exists()
    return str(Path(glob.escape(str(Path.cwd())), user_path(path)) if is_pattern else user_path(path).absolute())
