"""Showing an exception at the user's own line, and refusing a monkeypatch of lm."""

import inspect
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType
from typing import Any

from lm.errors import UserError
from lm.plugins.snapshot import Module, is_library

MOST_FRAMES = 4
PRIVATE_PACKAGE = "lm_plugin_"  # with a number, the package that a plug-in runs in
MATHEMATICS = "lm.model.", "lm.ops.", "lm.training.optimizers."


class PluginError(UserError):
    """Its message already shows where the user's code failed."""


sources_run: dict[str, Module] = {}  # These are the plug-ins' modules, by file, as they were when they ran.


@contextmanager
def blaming(who: str, hint: str = "", only_own_lines: bool = False) -> Iterator[None]:
    """Report an error at the user's own lines. `hint` is for one that arose in lm or torch instead."""
    try:
        yield
    except PluginError:
        raise
    except (Exception, SystemExit) as error:
        lines = users_lines(error)
        if not lines and (only_own_lines or isinstance(error, UserError)):
            raise
        what = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        where = lines or (f"\n{hint}" if hint else "")
        raise PluginError(f"{who} failed. {plain_names(what)}{where}") from error


def users_lines(error: BaseException) -> str:
    """The part of the traceback that lies in the user's code, to end a message with."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    return "".join(map(_show, frames[-MOST_FRAMES:]))


def plain_names(text: str) -> str:
    """The text with a plug-in's modules called what the user calls them."""
    return re.sub(rf"{PRIVATE_PACKAGE}\d+\.", "", text)


def _is_users(file: str) -> bool:
    generated = (file.startswith("<") and not file.startswith(("<stdin", "<string", "<ipython"))) or "inductor" in file
    return file in sources_run or not (generated or is_library(Path(file)))


def _show(frame: traceback.FrameSummary) -> str:
    file, line, text = frame.filename, frame.lineno or 0, frame.line
    if source := sources_run.get(file):
        text = "".join(source.text.split("\n")[line - 1 : line]).strip()
        if excerpt := max((excerpt for excerpt in source.excerpts if excerpt.line <= line), default=None):
            file, line = excerpt.file, line - excerpt.line + excerpt.original_line
    return f'\n  File "{file}", line {line}, in {frame.name}' + (f"\n    {text}" if text else "")


def require_unpatched() -> None:
    """A monkeypatch would be left behind when a job starts its own process, or train under the baseline's name."""
    for module in [module for name, module in sys.modules.items() if name.startswith(MATHEMATICS)]:
        defined = [kind for kind in vars(module).values() if getattr(kind, "__module__", None) == module.__name__]
        owners: list[Any] = [module, *filter(inspect.isclass, defined)]
        for owner in owners:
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
    by_a_dataclass = generated and file == "<string>"
    if by_a_dataclass or file.startswith("<frozen") or is_library(Path(file)):
        return None
    return f"{file}, line {member.__code__.co_firstlineno}"
