"""The ideas and optimizers that a command can name: its plug-ins', the running script's, and lm's own."""

import difflib
import functools
import inspect
import operator
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm.console import note_once
from lm.errors import UserError
from lm.keys import as_typed
from lm.plugins.capture import capture
from lm.plugins.decorators import BUILT_IN_OPTIMIZERS, BUILT_IN_SCHEDULES, declared
from lm.plugins.loading import loaded
from lm.plugins.options import Option, bind, read_options, unread_arguments
from lm.plugins.snapshot import Code, read_module, read_plugin, read_source
from lm.privacy import with_credentials
from lm.source import PACKAGE, digest

LIBRARY = PACKAGE / "ideas" / "library"
LEADING_ARGUMENTS = {"idea": ("model",), "optimizer": ("model", "lr"), "schedule": ("progress",)}


@dataclass(frozen=True)
class Definition:
    """A definition is a function or class of the user's, by its code. It is plain data, so it can be pickled."""

    kind: str  # idea, optimizer, schedule, or target for what a `_target_` names
    name: str
    code: Code
    plugin: str | None = None  # the entry of `plugins` that it came from
    built_in: bool = False

    @property
    def function(self) -> Callable[..., Any]:
        package = loaded(self.code)
        if self.kind == "target":
            return operator.attrgetter(self.name)(package.module)
        return package.declared[self.kind, self.name]

    @property
    def pickled(self) -> str | None:
        """The fingerprint that it was given, where its source could not be copied."""
        found = re.search(r'^FINGERPRINT = "(\w+)"\n\w+ = [\w.]*\(pickle\.loads', self.code.main.text, re.MULTILINE)
        return found and found[1]

    @functools.cached_property
    def fingerprint(self) -> str:
        if self.pickled:
            return digest([self.pickled, [module.text for module in self.code.helpers]])
        return self.code.fingerprint(self.name.partition(".")[0])

    @property
    def setting(self) -> tuple[str, str | bool]:
        """The key and the value that turn it on."""
        key = {"optimizer": "optim", "schedule": "optim.schedule"}.get(self.kind)
        return (key, self.name) if key else (f"ideas.{self.name}", True)

    @property
    def word(self) -> str:
        """The override that turns it on."""
        return "=".join(map(as_typed, self.setting))

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    @property
    def options(self) -> dict[str, Option]:
        leading = LEADING_ARGUMENTS[self.kind]
        if len(inspect.signature(self.function).parameters) < len(leading):
            raise UserError(f"The {self.kind} {self.name} lacks an argument. Write {self.name}({', '.join(leading)}).")
        return read_options(self.function, skip=len(leading))

    @property
    def unread_options(self) -> set[str]:
        return unread_arguments(self.function) & self.options.keys()

    @property
    def default_lr(self) -> float | None:
        defaults = [parameter.default for parameter in inspect.signature(self.function).parameters.values()]
        return next((float(default) for default in defaults[1:2] if isinstance(default, int | float)), None)

    def bind(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every option's value, as a config holds it."""
        takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(self.function).parameters.values())
        options = self.options
        prefix = f"ideas.{self.name}." if self.kind == "idea" else "optim."
        bound = bind(options, given, prefix, takes_any)
        for name in self.unread_options & given.keys():
            if options[name].passed(bound[name]) != options[name].default:
                note_once(f"{prefix}{name} does nothing: {self.name} never reads that argument.", "Warning")
        return bound

    def with_options(self, values: Mapping[str, Any]) -> Callable[..., Any]:
        options = self.options
        passed = {name: options[name].passed(value) if name in options else value for name, value in values.items()}
        return functools.partial(self.function, **with_credentials(passed))


