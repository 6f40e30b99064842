"""What `import lm` means to an idea that travels with an export, where lm may not be installed."""

from typing import Any

from lm.errors import UserError
from lm.model.context import Context
from lm.model.hooks import Batch
from lm.model.mixer import Past
from lm.model.transformer import Transformer as Model

__all__ = ["Batch", "Context", "Model", "Past", "UserError", "idea", "optimizer", "schedule"]
IDEAS: dict[str, Any] = {}


def idea(function: Any) -> Any:
    IDEAS[f"{function.__module__.rpartition('.')[2]}.{function.__name__}"] = function
    return function


def optimizer(function: Any) -> Any:
    return function


schedule = optimizer
