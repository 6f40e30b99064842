"""The one name of an arm, from a command's overrides to the report."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Annotated, Any

from lm.keys import as_typed, hashable, is_option_of, owner

ARM = "arm"  # the axis that named arms form


class ArmId(dict[str, Any]):
    """An arm's level on each axis but the seed, in any order. It is never changed, so it can be a key."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic import AfterValidator

        return handler(Annotated[dict[str, Any], AfterValidator(cls)])

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self._items)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ArmId):
            return isinstance(other, dict) and self == ArmId(other)
        return self._items == other._items

    def __ne__(self, other: object) -> bool:
        return not self == other

    @cached_property
    def _items(self) -> frozenset[tuple[str, Any]]:
        return frozenset((axis, hashable(level)) for axis, level in self.items())

    def at(self, levels: Mapping[str, Any]) -> "ArmId":
        return ArmId({**self, **levels})

    def without(self, *axes: str | None) -> "ArmId":
        return ArmId({axis: level for axis, level in self.items() if axis not in axes})

    @property
    def label(self) -> str:
        """A short name, such as "wide lr=0.01". A key loses its section where that leaves no doubt."""
        last_names = [axis.rpartition(".")[2] for axis in self]
        parts = []
        for (axis, level), last in zip(self.items(), last_names, strict=True):
            if is_option_of(axis, "ideas", "callbacks") and self.get(owner(axis)) is False:
                continue
            name = last if last_names.count(last) == 1 else axis
            parts.append(as_typed(level) if axis == ARM else f"{name}={as_typed(level)}")
        return " ".join(parts)


def distinct(levels: Iterable[Any]) -> list[Any]:
    """List the levels once each, in the order in which they first come. A level may be a list."""
    return list({hashable(level): level for level in levels}.values())


def axes_of(arms: list[ArmId]) -> dict[str, list[Any]]:
    """List the levels of each axis, starting with the baseline's."""
    return {axis: distinct(arm[axis] for arm in arms) for axis in arms[0]}
