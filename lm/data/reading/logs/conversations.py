"""From the messages of all logs to conversations. The texts wait in temporary files, so a log can be of any size.

Each person gets one name, which is no one else's and does not tell their number or address. Exports of one chat are
joined by their content, since file names, time zones and date styles differ.
"""

import hashlib
import json
import math
import os
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby, pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

from lm.data.cache import digest
from lm.data.config import DataConfig
from lm.data.placeholders import ATTACHMENT, PLACEHOLDERS, Mentions, normalize_message, with_placeholders
from lm.data.reading.fields import clean
from lm.data.reading.logs.messages import Message
from lm.data.reading.logs.times import LATEST_SECOND, Clock
from lm.data.reading.passages import Passage
from lm.data.speakers import ASSISTANT, SOMEONE, plain_speaker

MOST_SPEAKERS = 200
LONGEST_BYTES = 8000  # of a conversation; under the size from which the split may divide a document
OPENING_BYTES = 200
FIRST_WORDS = 20  # messages; too many to guess


class Spool:
    """Texts in a temporary file, by their number."""

    def __init__(self) -> None:
        self._file = TemporaryFile()  # noqa: SIM115
        self._ends = array("q", [0])
        weakref.finalize(self, self._file.close)

    @property
    def size(self) -> int:
        return self._ends[-1]

    def append(self, text: str) -> None:
        self._ends.append(self._ends[-1] + self._file.write(text.encode()))

    def read(self, numbers: Iterable[int]) -> Iterator[bytes]:
        self._file.flush()
        descriptor = self._file.fileno()
        for number in numbers:
            start = self._ends[number]
            yield os.pread(descriptor, self._ends[number + 1] - start, start)


class _Placed(NamedTuple):
    time: float
    speaker: int
    text: bytes
    file: int


