"""Copying a function of the running script or notebook as a plug-in, which other processes can run and a run can keep.

If possible, the plug-in has the source of the function and of all that it names. Otherwise it holds a pickle.
"""

import ast
import builtins
import dis
import hashlib
import inspect
import linecache
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from lm.errors import UserError
from lm.plugins.decorators import source_lines
from lm.plugins.loading import loaded, plain_names
from lm.plugins.snapshot import Code, Module, is_standard, read_file, with_helpers
from lm.source import digest

# These instructions depend on whether a statement is in a cell, a file or a function, so comparisons ignore that.
SCOPING = "PUSH_NULL", "RESUME", "NOP", "COPY_FREE_VARS", "MAKE_CELL", "EXTENDED_ARG"
ALIKE = {"LOAD_DEREF": "LOAD_GLOBAL", "LOAD_METHOD": "LOAD_ATTR"}
Origin = tuple[str, int]  # a file and a line


def capture(live: Any, kind: str | None) -> Code:
    """Copy a live function or class as a plug-in. `kind` is the decorator that it has."""
    name = live.__name__
    behaviour, modules = _behaviour(live)
    for attempt in _from_its_file, _from_its_source:
        with suppress(Exception):  # If this way of copying fails for any reason, the next one may work.
            code = attempt(live)
            package = loaded(code)
            copy = package.declared[kind, name] if kind else getattr(package.module, name)
            if _behaviour(copy)[0] == behaviour:
                return code
    try:
        payload = cloudpickle.dumps(live)
    except Exception as error:
        raise UserError(
            f"{name} uses something that cannot be copied ({error}). Put it in a file, and add plugins=FILE."
        ) from error
    imports = "\n".join(f"import {module}" for module in sorted({"lm", "pickle", *modules}))
    declare = f"lm.{kind}" if kind else ""
    text = f'''\
"""{name} had no source that could be copied. This copy needs the Python that made it, {sys.version.split()[0]}."""

{imports}

FINGERPRINT = "{digest(behaviour)}"
{name} = {declare}(pickle.loads({payload!r}))
'''
    return with_helpers(Module(name, f"<{name}>", text))


def _from_its_file(live: Any) -> Code:
    if live.__module__ == "__main__" or "<locals>" in live.__qualname__:
        raise LookupError("importing its file would run the whole script, or not define it")
    return read_file(Path(inspect.getfile(live)))


def _from_its_source(live: Any) -> Code:
    """Build a module from the statements that define the function and all that it names, in the order of need."""
    seen = set()
    imports: set[str] = set()
    statements: list[tuple[str, Origin | None]] = []

    def define(name: str, value: Any) -> None:
        if name in seen:
            return
        seen.add(name)
        if _is_own(value, live.__module__):
            text, origin = _source(value)
            visible = dict(_functions(live)[0].__globals__)
            for function in _functions(value):
                visible |= _visible(function)
            for needed in _outer_names(compile(text, name, "exec")):
                if needed in visible:
                    define(needed, visible[needed])
            # `lab.layers.Gain` needs `import lab.layers`, although that statement binds only the name `lab`.
            for path in sys.modules.keys() & map(ast.unparse, ast.walk(ast.parse(text))):
                top, dot, _ = path.partition(".")
                if dot and not is_standard(path) and visible.get(top) is sys.modules[top]:
                    imports.add(f"import {path}")
            statements.append((text, origin))
            if name != value.__name__:
                statements.append((f"{name} = {value.__name__}\n", None))
        elif isinstance(value, ModuleType) or callable(value):
            start = f"from {value.__module__} " if callable(value) else ""
            alias = f" as {name}" if name != value.__name__ else ""
            imports.add(f"{start}import {value.__name__}{alias}")
        else:
            statements.append((f"{name} = {ast.literal_eval(repr(value))!r}\n", None))

    define(live.__name__, live)
    text = "\n".join(sorted(imports)) + "\n"
    excerpts = []
    for statement, origin in statements:
        text += "\n\n"
        if origin:
            excerpts.append((text.count("\n") + 1, *origin))
        text += statement
    return with_helpers(Module(live.__name__, f"<{live.__name__} {digest(text)}>", text, tuple(excerpts)))


