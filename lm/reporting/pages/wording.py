"""Numbers, lists and tables as plain text."""

from collections.abc import Sequence
from dataclasses import dataclass

from lm.reporting.statistics.t_test import Estimate

NOTHING = "-"
ON_TRAINED = " on the trained tokens"
UNITS = (1e18, "E"), (1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    caption: str = ""
    words: tuple[int, ...] = (0,)  # the columns that hold words, not numbers


def signed(value: float | None) -> str:
    if value is None:
        return NOTHING
    return f"{value:+.4f}" if not 1e-12 < abs(value) < 5e-5 else f"{value:+.0e}"


def fixed(value: float | None, digits: int = 4) -> str:
    return NOTHING if value is None else f"{value:.{digits}f}"


def interval(found: Estimate) -> str:
    return NOTHING if found.low is None else f"{signed(found.low)} to {signed(found.high)}"


def compact(value: float | None) -> str:
    if value is None:
        return NOTHING
    rounded = float(f"{value:.3g}")
    size, suffix = next((unit for unit in UNITS if rounded >= unit[0]), (1, ""))
    return f"{rounded / size:.3g}{suffix}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listing(names: Sequence[str], conjunction: str = "and") -> str:
    if len(names) > 4:
        names = [*names[:3], f"{len(names) - 3} more"]
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
