"""The ideas, the optimizer and the `_target_`s that a config names."""

from lm.config.schema import OPTIMIZERS, Config, settings_of
from lm.ideas.catalog import Catalog
from lm.ideas.chosen import Choice, Ideas
from lm.training.job import OwnCode


def find_own_code(config: Config, catalog: Catalog) -> OwnCode:
    ideas = Ideas({name: Choice(catalog.idea(name), options) for name, options in config.ideas.items()}, config.seed)
    definition = catalog.own("optimizer", config.optim.name)
    if not definition and config.optim.name not in OPTIMIZERS:
        catalog.optimizer(config.optim.name)  # says what is missing
    named = {
        key: str(path)
        for key, path in settings_of(config).items()
        if key.endswith("._target_") and key.startswith(("callbacks.", "loggers."))
    }
    targets = {key: own for key, path in named.items() if (own := catalog.target(path))}
    return OwnCode(ideas, Choice(definition, config.optim.options) if definition else None, targets)
