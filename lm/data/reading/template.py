"""`data.template`: joins several fields of a record into one text or one chat."""

import re
from collections.abc import Callable

from lm.errors import require

_PIECE = re.compile(r"\{\{|\}\}|\\[nt\\]|\{(?P<field>[^{}]+)\}|<\|role:(?P<role>[^|]+)\|>|.", re.DOTALL)
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}


class _Field(str):
    """The name of a field, among the literal pieces of a template."""


class Template:
    """It is read before any value goes in, so a value that spells a field or a role stays text."""

    def __init__(self, text: str) -> None:
        def check(holds: object, expected: str) -> None:
            require(holds, "data.template", text, expected)

        self._turns: list[tuple[str | None, list[str]]] = [(None, [])]
        for piece in _PIECE.finditer(text):
            check(piece[0] not in ("{", "}"), "text with fields in braces; write a brace itself as {{ or }}")
            if piece["role"]:
                self._turns.append((piece["role"].strip(), []))
            else:
                literal = _ESCAPES.get(piece[0], piece[0])
                self._turns[-1][1].append(_Field(piece["field"]) if piece["field"] else literal)
        if len(self._turns) > 1:
            check(not self._turns.pop(0)[1], "a chat that starts with a speaker, such as <|role:user|>")
            check(all(role for role, _ in self._turns), "a chat whose speakers have names")
        self.fields = [piece for _, pieces in self._turns for piece in pieces if isinstance(piece, _Field)]
        check(self.fields, r"text with at least one field in braces, such as '{title}\n{body}'")

    def fill(self, value_of: Callable[[str], str]) -> list[tuple[str | None, str]]:
        """The role and text of each turn, without those whose fields are all empty. Plain text has no role."""
        values = {name: value_of(name) for name in self.fields}
        if not any(value.strip() for value in values.values()):
            return []
        turns = []
        for role, pieces in self._turns:
            own = [values[piece] for piece in pieces if isinstance(piece, _Field)]
            if any(own) or (pieces and not own):
                turns.append((role, "".join(values[p] if isinstance(p, _Field) else p for p in pieces)))
        return turns
