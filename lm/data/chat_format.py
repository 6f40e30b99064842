"""How a model expects a chat to be written out. It is plain text, where a chat template is code."""

from collections.abc import Sequence
from dataclasses import dataclass

from lm.data.speakers import name_among


@dataclass(frozen=True)
class ChatFormat:
    """Control tokens stand in these texts under their names."""

    opening: str
    starts: dict[str, str]  # of each role's turn
    end_of_turn: str  # one control token
    gap: str = ""  # after it
    around_other_role: Sequence[str] = ("", ":\n")  # before and after the name of a role that is not in `starts`
    default_system: str | None = None  # the system turn of a chat that does not start with one
    trims: bool = False  # the white space around a message

    def start(self, role: str) -> str:
        return self.starts.get(name_among(role, self.starts)) or role.join(self.around_other_role)

    def turn(self, role: str, text: str) -> str:
        return self.start(role) + (text.strip() if self.trims else text) + self.end_of_turn + self.gap

    def preamble(self, first_role: str | None) -> str:
        if self.default_system is None or name_among(first_role or "", self.starts) == "system":
            return self.opening
        return self.opening + self.turn("system", self.default_system)

    def write(self, messages: Sequence[tuple[str, str]], next_role: str | None = None) -> str:
        turns = "".join(self.turn(role, text) for role, text in messages)
        preamble = self.preamble(messages[0][0] if messages else next_role)
        return preamble + turns + ("" if next_role is None else self.start(next_role))
