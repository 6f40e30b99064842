"""Telling documents by their content, and remembering which ones a model has met."""

import hashlib
import zipfile
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path

import numpy as np

from lm.data.reading.passages import MarkedTurn, Passage, by_document
from lm.errors import UserError
from lm.files import atomic

HISTORY_FILE = "documents.npz"
INHERITED_FILE = "inherited_documents.npz"
SHORTEST_OPENING = 50  # characters; by chance, a document may start with the whole of a shorter one


class ContentHash:
    """A running hash of a text. Copies that differ in speakers, letter case or spacing have the same key."""

    def __init__(self) -> None:
        self._hash = hashlib.blake2b(digest_size=8)

    def add(self, text: str) -> None:
        self._hash.update(text.casefold().encode().translate(None, b" \t\n"))

    @property
    def key(self) -> int:
        return int.from_bytes(self._hash.digest())


class TextStats:
    """Statistics of the documents and turns that pass through `watch`. They are complete once all have passed."""

    def __init__(self) -> None:
        self.bytes = 0
        self.turns: Counter[str] = Counter()  # by speaker, in order of first appearance
        self.trained_roles: Counter[str] = Counter()  # the characters in their turns that are not marked as bad
        self.hash = hashlib.sha256()  # of the exact text, with its documents and speakers
        self.keys = np.empty(0, np.uint64)  # of each document's content
        self.lengths = np.empty(0, np.int64)  # in characters
        self.sizes = np.empty(0, np.int64)  # in bytes

    @classmethod
    def of(cls, passages: Iterable[Passage]) -> "TextStats":
        documents = cls()
        deque(documents.watch(passages), maxlen=0)
        return documents

    def watch(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        keys, lengths, sizes = array("Q"), array("q"), array("q")
        for document in by_document(passages):
            content = ContentHash()
            length = size = 0
            self.hash.update(b"\xff")  # 0xFD to 0xFF never occur in UTF-8, so text cannot pass for structure
            for passage in document:
                if passage.role is not None:
                    self.turns[passage.role] += 1
                    self.hash.update(b"\xfe" + passage.role.encode() + b"\xfd")
                    if not isinstance(passage, MarkedTurn):
                        self.trained_roles[passage.role] += len(passage.text)
                encoded = passage.text.encode()
                self.hash.update(encoded)
                content.add(passage.text)
                length += len(passage.text)
                size += len(encoded)
                yield passage
            keys.append(content.key)
            lengths.append(length)
            sizes.append(size)
        self.keys = np.array(keys, np.uint64)
        self.lengths = np.array(lengths, np.int64)
        self.sizes = np.array(sizes, np.int64)
        self.bytes = sum(sizes)


@dataclass(frozen=True, eq=False)
class History:
    """The text that a model and its ancestors have met. Each array is sorted, and has no repeats.

    The documents steer the split towards new text. The passages decide what a score leaves out.
    """

    trained: np.ndarray  # keys; of its start, where a document's end was held out
    lengths: np.ndarray  # that occur among those
    held_out: np.ndarray  # keys
    passages: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # `TokenizedText.hashes`
    has_gaps: bool = True  # whether it was trained on more than those passages
    people: np.ndarray = field(default_factory=lambda: np.empty(0, str))  # of its logs: a key, a tab and a name each

    @classmethod
    def of(cls, train: TextStats, val: TextStats) -> "History":
        lengths = np.unique(train.lengths).astype(np.uint64)
        return cls(np.unique(train.keys), lengths, np.unique(val.keys), has_gaps=False)

    def __bool__(self) -> bool:
        return bool(len(self.trained))

    def __or__(self, other: "History") -> "History":
        trained, lengths, held_out, passages, gaps, people = map(np.union1d, vars(self).values(), vars(other).values())
        return History(trained, lengths, held_out, passages, bool(gaps.any()), people)

    @property
    def fingerprint(self) -> str:
        return " ".join(hashlib.sha256(np.asarray(part).tobytes()).hexdigest() for part in vars(self).values())

    def trained_starts(self, passages: Iterable[Passage], needed: Iterable[bool] = repeat(True)) -> np.ndarray:
        """Count each document's first characters that were trained on. It may have grown, or been cut, since."""
        documents = zip(by_document(passages), needed, strict=False)
        return np.array([self._trained_start(document) if is_needed else 0 for document, is_needed in documents])

    def _trained_start(self, document: Iterable[Passage]) -> int:
        content = ContentHash()
        position = longest = 0
        for text, *_ in document:
            first, last = np.searchsorted(self.lengths, [max(position + 1, SHORTEST_OPENING), position + len(text) + 1])
            done = 0
            for length in self.lengths[first:last].tolist():
                content.add(text[done : length - position])
                done = length - position
                if self._was_trained(content.key):
                    longest = length
            content.add(text[done:])
            position += len(text)
        return position if self._was_trained(content.key) else longest

    def _was_trained(self, key: int) -> bool:
        place = np.searchsorted(self.trained, np.uint64(key))
        return bool(place < len(self.trained) and int(self.trained[place]) == key)

    def save(self, path: Path) -> None:
        with atomic(path) as draft, draft.open("wb") as file:
            np.savez(file, **vars(self))

    @classmethod
    def load(cls, path: Path) -> "History":
        try:
            with np.load(path) as stored:
                return cls(**stored)
        except (EOFError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is damaged. Restore it from a copy, or delete it.") from error


NO_HISTORY = History.of(TextStats(), TextStats())
UNKNOWN_HISTORY = replace(NO_HISTORY, has_gaps=True)
