"""Train small language models, find out which design choices help, and use the winner."""

from pathlib import Path
from typing import TYPE_CHECKING

from lm.errors import UserError

if TYPE_CHECKING:
    from lm.inference.language_model import LanguageModel

__version__ = "0.1.0"
__all__ = ["UserError", "load"]


def load(path: str | Path, device: str = "cpu") -> "LanguageModel":
    """Open the model of a run, a model folder or a checkpoint."""
    # Imported here, so that `import lm` and the commands that need no torch stay quick.
    from lm.inference.language_model import LanguageModel
    from lm.runs.model_folder import find_model

    return LanguageModel(*find_model(path).load(device))
