"""Chat formats have several names for the same speakers."""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

USER = "user"
ASSISTANT = "assistant"
SYSTEM = "system"
TOOL = "tool"
SOMEONE = "someone"  # a log's rare speakers, and those whose name is lost
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff\ufe0f]")
_USUAL = {"human": USER, "gpt": ASSISTANT} | {name: name for name in (USER, ASSISTANT, SYSTEM, TOOL)}


class Speakers(NamedTuple):
    """The speakers of the text that a model was last trained on."""

    present: Sequence[str] = ()  # none if that is not known
    masked: Sequence[str] = ()  # it was not taught to write their turns
    is_ranked: bool = True  # `present` starts with the one who has the most trained text


ANYONE = Speakers(is_ranked=False)


@functools.lru_cache(1024)
def plain_speaker(name: str) -> str:
    """Normalize a name to one Unicode form and single spaces, without the invisible marks that phones add."""
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFKC", name)).split())


def usual_name(role: str) -> str:
    """Give user for human, assistant for gpt, and so on."""
    return _USUAL.get(role.lower(), role)


def name_among(role: str, known: Collection[str]) -> str:
    """Find what `known` calls this speaker, such as gpt for assistant. An unknown name stays as it is."""
    if role in known:
        return role
    wanted = usual_name(plain_speaker(role))
    return next((name for name in known if usual_name(plain_speaker(name)) == wanted), role)


def merged_names(roles: Iterable[str]) -> dict[str, str]:
    """Find the roles to rename, so that each speaker has one name. A text with consistent names needs none."""
    usual = {role: usual_name(role) for role in roles}
    is_mixed = len(set(usual.values())) < len(usual)
    return {role: name for role, name in usual.items() if is_mixed and role != name}
