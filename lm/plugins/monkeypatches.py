"""A monkeypatch would either be left behind when a job starts its own process, or train under the baseline's name."""

import inspect
import sys
from pathlib import Path
from types import FunctionType

from lm.errors import UserError
from lm.plugins.blame import is_library

MATHEMATICS = "lm.model.", "lm.ops.", "lm.training.optimizers."


def require_unpatched() -> None:
    for module in [module for name, module in sys.modules.items() if name.startswith(MATHEMATICS)]:
        owners = [
            module,
            *(kind for kind in vars(module).values() if getattr(kind, "__module__", None) == module.__name__),
        ]
        for owner in filter(lambda owner: owner is module or inspect.isclass(owner), owners):
            for name, member in vars(owner).items():
                if place := _users_place(member, generated=name.startswith("__")):
                    raise UserError(
                        f"{owner.__name__}.{name} has been replaced by code in {place}. lm cannot tell such a run from "
                        "the baseline. Write the change as an @lm.idea that edits the model it is given."
                    )


def _users_place(member: object, generated: bool) -> str | None:
    if inspect.isclass(member):
        member = vars(member).get("forward")
    if not isinstance(member, FunctionType):
        return None
    file = member.__code__.co_filename
    if (
        is_library(Path(file)) or file.startswith("<frozen") or (generated and file == "<string>")
    ):  # as dataclasses write
        return None
    return f"{file}, line {member.__code__.co_firstlineno}"
