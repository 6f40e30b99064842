"""Tokens' bytes in, text that is safe to show out."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back half a character, and whatever may yet turn out to be a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.stopped = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, piece: bytes) -> str:
        text = self._held + self._decoder.decode(piece)
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        cut = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self.stops)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        """The text still held. A character that the token limit cut in half is left out."""
        return self._held
