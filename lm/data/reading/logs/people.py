"""Gives each person of a log one name, which is no one else's and does not tell their number or address."""

import hashlib
from collections import Counter
from collections.abc import Iterable

from lm.data.cache import digest
from lm.data.placeholders import with_placeholders

LONGEST_PHONE_NUMBER = 15  # digits; a longer number is an id


class People:
    """`known` has the names that were given before, by program and person, and gains the new ones."""

    def __init__(self, known: dict[str, str], hides_numbers: bool) -> None:
        self.known = known
        self._hides_numbers = hides_numbers
        self._taken = {(key.partition(":")[0], name) for key, name in known.items()}
        self._namesakes: Counter[str] = Counter()

    def name(self, name: str, person: tuple[str, object] | None, first_words: Iterable[str], place: int) -> str:
        """A pseudonym follows from `first_words`, the messages around the person's first, and from its `place` there.

        So it tells nothing to anyone who lacks the chat, and a later export of the chat gives the same one.
        """
        is_id = name.isdigit() and len(name) > LONGEST_PHONE_NUMBER
        if self._hides_numbers and not is_id and with_placeholders(name, Counter()) != name:
            person = person or ("", "".join(filter(str.isalnum, name)))
            name = self.known.get(third_edition_pseudonym(name)) or "member-" + digest(place, *first_words)[:6]
        if not person:
            return name
        program, identifier = person
        key = f"{program}:{digest(str(identifier))}"
        if key not in self.known:
            unique = name
            while (program, unique) in self._taken:
                self._namesakes[name] += 1
                unique = f"{name}-{self._namesakes[name] + 1}"
            self._taken.add((program, unique))
            self.known[key] = unique
        return self.known[key]


def third_edition_pseudonym(name: str) -> str:
    """A guess at the number can be checked against it, so it serves only the models that already have it."""
    return "member-" + hashlib.sha256("".join(filter(str.isalnum, name)).encode()).hexdigest()[:6]
