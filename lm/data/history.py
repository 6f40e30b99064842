"""The text that a model has seen: its documents, which steer the split, and its passages, which a score leaves out."""

import hashlib
import zipfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from lm.data.reading.passages import MarkedTurn, Passage, by_document
from lm.data.token_streams import CHUNK_TOKENS, chunks, text_sizes
from lm.data.tokenizers.base import Tokenizer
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
        self.turns: Counter[str] = Counter()  # by speaker, in order of first appearance
        self.trained_roles: Counter[str] = Counter()  # the characters in their turns that are not marked as bad
        self.hash = hashlib.sha256()  # of the exact text, with its documents and speakers
        self._documents = array("Q")

    @classmethod
    def of(cls, passages: Iterable[Passage]) -> "TextStats":
        documents = cls()
        for _ in documents.watch(passages):
            pass
        return documents

    def watch(self, passages: Iterable[Passage]) -> Iterator[Passage]:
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
            self._documents.extend((content.key, length, size))
        table = np.array(self._documents).reshape(-1, 3).T
        self.keys = table[0]  # of each document's content
        self.lengths, self.sizes = table[1:].astype(np.int64)  # in characters, and in bytes
        self.bytes = int(self.sizes.sum())


@dataclass(frozen=True, eq=False)
class History:
    """The text that a model and its ancestors have seen. Each array is sorted, and has no repeats.

    The documents steer the split towards new text. The passages decide what a score leaves out.
    """

    trained: np.ndarray  # the documents' keys; where a document's end was held out, the key of its start
    lengths: np.ndarray  # the lengths that those have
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

    def trained_starts(self, passages: Iterable[Passage]) -> np.ndarray:
        """Count each document's first characters that were trained on. It may have grown, or been cut, since."""
        trained = set(self.trained.tolist())
        starts = []
        for document in by_document(passages):
            content = ContentHash()
            position = longest = 0
            for text, *_ in document:
                first, last = self.lengths.searchsorted([max(position + 1, SHORTEST_OPENING), position + len(text) + 1])
                done = 0
                for length in self.lengths[first:last].tolist():
                    content.add(text[done : length - position])
                    done = length - position
                    if content.key in trained:
                        longest = length
                content.add(text[done:])
                position += len(text)
            starts.append(position if content.key in trained else longest)
        return np.array(starts, np.int64)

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


NO_HISTORY = History.of(TextStats.of([]), TextStats.of([]))
UNKNOWN_HISTORY = replace(NO_HISTORY, has_gaps=True)


# Lengths are in letters. A character of an Asian script counts as two, and white space as none.
LONG_PASSAGE = 100  # about 20 English words; stock phrases are shorter
WINDOW = 80
STEP = 16
SHORTEST_LINE = 20
STOCK_CONTEXTS = 4  # A line or a turn that follows this many different ones is a stock phrase.
LEFTOVER_BYTES = 200  # the edges of copied passages can leave this much, which is too little to score on
DOCUMENT, TURN, LINE = _BREAKS = b"\0\1\n"
_NO_LETTERS = bytes([*range(LINE), *range(LINE + 1, 0x21), *range(0xC0, 0x100)])  # so a UTF-8 lead byte is none
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

Spans = tuple[np.ndarray, np.ndarray, np.ndarray]  # starts, ends and hashes


@dataclass(frozen=True, eq=False)
class Scored:
    """The tokens of a stream that its score counts."""

    flags: np.ndarray
    sizes: np.ndarray  # the bytes of text in each token; 0 if it does not count
    left_out: float = 0.0  # the share of the text's bytes
    fingerprint: str = ""  # of what was left out, if anything; equal across tokenizers

    @classmethod
    def all_of(cls, sizes: np.ndarray) -> "Scored":
        return cls(np.arange(len(sizes)) > 0, sizes)  # the first token is no target

    @property
    def count(self) -> int:
        return int(self.flags.sum())

    @property
    def bytes(self) -> int:
        return int(self.sizes.sum())

    @property
    def is_empty(self) -> bool:
        return not self.bytes or (self.left_out > 0.9 and self.bytes < LEFTOVER_BYTES)


