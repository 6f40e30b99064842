"""Numbers, lists and commands as plain text."""

import os
import shlex
from collections.abc import Iterable, Sequence

from lm.console import one_line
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


def outcome_and_size(effect: Effect | None) -> str:
    if effect is None:
        return NOTHING
    found = effect.estimate
    reach = "" if found.low is None else f" ({interval(found)})"
    return f"{effect.outcome}, {signed(found.difference)}{reach}" if found.seeds else effect.outcome


def compact(value: float | None) -> str:
    if value is None:
        return NOTHING
    rounded = float(f"{value:.3g}")
    size, suffix = next((unit for unit in UNITS if rounded >= unit[0]), (1, ""))
    return f"{rounded / size:.3g}{suffix}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listing(names: Sequence[str], conjunction: str = "and") -> str:
    if len(names) > 4:
        names = [*names[:3], f"{len(names) - 3} more"]
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def shell_line(words: Iterable[str]) -> str:
    """A command that is safe to print and to paste. Plain quotes would leave a terminal's escapes live."""
    quoted = [shlex.quote(word) if one_line(word) == word else f"$'{''.join(map(_inert, word))}'" for word in words]
    return " ".join(quoted)


def _inert(char: str) -> str:
    return char if char.isalnum() or char in "/._-=" else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))