class Conversations:
    """Sorts messages into conversations. Add each file's messages, then call `finish`."""

    def __init__(self, config: DataConfig, edition: int, known_people: dict[str, str]) -> None:
        self.config = config
        self.edition = edition
        self.people = People(dict(known_people), config.placeholders)
        self.names: dict[str, str] = {}  # by the ids that mentions use
        self.placeholders: Counter[str] = Counter()
        self.messages = self.repeats = self.rare_speakers = 0
        self.split_keys = array("Q")  # for each conversation: what decides its side, and stays as it grows
        self.entries = array("i")  # for each conversation: the entry of data.path that has its first message
        self._entry_of_file: dict[int, int] = {}
        self._texts = Spool()
        self._finished = Spool()
        self._channel_numbers: dict[Hashable, int] = {}
        self._speaker_numbers: dict[tuple[str, tuple[str, object] | None], int] = {}
        self._channels = array("i")
        self._speakers = array("i")
        self._files = array("i")
        self._hashes = array("q")  # of the texts
        self._times = array("d")
        self._sorting_times = array("d")
        self._places = array("q")  # among messages of one time
        self._clock = Clock()

    @property
    def size(self) -> int:
        return self._finished.size

    def add(self, message: Message, file: Path) -> None:
        text = clean(message.text).strip()
        if message.has_attachment and self.config.placeholders:
            text += " " + ATTACHMENT
            self.placeholders[ATTACHMENT] += 1
        self._clock.add(message.time)
        self._texts.append(text)
        channel = file if message.channel is None else message.channel
        self._channels.append(self._channel_numbers.setdefault(channel, len(self._channel_numbers)))
        self._hashes.append(hash(text))
        # A webhook has one id, and speaks under many names.
        speaker = clean(message.speaker), None if message.is_bot or self.edition < 4 else message.person
        self._speakers.append(self._speaker_numbers.setdefault(speaker, len(self._speaker_numbers)))

    def end_file(self, is_in_order: bool, entry: int) -> bool:
        """Close a file, and return whether the order of its messages rests on a guess about its dates."""
        times, is_doubtful = self._clock.seconds()
        self._clock = Clock()
        first = len(self._times)
        steps = np.diff(times)
        is_newest_first = not is_in_order and np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0)
        places = range(first, first + len(times))
        self._places.extend(reversed(places) if is_newest_first else places)
        self._files.extend([first] * len(times))
        self._entry_of_file[first] = entry
        self._times.frombytes(times.tobytes())
        self._sorting_times.frombytes((np.zeros_like(times) if is_in_order else np.nan_to_num(times)).tobytes())
        return is_doubtful and not is_in_order

    def finish(self) -> None:
        order = np.lexsort([np.asarray(key) for key in (self._places, self._sorting_times, self._channels)])
        channels = groupby(self._without_repeats(order.data), self._channels.__getitem__)
        chats = [np.fromiter(numbers, np.int64) for _, numbers in channels]
        if self.edition > 3 and any(self._files):
            texts, people, times = map(np.asarray, (self._hashes, self._speakers, self._times))
            merge_overlaps(chats, texts, people, times, self._files)
        names = {number: self._plain_name(name) for (name, _), number in self._speaker_numbers.items()}
        speakers = self._final_speakers(chats, dict(names))
        for chat in chats:
            mentions = Mentions()
            last_time = math.nan
            for conversation in self._sessions(chat, speakers):
                if abs(conversation[0].time - last_time) > 60 * self.config.gap_minutes:
                    mentions.present.clear()  # a cut that is only for length sends no one away
                last_time = conversation[-1].time
                turns = [
                    (speakers[speaker], self._final_text(text.decode(), names[speaker], mentions))
                    for _, speaker, text, _ in conversation
                ]
                self._finished.append(json.dumps(turns, ensure_ascii=False))
                self.split_keys.append(_split_key(conversation))
                self.entries.append(self._entry_of_file[conversation[0].file])
                self.messages += len(turns)
        self.repeats = len(order) - self.messages
        self._texts = Spool()

    def passages(self, entry: int, on_progress: Callable[[int], object]) -> Iterator[Passage]:
        """`on_progress` is told how much of `size` has been read."""
        done = 0
        for conversation in self._finished.read(np.flatnonzero(np.equal(self.entries, entry)).tolist()):
            on_progress(done := done + len(conversation))
            for index, (speaker, text) in enumerate(json.loads(conversation)):
                yield Passage(text, speaker, opens_document=index == 0)

    def _without_repeats(self, numbers: Iterable[int]) -> Iterator[int]:
        """Drop the messages that two files have, among the exports that name their channel."""
        for _, same_moment in groupby(numbers, lambda number: (self._channels[number], self._times[number])):
            files: dict[int, int] = {}
            for number in same_moment:
                if files.setdefault(self._hashes[number], self._files[number]) == self._files[number]:
                    yield number

    def _sessions(self, chat: np.ndarray, speakers: dict[int, str]) -> Iterator[list[_Placed]]:
        """Cut a chat into conversations, at long pauses and where one grows too long."""
        gap = 60 * self.config.gap_minutes
        conversation: list[_Placed] = []
        size = 0
        for number, text in zip(chat.data, self._texts.read(chat.data), strict=True):
            message = _Placed(self._times[number], self._speakers[number], text, self._files[number])
            if conversation:
                last = conversation[-1]
                is_full = size + len(text) > LONGEST_BYTES
                is_answer = speakers[message.speaker] == ASSISTANT and last.speaker != message.speaker
                if abs(message.time - last.time) > gap or (is_full and not is_answer):
                    yield conversation
                    conversation = []
                    size = 0
            conversation.append(message)
            size += len(text)
        if conversation:
            yield conversation

    def _final_speakers(self, chats: list[np.ndarray], names: dict[int, str]) -> dict[int, str]:
        spoken: Iterable[int] = self._speakers
        if self.edition > 3:
            self._name_people(chats, names)
            spoken = (self._speakers[number] for chat in chats for number in chat.data)
        turns = Counter(map(names.__getitem__, spoken))
        if len(turns) <= MOST_SPEAKERS:
            return names
        frequent = set(sorted(turns, key=lambda name: (-turns[name], name))[: MOST_SPEAKERS - 1])
        self.rare_speakers = len(turns) - len(frequent)
        return {number: name if name in frequent else SOMEONE for number, name in names.items()}

    def _name_people(self, chats: list[np.ndarray], names: dict[int, str]) -> None:
        """Whoever spoke first is named first, so that a later export gives the same names."""
        times = np.nan_to_num(self._times)
        firsts = (
            (times[chat[place]], index, place)
            for index, chat in enumerate(chats)
            for place in np.unique(np.asarray(self._speakers)[chat], return_index=True)[1].tolist()
        )
        persons = [person for _, person in self._speaker_numbers]
        people = {}
        for _, index, place in sorted(firsts):
            if (speaker := self._speakers[chats[index][place]]) not in people:
                around = chats[index][max(0, place + 1 - FIRST_WORDS) :][:FIRST_WORDS]
                first_words = (normalize_message(text.decode()) for text in self._texts.read(around.data))
                people[speaker] = self.people.name(
                    names[speaker], persons[speaker], first_words, min(place, FIRST_WORDS)
                )
        names.update(people)

    def _plain_name(self, name: str) -> str:
        name = plain_speaker(clean(name)) or SOMEONE
        is_hidden = self.edition < 4 and self.config.placeholders and not name.isdigit()
        return third_edition_pseudonym(name) if is_hidden and with_placeholders(name) != name else name

    def _final_text(self, text: str, speaker: str, mentions: Mentions) -> str:
        if not self.config.placeholders:
            return text
        written, text = text, normalize_message(text, self._mentioned)
        for placeholder in PLACEHOLDERS if text != written else ():
            self.placeholders[placeholder] += text.count(placeholder) - written.count(placeholder)
        return mentions.numbered(speaker, text) if self.config.mentions and self.edition > 3 else text

    def _mentioned(self, person: str, label: str) -> str:
        return self._plain_name(self.names.get(person) or label)


