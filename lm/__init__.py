"""Train small language models, find out which design choices help, and use the winner."""

import pkgutil
from typing import TYPE_CHECKING, Any

from lm.errors import UserError
from lm.plugins.decorators import idea, metric, optimizer, schedule

if TYPE_CHECKING:
    from lm.api import fit, report, runs, sweep
    from lm.inference.language_model import load
    from lm.model.context import Context
    from lm.model.hooks import Batch
    from lm.model.mixer import Past
    from lm.model.transformer import Transformer as Model

__version__ = "0.4.0"
__all__ = [
    "Batch",
    "Context",
    "Model",
    "Past",
    "UserError",
    "fit",
    "idea",
    "load",
    "metric",
    "optimizer",
    "report",
    "runs",
    "schedule",
    "sweep",
]

# These are imported on first use, so that `import lm` and the commands that need no torch stay quick.
_LAZY = {
    "fit": "lm.api:fit",
    "report": "lm.api:report",
    "runs": "lm.api:runs",
    "sweep": "lm.api:sweep",
    "load": "lm.inference.language_model:load",
    "Batch": "lm.model.hooks:Batch",
    "Past": "lm.model.mixer:Past",
    "Context": "lm.model.context:Context",
    "Model": "lm.model.transformer:Transformer",
}


def __dir__() -> list[str]:
    return [*globals(), *_LAZY]


if not TYPE_CHECKING:  # If a type checker saw __getattr__, it would accept any name.

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'lm' has no attribute '{name}'")
        return pkgutil.resolve_name(_LAZY[name])