class Catalog:
    """A catalog finds ideas, optimizers, schedules and targets by name. Making one runs the plug-ins."""

    def __init__(self, plugins: Sequence[str | Path] = ()) -> None:
        self.plugins = {str(plugin): read_plugin(plugin) for plugin in plugins}
        self._given: dict[tuple[str, str], Definition] = {}
        self._captured: dict[tuple[str, str], Definition] = {}
        for plugin, code in self.plugins.items():
            for kind, name in loaded(code).declared:
                new = Definition(kind, name, code, plugin)
                if (old := self._given.setdefault((kind, name), new)).fingerprint != new.fingerprint:
                    raise UserError(f"{old.plugin} and {plugin} both define the {kind} {name}. Rename one of them.")

    @property
    def ideas(self) -> dict[str, Definition]:
        return {name: self.idea(name) for name in sorted({*self.names("idea"), *built_in_ideas()})}

    @property
    def optimizers(self) -> dict[str, Definition]:
        return {name: own for name in self.names("optimizer") if (own := self.optimizer(name))}

    @property
    def schedules(self) -> dict[str, Definition]:
        return {name: own for name in self.names("schedule") if (own := self.schedule(name))}

    def schedule(self, name: str) -> Definition | None:
        return self._choose("schedule", name, BUILT_IN_SCHEDULES)

    def idea(self, name: str) -> Definition:
        return self._choose("idea", name, built_in_ideas()) or built_in_idea(name)

    def optimizer(self, name: str) -> Definition | None:
        return self._choose("optimizer", name, BUILT_IN_OPTIMIZERS)

    def own(self, kind: str, name: str) -> Definition | None:
        """The user's definition, if any. A plug-in that the command names comes before the running script."""
        key = kind, name
        if key not in self._given and key not in self._captured and name in declared(kind):
            self._captured[key] = Definition(kind, name, capture(declared(kind)[name], kind))
        return self._given.get(key) or self._captured.get(key)

    def target(self, path: str) -> Definition | None:
        """What a `_target_` names, if it is the user's code and not a library's."""
        parts = path.replace(":", ".").split(".")
        if parts[0] == "__main__" and len(parts) == 2 and hasattr(sys.modules["__main__"], parts[1]):
            live = getattr(sys.modules["__main__"], parts[1])
            return Definition("target", live.__name__, capture(live, None))
        if parts[0] == "lm":
            return None
        for end in range(len(parts) - 1, 0, -1):
            module, name = ".".join(parts[:end]), ".".join(parts[end:])
            for plugin, code in self.plugins.items():
                if code.main.name == module:
                    return Definition("target", name, code, plugin)
            if own := read_module(module, installed=False):
                return Definition("target", name, own, own.main.file)
        return None

    def names(self, kind: str) -> list[str]:
        """The names of the user's own definitions of that kind."""
        return sorted({*declared(kind), *(name for its_kind, name in self._given if its_kind == kind)})

    def _choose(self, kind: str, name: str, built_in: Sequence[str]) -> Definition | None:
        """The user's definition of that name, or None for a built-in one. Any other name is refused."""
        own = self.own(kind, name)
        if own and name in built_in:
            note_once(f"Your {kind} {name} is used in place of the built-in one.")
        if own and own.plugin and name in declared(kind):
            note_once(f"The {kind} {name} of {own.plugin} is used in place of the one that was defined here.")
        if own or name in built_in:
            return own
        known = [*self.names(kind), *built_in]
        undecorated = [plugin for plugin, code in self.plugins.items() if hasattr(loaded(code).module, name)]
        if undecorated:
            hint = f"Put @lm.{kind} on that function in {undecorated[0]}."
        elif similar := difflib.get_close_matches(name, known, n=1, cutoff=0.75):
            hint = f"Did you mean {similar[0]}? For one of your own, add plugins=FILE."
        else:
            hint = f"For one of your own, add plugins=FILE. These exist: {', '.join(known)}."
        raise UserError(f"There is no {kind} '{name}'. {hint}")


def built_in_ideas() -> list[str]:
    return sorted(file.stem for file in LIBRARY.glob("[!_]*.py"))


def built_in_idea(name: str) -> Definition:
    if name not in built_in_ideas():
        raise UserError(f"This lm has no built-in idea '{name}'. Upgrade lm.")
    return Definition("idea", name, Code(read_source(name, LIBRARY / f"{name}.py")), built_in=True)
