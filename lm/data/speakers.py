"""Chat formats have several names for the same speakers."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

USER = "user"
ASSISTANT = "assistant"
SYSTEM = "system"
TOOL = "tool"
_USUAL = {"human": USER, "gpt": ASSISTANT} | {name: name for name in (USER, ASSISTANT, SYSTEM, TOOL)}


class Cast(NamedTuple):
    """The speakers of the text that a model was last trained on."""

    present: Sequence[str] = ()  # none if that is not known
    masked: Sequence[str] = ()  # it was not taught to write their turns


ANYONE = Cast()


def usual_name(role: str) -> str:
    return _USUAL.get(role.lower(), role)


def name_among(role: str, known: Collection[str]) -> str:
    """What `known` calls this speaker, such as gpt for assistant. A stranger keeps their name."""
    return role if role in known else next((name for name in known if usual_name(name) == usual_name(role)), role)


def merged_names(roles: Iterable[str]) -> dict[str, str]:
    """The roles to rename so that each speaker has one name. A text that keeps to one naming is left as it is."""
    usual = {role: usual_name(role) for role in roles}
    is_mixed = len(set(usual.values())) < len(usual)
    return {role: name for role, name in usual.items() if is_mixed and role != name}