def _is_own(value: Any, home: str) -> bool:
    """Whether it was defined beside the idea, and not in a module from which it can be imported."""
    if not isinstance(value, FunctionType | type):
        return False
    is_built_in = value.__module__ == "builtins" and hasattr(builtins, value.__name__)
    return value.__module__ in (home, "__main__", None) and not is_built_in


def _functions(value: Any) -> list[FunctionType]:
    members = vars(value).values() if isinstance(value, type) else [value]
    return [inspect.unwrap(member) for member in map(_unwrapped, members) if isinstance(member, FunctionType)]


def _unwrapped(member: Any) -> Any:
    """Return the function of a property, a class method or a static method, and any other member as it is."""
    return getattr(member, "fget", None) or getattr(member, "__func__", member)


def _visible(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return function.__globals__ | {name: cell.cell_contents for name, cell in cells if name != "__class__"}


def _outer_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not instruction.argval.startswith("__"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _outer_names(instruction.argval)


def _source(value: Any) -> tuple[str, Origin]:
    """inspect.getsource cannot find a class of a notebook's cell, but its methods know where they are."""
    known = [(part.__code__.co_filename, part.__code__.co_firstlineno) for part in _functions(value)]
    has_methods = known and "<string>" not in known[0][0]  # The methods that @dataclass generates have no file.
    anywhere = [] if has_methods else [(file, 0) for file in reversed([*linecache.cache, *source_lines])]
    for file, line in [*known, *anywhere]:
        lines = source_lines.get(file) or linecache.getlines(file)
        text = "".join(lines)
        if value.__name__ not in text:
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == value.__name__:
                first = [*node.decorator_list, node][0].lineno
                last = node.end_lineno or 0
                if not line or first <= line <= last:
                    return textwrap.dedent("".join(lines[first - 1 : last])).rstrip() + "\n", (file, first)
    raise LookupError(f"{value.__name__} has no source")


def _behaviour(live: Any) -> tuple[Any, set[str]]:
    """Return what a live object computes, as its instructions and every value that they name, and the modules it uses.

    A copy is used only if it has the same behaviour as the live object, so stale source is never trained. Runs store
    the digest of this value as a pickled idea's fingerprint, so its form must not change.
    """
    modules = set()
    seen: dict[int, Any] = {}  # It keeps each value alive, so that no id is used twice.

    def describe(value: Any) -> Any:
        if isinstance(value, bool | int | float | complex | str | bytes | None):
            return repr(value)
        if isinstance(value, list | tuple | dict):
            return [type(value).__name__, *map(describe, value.items() if isinstance(value, dict) else value)]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, map(describe, value)))
        if isinstance(value, ModuleType):
            modules.add(value.__name__)
            return plain_names(value.__name__)
        if _is_own(value, live.__module__):
            return value.__name__ if id(value) in seen else definition(value)
        if isinstance(value, staticmethod | classmethod | property):
            return describe(_unwrapped(value))
        if isinstance(value, FunctionType | type) or inspect.isbuiltin(value):
            modules.add(value.__module__)
            return plain_names(f"{value.__module__}.{value.__qualname__}")
        if hasattr(value, "tolist"):
            return [str(getattr(value, "dtype", "")), digest(repr(value.tolist()))]
        if getattr(value, "__dict__", None) and id(value) not in seen:
            seen[id(value)] = value
            return [describe(type(value)), describe(vars(value))]
        with suppress(Exception):
            return hashlib.sha256(cloudpickle.dumps(value)).hexdigest()
        return repr(value)

    def definition(value: Any) -> list[Any]:
        seen[id(value)] = value
        if isinstance(value, type):
            members = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith(("__", "_abc"))}
            return describe([value.__name__, value.__bases__, members])
        visible = _visible(value)
        code = value.__code__
        named = {name: visible[name] for name in sorted({*_outer_names(code), *code.co_freevars} & visible.keys())}
        return [instructions(code), describe([value.__defaults__, value.__kwdefaults__, named])]

    def instructions(code: CodeType) -> list[Any]:
        parts: list[Any] = []
        for step in dis.get_instructions(code):
            if step.is_jump_target:
                parts.append("target")
            if isinstance(step.argval, CodeType):
                parts.append(instructions(step.argval))
            elif step.opname not in SCOPING:
                jumps = step.opcode in dis.hasjrel
                parts.append([ALIKE.get(step.opname, step.opname), None if jumps else describe(step.argval)])
        return parts

    return describe(live), modules & sys.modules.keys()
