"""The ideas, optimizers and schedules that a command can name, and their options, which pydantic checks."""

import difflib
import dis
import functools
import inspect
import math
import operator
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, PydanticSchemaGenerationError, TypeAdapter
from pydantic_core import to_jsonable_python

from lm.console import note_once, warn_once
from lm.errors import UserError
from lm.keys import PLAIN_TYPES, as_typed, describe_type
from lm.plugins.capture import capture
from lm.plugins.decorators import BUILT_IN_OPTIMIZERS, BUILT_IN_SCHEDULES, declared
from lm.plugins.loading import loaded
from lm.plugins.snapshot import Code, read_module, read_plugin, read_source
from lm.privacy import with_credentials
from lm.source import PACKAGE, digest

REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Option:
    """One keyword argument of an idea, an optimizer or a schedule."""

    name: str
    kind: Any
    default: Any = REQUIRED

    def __str__(self) -> str:
        return f"{self.name} (required)" if self.default is REQUIRED else f"{self.name}={as_typed(self.default)}"

    def stored(self, value: Any, key: str) -> Any:
        """Check the value, and return it as a config holds it."""
        try:
            adapter = TypeAdapter(self.kind, config=ConfigDict(coerce_numbers_to_str=True))
        except PydanticSchemaGenerationError:  # No config could hold an instance of that class.
            adapter = TypeAdapter(Any)
        with suppress(ValueError):
            converted = to_jsonable_python(adapter.validate_python(value))
            pairs = zip(_items(value), _items(converted), strict=True)
            # pydantic would accept true for 1, and 1 for true.
            keeps_booleans = all(isinstance(old, bool) == isinstance(new, bool) for old, new in pairs)
            has_nan = any(isinstance(new, float) and math.isnan(new) for new in _items(converted))
            if keeps_booleans and _is_plain(value) and not has_nan:
                return converted
        fraction = self.kind is int and isinstance(value, float)
        hint = f" For fractions, declare it as `{self.name}: float`." if fraction else ""
        raise UserError(f"{key}={as_typed(value)} is not valid: it must be {describe_type(self.kind)}.{hint}")

    def passed(self, value: Any) -> Any:
        """Return the value as the function gets it. A config stores a tuple as a list."""
        wants_tuple = isinstance(self.default, tuple) or (typing.get_origin(self.kind) or self.kind) is tuple
        return tuple(value) if wants_tuple and isinstance(value, list) else value


def _items(value: Any) -> list[Any]:
    """Return the items of a list at any depth. Any other value is its own only item."""
    return [item for part in value for item in _items(part)] if isinstance(value, list | tuple) else [value]


def _is_plain(value: Any) -> bool:
    return all(type(item) in PLAIN_TYPES for item in _items(value))


LIBRARY = PACKAGE / "ideas" / "library"
LEADING_ARGUMENTS = {"idea": ("model",), "optimizer": ("model", "lr"), "schedule": ("progress",)}


