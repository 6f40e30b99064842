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
    """An option is one keyword argument of an idea, an optimizer or a schedule."""

    name: str
    kind: Any
    default: Any = REQUIRED

    def __str__(self) -> str:
        return f"{self.name} (required)" if self.default is REQUIRED else f"{self.name}={as_typed(self.default)}"

    def stored(self, value: Any, key: str) -> Any:
        """The value as a config holds it."""
        try:
            return _convert(value, self.kind)
        except ValueError:
            fraction = self.kind is int and isinstance(value, float)
            hint = f" For fractions, declare it as `{self.name}: float`." if fraction else ""
            raise UserError(
                f"{key}={as_typed(value)} is not valid: it must be {describe_type(self.kind)}.{hint}"
            ) from None

    def passed(self, value: Any) -> Any:
        """The value as the function gets it, since a config has lists only."""
        wants_tuple = isinstance(self.default, tuple) or (typing.get_origin(self.kind) or self.kind) is tuple
        return tuple(value) if wants_tuple and isinstance(value, list) else value


def read_options(function: Callable[..., Any], skip: int) -> dict[str, Option]:
    """The arguments after the first `skip`. One with a default that no config could hold is no option."""
    return {
        name: Option(name, _kind(parameter, inspect.unwrap(function).__globals__), parameter.default)
        for name, parameter in list(inspect.signature(function).parameters.items())[skip:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and (parameter.default is REQUIRED or _is_plain(parameter.default))
    }


def bind(options: Mapping[str, Option], given: Mapping[str, Any], prefix: str, takes_any: bool) -> dict[str, Any]:
    """Every option's value, in a fixed order. `prefix` makes a key of an option's name."""
    extra = {name: Option(name, Any) for name in sorted(given) if name not in options}
    if extra and not takes_any:
        name = next(iter(extra))
        similar = difflib.get_close_matches(name, options, n=1)
        known = f"The options are {', '.join(options)}." if options else "Add it to the function as an argument."
        hint = f"Did you mean {prefix}{similar[0]}?" if similar else known
        raise UserError(f"There is no key '{prefix}{name}'. {hint}")
    bound = {}
    for name, option in {**options, **extra}.items():
        if name not in given and option.default is REQUIRED:
            raise UserError(f"{prefix}{name} has no default. Set it, or give the argument a default.")
        bound[name] = option.stored(given.get(name, option.default), prefix + name)
    return bound


def _kind(parameter: inspect.Parameter, names: dict[str, Any]) -> Any:
    """Return an argument's type, by its annotation or else its default. `names` are those that its function sees."""
    kind, default = parameter.annotation, parameter.default
    if kind is not parameter.empty:
        with suppress(Exception):  # It may name what only a type checker imports.
            kind = typing.get_type_hints(types.SimpleNamespace(__annotations__={"kind": kind}), names)["kind"]
            return typing.Optional[kind] if default is None else kind  # noqa: UP045 - `|` takes only types
    return Any if default is None or default is REQUIRED else type(default)


def _items(value: Any) -> list[Any]:
    """A value, or the items of a list at any depth."""
    return [item for part in value for item in _items(part)] if isinstance(value, list | tuple) else [value]


def _is_plain(value: Any) -> bool:
    return all(type(item) in PLAIN_TYPES for item in _items(value))


def _convert(value: Any, kind: Any) -> Any:
    try:
        adapter = TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True))
    except PydanticSchemaGenerationError:  # No config could hold an instance of that class.
        adapter = TypeAdapter(Any)
    converted = to_jsonable_python(adapter.validate_python(value))
    for old, new in zip(_items(value), _items(converted), strict=True):
        is_nan = isinstance(new, float) and math.isnan(new)
        # pydantic would take true for 1, and 1 for true.
        if is_nan or not _is_plain(old) or isinstance(old, bool) != isinstance(new, bool):
            raise ValueError
    return converted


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
    def override(self) -> str:
        """The override that turns it on."""
        return "=".join(map(as_typed, self.setting))

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    @property
    def options(self) -> dict[str, Option]:
        leading = LEADING_ARGUMENTS[self.kind]
        if len(self._parameters) < len(leading):
            raise UserError(f"The {self.kind} {self.name} lacks an argument. Write {self.name}({', '.join(leading)}).")
        return read_options(self.function, skip=len(leading))

    @property
    def unread_options(self) -> set[str]:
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
        """Every option's value, as a config holds it."""
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters)
        options = self.options
        prefix = f"ideas.{self.name}." if self.kind == "idea" else "optim."
        bound = bind(options, given, prefix, takes_any)
        for name in self.unread_options & given.keys():
            if options[name].passed(bound[name]) != options[name].default:
                warn_once(f"{prefix}{name} does nothing: {self.name} never reads that argument.")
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
        """Every idea, and the user's optimizers and schedules."""
        ideas = map(self.idea, sorted({*self.names("idea"), *built_in_ideas()}))
        return [*ideas, *self.all_own("optimizer"), *self.all_own("schedule")]

    def all_own(self, kind: str) -> list[Definition]:
        return [own for name in self.names(kind) if (own := self.own(kind, name))]

    def idea(self, name: str) -> Definition:
        return self.find("idea", name) or built_in_idea(name)

    def own(self, kind: str, name: str) -> Definition | None:
        """The user's definition, if any. A plug-in that the command names comes before the running script."""
        key = kind, name
        if key not in self._own and name in declared(kind):
            self._own[key] = Definition(kind, name, capture(declared(kind)[name], kind))
        return self._own.get(key)

    def target(self, path: str) -> Definition | None:
        """What a `_target_` names, if it is the user's code and not a library's."""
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
        """The names of the user's own definitions of that kind."""
        return sorted({*declared(kind), *(name for its_kind, name in self._own if its_kind == kind)})

    def find(self, kind: str, name: str) -> Definition | None:
        """The user's definition of that name, or None for a built-in one. Any other name is refused."""
        own = self.own(kind, name)
        built_in = {"optimizer": BUILT_IN_OPTIMIZERS, "schedule": BUILT_IN_SCHEDULES}.get(kind) or built_in_ideas()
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
