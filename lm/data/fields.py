"""The fields of a record, which remember whether they were used."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lm.data.formats import BadRecord


def plain_name(name: object) -> str:
    """Case and padding do not count."""
    return str(name).strip().lower()


class Fields:
    def __init__(self, record: dict[str, Any], prefix: str = "") -> None:
        self.record, self.prefix = record, prefix
        self._spellings = _spellings(tuple(record))
        self._used: set[str] = set()
        self._inner: dict[int, Fields] = {}

    def present(self, wanted: Iterable[str]) -> list[str]:
        """The record's own spellings of those of the plain names that it has."""
        return [name for plain in wanted if plain in self._spellings for name in self._spellings[plain]]

    def filled(self, wanted: Iterable[str]) -> list[str]:
        """A table has every column in every row, so an empty field is as good as none."""
        return [name for name in self.present(wanted) if self.record[name] not in (None, "", [], {})]

    def use(self, name: str) -> Any:
        self._used.add(name)
        return self.record[name]

    def take(self, wanted: Iterable[str]) -> Any:
        """The first that is filled and not used yet, or None."""
        return next((self.use(name) for name in self.filled(wanted) if name not in self._used), None)

    def inner(self, name: str, value: dict[str, Any]) -> "Fields":
        """Those of an object in the field `name`."""
        if id(value) not in self._inner:
            self._inner[id(value)] = Fields(value, f"{self.prefix}{name}.")
        return self._inner[id(value)]

    def follow(self, dotted: str) -> Iterator[Any]:
        """What a dotted name leads to; through a list, that is one value for each item."""
        first, _, rest = (dotted, "", "") if self.present([plain_name(dotted)]) else dotted.partition(".")
        if not (names := self.present([plain_name(first)])):
            raise NoSuchField(f"there is no field {first!r}")
        name = first if first in names else names[0]
        return self._descend(name, self.use(name), rest)

    def _descend(self, name: str, value: Any, rest: str) -> Iterator[Any]:
        if not rest or value is None:
            yield value
        elif isinstance(value, list):
            for item in value:
                yield from self._descend(name, item, rest)
        elif isinstance(value, dict):
            yield from self.inner(name, value).follow(rest)
        else:
            raise NoSuchField(f"there is no field {rest.partition('.')[0]!r}")

    def unused(self) -> Iterator[tuple[str, Any]]:
        """By dotted name."""
        yield from ((f"{self.prefix}{name}", value) for name, value in self.record.items() if name not in self._used)
        for inner in self._inner.values():
            yield from inner.unused()


class NoSuchField(BadRecord):
    """Whoever has the whole record adds the cure."""


@functools.lru_cache(256)
def _spellings(names: Sequence[str]) -> dict[str, list[str]]:
    """By plain name, with the plain spelling first."""
    spellings: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: name != plain_name(name)):
        spellings.setdefault(plain_name(name), []).append(name)
    return spellings
