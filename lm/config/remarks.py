"""What the user is told while a command is read: each thing once, however many jobs it concerns."""

from lm.console import say_aside, warn


class Remarks:
    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn(self, text: str) -> None:
        if text not in self._said:
            warn(text)
        self._said.add(text)

    def note(self, text: str) -> None:
        if text not in self._said:
            say_aside(f"Note: {text}")
        self._said.add(text)