def _split_key(conversation: list[_Placed]) -> int:
    first = conversation[0]
    if math.isnan(first.time):
        opening = b"".join(message.text for message in conversation)[:OPENING_BYTES]
    else:
        opening = b"%.0f %s" % (first.time, first.text)
    return int.from_bytes(hashlib.blake2b(opening, digest_size=8).digest())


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
        if self._hides_numbers and not is_id and with_placeholders(name) != name:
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


MINUTES_A_DAY = 24 * 60
OPENING = 20  # messages. Where two exports overlap, the opening of one lies within the other.
MATCHES_PER_MISMATCH = 4  # a few messages may have been edited in between


def merge_overlaps(
    chats: list[np.ndarray], texts: np.ndarray, speakers: np.ndarray, times: np.ndarray, files: Sequence[int]
) -> None:
    """A chat holds the numbers of its messages, and `texts` their hashes. A chat that joins another becomes empty."""
    minutes = (np.nan_to_num(times).clip(0, LATEST_SECOND) // 60).astype(np.int64)
    keys = texts + minutes % 15  # time zones differ by quarters of an hour
    # A short export may not show whether its dates start with the day, so 3 April must be the same as 4 March.
    days = minutes.astype("datetime64[m]").astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    moments = minutes % MINUTES_A_DAY + MINUTES_A_DAY * (months.astype(int) % 12 + (days - months).astype(int))

    def by_time(chat: np.ndarray) -> Iterator[tuple[Hashable, int]]:
        chat = chat[~np.isnan(times[chat])]
        return zip((texts[chat] + moments[chat] * len(texts) + speakers[chat]).data, chat.data, strict=True)

    def by_neighbour(chat: np.ndarray) -> Iterator[tuple[Hashable, int]]:
        return zip(pairwise(keys[chat].data), chat.data, strict=False)

    chat_of = np.zeros(len(keys), np.int64)
    for index, chat in enumerate(chats):
        chat_of[chat] = index
    twins: dict[int, int] = {}  # of the messages that were dropped
    for anchors in by_time, by_neighbour:
        # Of equal anchors the first counts. A start that is too early does no harm to the alignment.
        openings = dict(reversed([anchor for chat in chats for anchor in anchors(chat[:OPENING])]))
        candidates: dict[Hashable, list[int]] = {}
        for index, chat in enumerate(chats):
            for anchor, number in anchors(chat):
                if anchor in openings and files[number] != files[openings[anchor]]:
                    candidates.setdefault((index, anchor), [number, openings[anchor]])
        for pair in candidates.values():
            while pair[0] in twins or pair[1] in twins:
                pair = [twins.get(number, number) for number in pair]
            kept, other = sorted(pair, key=lambda number: -len(chats[chat_of[number]]))
            into, out_of = chat_of[kept], chat_of[other]
            if into != out_of and (joined := _aligned(chats[into], chats[out_of], kept, other, keys, twins)):
                dropped = next(reversed(twins))
                times[chats[out_of]] += times[twins[dropped]] - times[dropped]
                chat_of[chats[out_of]] = into
                chats[into] = np.concatenate(joined)
                chats[out_of] = chats[out_of][:0]


def _aligned(
    long: np.ndarray, short: np.ndarray, in_long: int, in_short: int, keys: np.ndarray, twins: dict[int, int]
) -> list[np.ndarray]:
    """The stretches of two chats that share a message, in order and each once. None, unless they are one chat."""
    at, their_at = int(np.argmax(long == in_long)), int(np.argmax(short == in_short))
    before = 2 * min(at, their_at)  # with room for messages that only one of them has
    first, ours = np.split(long, [max(0, at - before)])
    second, theirs = np.split(short, [max(0, their_at - before)])
    if 3 * np.isin(keys[ours], keys[theirs]).sum() < min(len(ours), len(theirs)):  # much faster than aligning them
        return []
    stretches = [first, second]
    matches: dict[int, int] = {}
    mismatches = 0
    matcher = SequenceMatcher(None, keys[ours].tolist(), keys[theirs].tolist())
    for kind, start, end, their_start, their_end in matcher.get_opcodes():
        stretches.append(ours[start:end])
        if kind == "equal":
            matches.update(zip(theirs[their_start:their_end].data, ours[start:end].data, strict=True))
        else:
            stretches.append(theirs[their_start:their_end])
            mismatches += min(end - start, their_end - their_start)
    if len(matches) < MATCHES_PER_MISMATCH * mismatches:
        return []
    twins.update(matches)
    return stretches
