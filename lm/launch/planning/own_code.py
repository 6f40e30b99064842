"""The ideas, the optimizer, the schedule and the `_target_`s that a config names, and the files that they read."""

from collections.abc import Iterator
from pathlib import Path

import torch

from lm.data.tokenizers.base import Tokenizer
from lm.ideas.checks.probe import Probe
from lm.ideas.chosen import Choice, Ideas
from lm.model.init import fresh_model
from lm.plugins.catalog import Catalog
from lm.plugins.loading import files_read
from lm.schema import OPTIMIZERS, Config, settings_of
from lm.training.job import OwnCode

PROBE_TOKENS = 8


def find_own_code(config: Config, catalog: Catalog) -> OwnCode:
    """The ideas are put on seed 0, so that a budget in FLOPs comes to the same steps for every seed."""
    ideas = Ideas({name: Choice(catalog.idea(name), options) for name, options in config.ideas.items()}, seed=0)
    definition = catalog.own("optimizer", config.optim.name)
    if not definition and config.optim.name not in OPTIMIZERS:
        catalog.optimizer(config.optim.name)  # says what is missing
    named = dict([*_targets("callbacks", config.callbacks), *_targets("loggers", config.loggers)])
    targets = {key: own for key, path in named.items() if (own := catalog.target(path))}
    options = dict(config.optim.options)
    schedule = None
    if own := catalog.schedule(config.optim.schedule):
        schedule = Choice(own, {name: options.pop(name) for name in own.options if name in options})
    return OwnCode(ideas, Choice(definition, options) if definition else None, targets, schedule=schedule)


def _targets(key: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield every `_target_`, at any depth. An item of a list is named by its place."""
    if key.endswith("._target_"):
        yield key, str(value)
    elif isinstance(value, dict | list | tuple):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _targets(f"{key}.{name}", item)


def files_of(own: OwnCode, config: Config, tokenizer: Tokenizer) -> dict[Path, str]:
    """Return the digest of each file that the user's code reads when it is tried."""
    codes = [definition.code for definition in own.acting(settings_of(config)).values() if not definition.built_in]
    if not codes:
        return {}

    def run_once() -> None:
        model = own.ideas.applied_to(fresh_model(config.model, tokenizer.vocab_size, tokenizer.eod_id, seed=0))
        probe = Probe(model, min(config.model.context, PROBE_TOKENS))
        probe.read_text()
        probe.batch(0)
        for training in False, True:
            probe.run(probe.ids(0), training)
        if own.optimizer:
            own.optimizer(model, config.optim.lr)
        if own.schedule:
            own.schedule(0.5)

    options = [value for options in (*config.ideas.values(), config.optim.options) for value in options.values()]
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        return files_read(codes, options, run_once)
