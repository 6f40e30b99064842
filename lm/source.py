"""Fingerprints of code, which comments, docstrings and layout do not change."""

import ast
import hashlib
import json
import re
from pathlib import Path

PACKAGE = Path(__file__).parent
PROSE = re.compile(r"[a-z]{3} \w|\w [a-z]{3}")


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
    """Whether it is a message or a `raise`. In lm's own code, neither can change a computed result."""
    if isinstance(node, ast.JoinedStr):
        return any(map(_is_message, node.values))
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str) and bool(PROSE.search(node.value))
    return isinstance(node, ast.Raise)


def _does_nothing(node: object) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def file_of(module: str) -> Path:
    path = PACKAGE.joinpath(*module.split(".")[1:])
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
