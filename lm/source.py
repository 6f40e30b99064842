"""Fingerprints of code, which comments, docstrings and layout do not change."""

import ast
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

PACKAGE = Path(__file__).parent


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def outline(node: object) -> object:
    """A syntax tree as plain data. Unlike `ast.dump`, it is the same under every version of Python."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AST):
        parts = {name: outline(value) for name, value in ast.iter_fields(node)}
        return [type(node).__name__, {name: part for name, part in parts.items() if part not in (None, [])}]
    if isinstance(node, list):
        return [outline(item) for item in node if not _does_nothing(item)]
    return node


def _does_nothing(node: object) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def package_hash(patterns: Iterable[str]) -> str:
    """Of lm's own files that match."""
    files = sorted({file for pattern in patterns for file in PACKAGE.glob(pattern)})
    return digest([outline(ast.parse(file.read_bytes())) for file in files])
