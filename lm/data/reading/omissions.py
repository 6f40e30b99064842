"""Keeps count of everything in the files that is not trained on, to warn of it."""

import re
from collections import Counter
from typing import Any

from lm.data.reading.sources import File, some

# An unused field gets a warning if it has this share of the text that is read, or this size, but never below a line.
MUCH_SHARE = 0.05
MUCH_BYTES = 100_000
LEAST_BYTES = 100
MOST_FIELDS = 1000  # some files use ids as the names of fields
_DIGIT = re.compile(r"\d")
_LETTER = re.compile(r"[A-Za-z\x80-\U0010ffff]")


class Omissions:
    """Counts what one reading leaves out or changes, for its warnings."""

    file: File  # that is being read

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._sizes: Counter[str] = Counter()
        self._first_place: dict[str, str] = {}
        self._field_sizes: Counter[str] = Counter()
        self._subjects: dict[str, dict[str, None]] = {}

    def warn(self, message: str, about: object) -> None:
        """Give one warning for all its subjects, which take the place of {}."""
        self._subjects.setdefault(message, {})[str(about)] = None

    def count(self, what: str, value: Any = None) -> None:
        """`what` opens the warning, and `value` is the text that it concerns."""
        self._counts[what] += 1
        self._sizes[what] += text_bytes_in(value)
        if what not in self._first_place:
            self._first_place[what] = self.file.place

    def unused(self, field: str, value: Any) -> None:
        if size := text_bytes_in(value):
            has_room = field in self._field_sizes or len(self._field_sizes) < MOST_FIELDS
            self._field_sizes[field if has_room else "other fields"] += size

    def warnings(self, bytes_read: int) -> list[str]:
        warnings = [message.replace("{}", some(list(about))) + "." for message, about in self._subjects.items()]
        for what, count in self._counts.items():
            size = f" ({self._sizes[what]:,} bytes)" if self._sizes[what] else ""
            warnings.append(f"{what}: {count:,}{size}, the first in {self._first_place[what]}.")
        much = max(LEAST_BYTES, min(MUCH_SHARE * bytes_read, MUCH_BYTES))
        if self._field_sizes.total() >= much:
            sizes = self._field_sizes.most_common()
            named = [pair for pair in sizes if pair[1] >= much] or sizes
            warnings.append(
                f"Text in these fields is not trained on: {some([f'{name} ({size:,} bytes)' for name, size in named])}."
                " To include it, join the fields with data.template."
            )
        return warnings


def text_bytes_in(value: Any) -> int:
    """Count the bytes of text in a value. Numbers, ids, dates and the like are not text."""
    if isinstance(value, dict):
        return sum(text_bytes_in(item) for name, item in value.items() if name not in ("role", "from", "type"))
    if isinstance(value, list | tuple):
        return sum(map(text_bytes_in, value))
    if not (isinstance(value, str) and _LETTER.search(value)):
        return 0
    if value.isascii() and " " not in value and (_DIGIT.search(value) or value.lower() in ("true", "false")):
        return 0
    return len(value.encode(errors="replace"))