class TokenizedText:
    """The letters that a stream of tokens spells, and where its lines, turns and documents begin and end.

    This finds training text in other text. Training text is kept as hashes of spans: windows at even steps, whole
    lines, each turn with the one before it, and documents. A long passage was seen if such spans cover it, and a
    document if it is a copy. Spacing, speakers, the case of ASCII letters and the tokenizer make no difference.
    """

    def __init__(self, tokens: np.ndarray, tokenizer: Tokenizer, roles: Iterable[str] = ()) -> None:
        """`roles` are the speakers that the tokenizer may not know."""
        self.tokens = tokens
        self.tokenizer = tokenizer
        self.sizes = text_sizes(tokens, tokenizer, [*tokenizer.roles, *roles])
        self._spellings = [
            tokenizer.token_bytes(id).lower().translate(None, _NO_LETTERS) for id in range(tokenizer.vocab_size)
        ]
        spellings = np.array([*self._spellings, bytes([TURN])], object)
        spellings[tokenizer.eod_id] = bytes([DOCUMENT])
        self.letters = letters = bytearray()
        places = [np.empty(0, np.int64)]
        kinds = [np.empty(0, np.uint8)]
        for start, chunk in chunks(tokens):
            is_format = (self.sizes[start : start + len(chunk)] == 0) & (chunk != tokenizer.eod_id)
            spelt = b"".join(spellings[np.where(is_format, -1, chunk.astype(int))].tolist())
            codes = np.frombuffer(spelt, np.uint8)
            breaks = np.flatnonzero(codes <= LINE)
            places.append(len(letters) + breaks - np.arange(len(breaks)))
            kinds.append(codes[breaks])
            letters += spelt.translate(None, _BREAKS)
        place, kind = np.concatenate(places), np.concatenate(kinds)
        self.documents, self.turns, self.lines = (
            np.union1d(place[kind <= last], [0, len(letters)]) for last in _BREAKS
        )

    def hashes(self) -> np.ndarray:
        """Return the sorted hashes by which its passages are recognised later."""
        lines, pairs, *windows = (hashes for _, _, hashes in self._spans(STEP))
        is_stock = _is_stock(self._between(self.turns)[2])
        rare = lines[~_is_stock(lines)], pairs[~(is_stock & np.roll(is_stock, 1))]
        return np.unique(np.concatenate([*rare, *windows, self._between(self.documents)[2]]))

    def without(self, *known: np.ndarray) -> Scored:
        """Find what is left to score, given the `hashes` of each text that was trained on."""
        everything = Scored.all_of(self.sizes)
        if not any(map(len, known)) or not (seen := self._seen_letters(known)).any():
            return everything
        flags = everything.flags & ~seen[self._letter_of_each_token()]
        sizes = self.sizes * flags
        left_out = float(1 - sizes.sum() / self.sizes.sum())
        return Scored(flags, sizes, left_out, hashlib.sha256(np.packbits(seen).data).hexdigest())

    def _seen_letters(self, known: Sequence[np.ndarray]) -> np.ndarray:
        steps = np.zeros(len(self.letters) + 1, np.int8)
        for starts, ends, hashes in self._spans(1):
            found = _among(hashes, known)
            np.add.at(steps, starts[found], 1)
            np.add.at(steps, ends[found], -1)
        covered = steps.cumsum(out=steps, dtype=np.int8) > 0
        edges = np.union1d(np.flatnonzero(np.diff(covered)) + 1, self.documents)
        starts, ends = edges[:-1], edges[1:]
        is_long = covered[starts] & (ends - starts >= LONG_PASSAGE)
        firsts, lasts, hashes = self._between(self.documents)
        is_copy = _among(hashes, known)
        starts = np.append(starts[is_long], firsts[is_copy])
        ends = np.append(ends[is_long], lasts[is_copy])

        # A copy can reach up to a step further than the windows that were kept of it.
        starts = np.maximum(starts - STEP + 1, self.turns[self.turns.searchsorted(starts, "right") - 1])
        ends = np.minimum(ends + STEP - 1, self.turns[self.turns.searchsorted(ends)])
        seen = np.zeros(len(self.letters), bool)
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            seen[start:end] = True
        return seen

    def _spans(self, step: int) -> Iterator[Spans]:
        is_long = np.diff(self.lines) >= SHORTEST_LINE
        yield self._hashed(self.lines[:-1][is_long], self.lines[1:][is_long])
        # On its own a short turn, such as "yes", has been seen in any chat.
        starts = self.turns[:-1]
        yield self._hashed(np.where(np.isin(starts, self.documents), starts, np.roll(starts, 1)), self.turns[1:])

        words = np.ndarray(max(0, len(self.letters) - 7), "<u8", self.letters, strides=1)  # 8 letters from each place
        for first in range(0, len(self.letters), CHUNK_TOKENS):
            starts = np.arange(first, min(first + CHUNK_TOKENS, len(self.letters)))
            turn = self.turns.searchsorted(starts, "right")
            starts = starts[(starts + WINDOW <= self.turns[turn]) & ((starts - self.turns[turn - 1]) % step == 0)]
            hashes = np.zeros(len(starts), np.uint64)
            for offset in range(0, WINDOW, 8):
                hashes = (hashes ^ (hashes >> 32) ^ words[starts + offset]) * _MULTIPLIER
            yield starts, starts + WINDOW, hashes

    def _between(self, edges: np.ndarray) -> Spans:
        return self._hashed(edges[:-1], edges[1:])

    def _hashed(self, starts: np.ndarray, ends: np.ndarray) -> Spans:
        letters = memoryview(self.letters)
        digests = (hashlib.blake2b(letters[a:b], digest_size=8).digest() for a, b in zip(starts, ends, strict=True))
        return starts, ends, np.fromiter(map(int.from_bytes, digests), np.uint64)

    def _letter_of_each_token(self) -> np.ndarray:
        """Find each token's last letter. One with none takes the letter before, unless it opens a turn or document."""
        counts = np.array([len(spelling.translate(None, _BREAKS)) for spelling in self._spellings], np.int32)
        is_format = self.sizes == 0
        ends = (counts[self.tokens] * ~is_format).cumsum(dtype=np.min_scalar_type(-1 - len(self.letters)))
        opens = is_format & ~np.isin(self.tokens, self.tokenizer.stop_ids)
        after_end_of_document = np.roll(self.tokens == self.tokenizer.eod_id, 1)
        firsts = np.where(opens, ends, np.roll(ends, 1) * after_end_of_document)
        firsts[0] = 0
        return np.maximum(ends - 1, np.maximum.accumulate(firsts)).clip(max=len(self.letters) - 1)


def _is_stock(hashes: np.ndarray) -> np.ndarray:
    """Flag the stock phrases. In a new order they are new text, as in chats that are made from templates."""
    _, firsts = np.unique(hashes * _MULTIPLIER + np.roll(hashes, 1), return_index=True)
    distinct, contexts = np.unique(hashes[firsts], return_counts=True)
    return np.isin(hashes, distinct[contexts >= STOCK_CONTEXTS])


def _among(hashes: np.ndarray, known: Sequence[np.ndarray]) -> np.ndarray:
    distinct, places = np.unique(hashes, return_inverse=True)  # in order, the search is several times as quick
    found = [each.take(each.searchsorted(distinct), mode="clip") == distinct for each in known if len(each)]
    return np.any(found, axis=0)[places]
