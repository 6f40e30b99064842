"""Numbers, lists and commands as plain text."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from lm.console import one_line
from lm.keys import as_typed
from lm.reporting.findings.effects import Effect
from lm.reporting.statistics.t_test import Estimate

NOTHING = "-"
ON_TRAINED = " on the trained tokens"
UNITS = (1e18, "E"), (1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")


def signed(value: float | None) -> str:
    if value is None:
        return NOTHING
    return f"{value:+.4f}" if not 1e-12 < abs(value) < 5e-5 else f"{value:+.0e}"


def fixed(value: float | None, digits: int = 4) -> str:
    return NOTHING if value is None else f"{value:.{digits}f}"


def p_value(p: float | None) -> str:
    return "<0.001" if p is not None and p < 0.001 else fixed(p, 3)


def interval(found: Estimate) -> str:
    return NOTHING if found.low is None else f"{signed(found.low)} to {signed(found.high)}"


def with_interval(found: Estimate) -> str:
    return signed(found.difference) + ("" if found.low is None else f" ({interval(found)})")


def outcome_and_size(effect: Effect | None) -> str:
    if effect is None:
        return NOTHING
    return f"{effect.outcome}, {with_interval(effect.estimate)}" if effect.estimate.seeds else effect.outcome


def compact(value: float | None) -> str:
    if value is None:
        return NOTHING
    rounded = float(f"{value:.3g}")
    size, suffix = next((unit for unit in UNITS if rounded >= unit[0]), (1, ""))
    return f"{rounded / size:.3g}{suffix}"


def arrows(changes: Mapping[str, tuple[Any, Any]]) -> str:
    return ", ".join(f"{key} {as_typed(old)} → {as_typed(new)}" for key, (old, new) in changes.items())


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listing(names: Sequence[str], conjunction: str = "and") -> str:
    if len(names) > 4:
        names = [*names[:3], f"{len(names) - 3} more"]
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


class Command(str):
    """A command line that is safe to print and to paste. It keeps its words, so that each can be redacted."""

    words: list[str]

    def __new__(cls, words: list[str]) -> "Command":
        command = super().__new__(cls, " ".join(map(_quoted, words)))
        command.words = words
        return command


def _quoted(word: str) -> str:
    """Plain quotes would leave a terminal's escapes live."""
    return shlex.quote(word) if one_line(word) == word else f"$'{''.join(map(_inert, word))}'"


def _inert(char: str) -> str:
    return char if char.isalnum() or char in "/._-=" else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
