"""Fingerprints of code, which comments, docstrings and layout do not change."""

import ast
import functools
import hashlib
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path

PACKAGE = Path(__file__).parent
PROSE = re.compile(r"[a-z]{3} \w|\w [a-z]{3}")

Line = tuple[Path, int]


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def code_digest(*paths: str, with_messages: bool = True) -> str:
    """Return the fingerprint of these files and folders of lm. A path that does not exist is an error."""
    files = []
    for path in map(PACKAGE.joinpath, paths):
        files += sorted(path.rglob("[a-z_]*.py")) if path.is_dir() else [path]
    return digest([outline(ast.parse(file.read_bytes()), with_messages) for file in files])


def outline(node: object, with_messages: bool = True) -> object:
    """Return a syntax tree as plain data. Unlike `ast.dump`, it is the same under every version of Python."""
    if not with_messages and _is_message(node):
        return "message"
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AST):
        parts = {name: outline(value, with_messages) for name, value in ast.iter_fields(node)}
        return [type(node).__name__, {name: part for name, part in parts.items() if part not in (None, [])}]
    if isinstance(node, list):
        return [outline(item, with_messages) for item in node if not _does_nothing(item)]
    return node


def _is_message(node: object) -> bool:
    """Whether it is a sentence for the user or an error, neither of which computes anything in lm's own code."""
    if isinstance(node, ast.JoinedStr):
        return any(map(_is_message, node.values))
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str) and bool(PROSE.search(node.value))
    return isinstance(node, ast.Raise)


def _does_nothing(node: object) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def code_behind(roots: Collection[str], stops: Collection[str] = (), with_messages: bool = True) -> str:
    """Of the definitions in lm that `roots` can reach, wherever their files lie."""
    reached = reachable(roots, stops)
    return digest(sorted(json.dumps([outline(node, with_messages), libraries]) for node, libraries in reached.values()))


def reachable(roots: Collection[str], stops: Collection[str]) -> dict[Line, tuple[ast.stmt, list[str]]]:
    """Each statement, with what it uses of other libraries. A root is MODULE.NAME, and a stop a bare NAME."""
    read = functools.cache(_Module)
    reached: dict[Line, tuple[ast.stmt, list[str]]] = {}
    waiting = list(roots)
    seen = set(roots)
    while waiting:
        module_name, _, name = waiting.pop().rpartition(".")
        module = read(module_name)
        wanted = [module.imports[name]] if name in module.imports else []
        statements = [] if name in stops else [*module.definitions.get(name, ()), *module.actions]
        for node in statements:
            if (module.file, node.lineno) not in reached:
                named = module.named_in(node)
                libraries = sorted(name for name in named if not name.startswith("lm."))
                reached[module.file, node.lineno] = node, libraries
                wanted += named.difference(libraries)
        waiting += set(wanted) - seen
        seen.update(wanted)
    return reached


class _Module:
    def __init__(self, name: str) -> None:
        self.name = name
        self.file = file_of(name)
        tree = ast.parse(self.file.read_bytes())
        self.imports = {bound: origin for node in _statements(tree) for bound, origin in bindings(node)}
        self.definitions: dict[str, list[ast.stmt]] = {}
        self.actions: list[ast.stmt] = []  # they run on import, and define nothing
        for node in tree.body:
            for defined in _defined_by(node):
                self.definitions.setdefault(defined, []).append(node)
            if isinstance(node, ast.Expr) and not _does_nothing(node):
                self.actions.append(node)

    def named_in(self, statement: ast.stmt) -> set[str]:
        """By their full names. What goes into an error message computes nothing."""
        named = set()
        waiting: list[ast.AST] = [statement]
        while waiting:
            match node := waiting.pop():
                case ast.Raise():
                    continue
                case ast.Attribute(ast.Name(name), attribute) if _is_module(self.imports.get(name, "")):
                    named.add(f"{self.imports[name]}.{attribute}")
                    continue
                case ast.Name(name) | ast.Constant(str(name)) if name in self.definitions:  # an annotation may be text
                    named.add(f"{self.name}.{name}")
                case ast.Name(name) | ast.Constant(str(name)) if name in self.imports:
                    named.add(self.imports[name])
            waiting += ast.iter_child_nodes(node)
        return named


def bindings(node: ast.AST) -> list[tuple[str, str]]:
    """Each name that an import binds, and to what: `from torch import nn` is `import torch.nn as nn`."""
    if isinstance(node, ast.ImportFrom):
        return [(alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names]
    if not isinstance(node, ast.Import):
        return []
    tops = [alias.name.partition(".")[0] for alias in node.names]
    return [(a.asname, a.name) if a.asname else (top, top) for a, top in zip(node.names, tops, strict=True)]


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """At any depth. `ast.walk` would also visit every expression."""
    for block in "body", "orelse", "handlers", "finalbody", "cases":
        for statement in getattr(node, block, ()):
            yield statement
            yield from _statements(statement)


def _defined_by(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}


def file_of(module: str) -> Path:
    path = PACKAGE.joinpath(*module.split(".")[1:])
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@functools.cache
def _is_module(name: str) -> bool:
    return name.startswith("lm.") and name.islower() and file_of(name).is_file()