@dataclass(frozen=True)
class Definition:
    """A function or class of the user's, together with its source code. It is plain data, so it can be pickled."""

    kind: str  # This is idea, optimizer, schedule or metric, or else target for what a `_target_` names.
    name: str
    code: Code
    plugin: str | None = None  # It came from this entry of `plugins`.
    built_in: bool = False

    @property
    def function(self) -> Callable[..., Any]:
        package = loaded(self.code)
        if self.kind == "target":
            return operator.attrgetter(self.name)(package.module)
        return package.declared[self.kind, self.name]

    @property
    def pickled(self) -> str | None:
        """The fingerprint of a pickled copy, or None if the source itself could be copied."""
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
    def override(self) -> str:
        """The override that turns it on."""
        return "=".join(map(as_typed, self.setting))

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    @property
    def options(self) -> dict[str, Option]:
        """The arguments that a config can set. One whose default no config could hold is left out."""
        leading = LEADING_ARGUMENTS[self.kind]
        if len(self._parameters) < len(leading):
            raise UserError(f"The {self.kind} {self.name} lacks an argument. Write {self.name}({', '.join(leading)}).")
        options = {}
        for parameter in self._parameters[len(leading) :]:
            default = parameter.default
            by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if not by_name or not (default is REQUIRED or _is_plain(default)):
                continue
            kind: Any = Any if default is None or default is REQUIRED else type(default)
            if parameter.annotation is not parameter.empty:
                with suppress(Exception):  # The annotation may name something that only a type checker imports.
                    annotated = types.SimpleNamespace(__annotations__={"kind": parameter.annotation})
                    kind = typing.get_type_hints(annotated, inspect.unwrap(self.function).__globals__)["kind"]
                    kind = typing.Optional[kind] if default is None else kind  # noqa: UP045 - `|` takes only types.
            options[parameter.name] = Option(parameter.name, kind, default)
        return options

    @property
    def unread_options(self) -> set[str]:
        """The options that the function never uses."""
        code = inspect.unwrap(self.function).__code__
        if {"locals", "vars", "eval"} & {*code.co_names}:
            return set()
        # Newer versions of Python can load two names in one instruction.
        loads = [step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname]
        return {*code.co_varnames}.intersection(self.options).difference(_items(loads), code.co_cellvars)

    @property
    def default_lr(self) -> float | None:
        """An optimizer's default for its second argument."""
        default = self._parameters[1].default if len(self._parameters) > 1 else None
        return float(default) if isinstance(default, int | float) else None

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    def bind(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return every option's value as a config holds it, in a fixed order."""
        options = self.options
        prefix = f"ideas.{self.name}." if self.kind == "idea" else "optim."
        for name in sorted(given.keys() - options):
            if not any(p.kind is p.VAR_KEYWORD for p in self._parameters):
                hint = f"The options are {', '.join(options)}." if options else "Add it to the function as an argument."
                if similar := difflib.get_close_matches(name, options, n=1):
                    hint = f"Did you mean {prefix}{similar[0]}?"
                raise UserError(f"There is no key '{prefix}{name}'. {hint}")
            options[name] = Option(name, Any)
        bound = {}
        for name, option in options.items():
            if (value := given.get(name, option.default)) is REQUIRED:
                raise UserError(f"{prefix}{name} has no default. Set it, or give the argument a default.")
            bound[name] = option.stored(value, prefix + name)
        for name in self.unread_options & given.keys():
            if options[name].passed(bound[name]) != options[name].default:
                warn_once(f"{prefix}{name} does nothing, since {self.name} never reads that argument.")
        return bound

    def with_options(self, values: Mapping[str, Any]) -> Callable[..., Any]:
        options = self.options
        passed = {name: options[name].passed(value) if name in options else value for name, value in values.items()}
        return functools.partial(self.function, **with_credentials(passed))


class Catalog:
    """A catalog finds ideas, optimizers, schedules and targets by name. Making one runs the plug-ins."""

    def __init__(self, plugins: Sequence[str | Path] = ()) -> None:
        self.plugins = {str(plugin): read_plugin(plugin) for plugin in plugins}
        self._own: dict[tuple[str, str], Definition] = {}
        for plugin, code in self.plugins.items():
            for kind, name in loaded(code).declared:
                new = Definition(kind, name, code, plugin)
                if (old := self._own.setdefault((kind, name), new)).fingerprint != new.fingerprint:
                    raise UserError(f"{old.plugin} and {plugin} both define the {kind} {name}. Rename one of them.")

    def listed(self) -> list[Definition]:
        """Return every idea, and the user's optimizers and schedules."""
        ideas = map(self.idea, sorted({*self.names("idea"), *built_in_ideas()}))
        return [*ideas, *self.all_own("optimizer"), *self.all_own("schedule")]

    def all_own(self, kind: str) -> list[Definition]:
        return [own for name in self.names(kind) if (own := self.own(kind, name))]

    def idea(self, name: str) -> Definition:
        return self.find("idea", name) or built_in_idea(name)

    def own(self, kind: str, name: str) -> Definition | None:
        """Return the user's definition, if any. One in a plug-in beats one in the running script."""
        key = kind, name
        if key not in self._own and name in declared(kind):
            self._own[key] = Definition(kind, name, capture(declared(kind)[name], kind))
        return self._own.get(key)

    def target(self, path: str) -> Definition | None:
        """Return what a `_target_` names, if it is the user's code and not a library's."""
        parts = path.replace(":", ".").split(".")
        if parts[:-1] == ["__main__"] and (live := getattr(sys.modules["__main__"], parts[1], None)):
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
        """Return the names of the user's own definitions of that kind."""
        return sorted({*declared(kind), *(name for its_kind, name in self._own if its_kind == kind)})

    def find(self, kind: str, name: str) -> Definition | None:
        """Return the user's definition of that name, or None for a built-in one. Any other name is refused."""
        own = self.own(kind, name)
        built_in = {"optimizer": BUILT_IN_OPTIMIZERS, "schedule": BUILT_IN_SCHEDULES}.get(kind) or built_in_ideas()
        if own and name in built_in:
            note_once(f"Your {kind} {name} is used in place of the built-in one.")
        if own and own.plugin and name in declared(kind):
            note_once(f"The {kind} {name} of {own.plugin} is used in place of the one in this script or notebook.")
        if own or name in built_in:
            return own
        known = [*self.names(kind), *built_in]
        undecorated = [plugin for plugin, code in self.plugins.items() if hasattr(loaded(code).module, name)]
        if undecorated:
            hint = f"Put @lm.{kind} on that function in {undecorated[0]}."
        elif similar := difflib.get_close_matches(name, known, n=1, cutoff=0.75):
            hint = f"Did you mean {similar[0]}? To use your own, add plugins=FILE."
        else:
            hint = f"Choose one of {', '.join(known)}. To use your own, add plugins=FILE."
        raise UserError(f"There is no {kind} '{name}'. {hint}")


def built_in_ideas() -> list[str]:
    return sorted(file.stem for file in LIBRARY.glob("[!_]*.py"))


def built_in_idea(name: str) -> Definition:
    if name not in built_in_ideas():
        raise UserError(f"This lm has no built-in idea '{name}'. Upgrade lm.")
    return Definition("idea", name, Code(read_source(name, LIBRARY / f"{name}.py")), built_in=True)
