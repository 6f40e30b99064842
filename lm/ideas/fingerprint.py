"""The part of a plug-in's file that one idea depends on. When in doubt, a statement counts."""

import ast

from lm.source import outline

Definition = ast.FunctionDef | ast.ClassDef
HARMLESS_DECORATORS = {"idea", "optimizer", "dataclass"}
DYNAMIC_LOOKUPS = {"globals", "vars", "eval", "exec", "modules", "__subclasses__"}


def reachable_outline(tree: ast.Module, symbol: str) -> list[object]:
    """The same wherever the functions stand in the file, and however the imports are spelt."""
    statements = reachable_statements(tree, symbol)
    imports = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
    rest = sorted((node for node in statements if node not in imports), key=lambda node: getattr(node, "name", ""))
    names = {symbol, "*"}.union(*map(_names, rest))
    return [sorted({bound for node in imports for bound in _bindings(node) if bound[0] in names}), outline(rest)]


def reachable_statements(tree: ast.Module, symbol: str) -> list[ast.stmt]:
    """The file without the functions and classes that `symbol` and the other statements never name."""
    body = [node for node in tree.body if not _is_main_guard(node)]
    spare = [node for node in body if isinstance(node, Definition) and _only_defines(node)]
    kept = [node for node in body if node not in spare]
    names = {symbol}.union(*map(_names, kept))
    while needed := [node for node in spare if _is_needed(node, names, kept)]:
        kept, spare = kept + needed, [node for node in spare if node not in needed]
        names = names.union(*map(_names, needed))
    return [node for node in body if node not in spare]


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


def _only_defines(node: Definition) -> bool:
    return all(
        ast.unparse(made).partition("(")[0].split(".")[-1] in HARMLESS_DECORATORS for made in node.decorator_list
    )


def _is_needed(node: Definition, names: set[str], kept: list[ast.stmt]) -> bool:
    # A subclass can enter itself in its base's register.
    registers = {base.name for base in kept if isinstance(base, ast.ClassDef) and "__init_subclass__" in ast.dump(base)}
    bases = {ast.unparse(base) for base in getattr(node, "bases", ())}
    return bool(node.name in names or names & DYNAMIC_LOOKUPS or bases & registers)


def _names(node: ast.stmt) -> set[str]:
    parts = list(ast.walk(node))
    attributes = {part.attr for part in parts if isinstance(part, ast.Attribute)} & {"modules", "__subclasses__"}
    dynamic = attributes if "sys.modules" in ast.unparse(node) else attributes - {"modules"}
    return {part.id for part in parts if isinstance(part, ast.Name)} | dynamic


def _bindings(node: ast.Import | ast.ImportFrom) -> list[tuple[str, str]]:
    """Each name that it binds, and to what: `from torch import nn` is `import torch.nn as nn`."""
    if isinstance(node, ast.ImportFrom):
        return [(alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names]
    tops = [alias.name.partition(".")[0] for alias in node.names]
    return [(a.asname, a.name) if a.asname else (top, top) for a, top in zip(node.names, tops, strict=True)]
