"""From the messages of all logs to conversations. The texts wait in temporary files, so a log can be of any size.

Each person gets one name, which is no one else's and does not tell their number or address. Exports of one chat are
joined by their content, since file names, time zones and date styles differ.
"""

import hashlib
import json
import os
import weakref
from array import array
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby, pairwise
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from lm.console import progress
from lm.data.cache import digest
from lm.data.config import DataConfig
from lm.data.placeholders import ATTACHMENT, PLACEHOLDERS, Mentions, normalize_message, with_placeholders
from lm.data.reading.logs.messages import MEDIA, Entry, LeftOut, Person
from lm.data.reading.logs.times import LATEST_SECOND, Clock
from lm.data.reading.omissions import Omissions
from lm.data.reading.parsing import BadRecord, clean
from lm.data.reading.passages import Passage
from lm.data.reading.sources import File
from lm.data.speakers import ASSISTANT, SOMEONE, plain_speaker
from lm.errors import UserError

MOST_SPEAKERS = 200
LONGEST_BYTES = 8000  # of a conversation; under the size from which the split may divide a document
OPENING_BYTES = 200
FIRST_MESSAGES = 20  # A pseudonym is a hash of this many messages, which are too many to guess.


class Spool:
    """Texts in a temporary file, by their number."""

    def __init__(self) -> None:
        self._file = TemporaryFile()  # noqa: SIM115
        self._ends = array("q", [0])
        weakref.finalize(self, self._file.close)

    def append(self, text: str) -> None:
        self._ends.append(self._ends[-1] + self._file.write(text.encode()))

    def read(self, numbers: Iterable[int]) -> Iterator[bytes]:
        self._file.flush()
        for number in numbers:
            start = self._ends[number]
            yield os.pread(self._file.fileno(), self._ends[number + 1] - start, start)


class Conversations:
    """Sorts messages into conversations. Add each file's messages, then call `finish`."""

    def __init__(self, config: DataConfig, edition: int, known_people: dict[str, str]) -> None:
        self.config = config
        self.edition = edition
        self.omissions = Omissions()
        self.notes: list[str] = []  # on how the text was read, where that needs no warning
        self.people = People(dict(known_people), config.placeholders)
        self.names: dict[str, str] = {}  # by the ids that mentions use
        self.placeholders: Counter[str] = Counter()
        # These have an item for each conversation.
        self.split_keys = array("Q")  # decides whether it is held out, and stays the same as it grows
        self.entries = array("i")  # the entry of data.path that has its first message
        self._finished = Spool()
        # These have an item for each message.
        self._texts = Spool()
        self._hashes = array("q")  # of the texts
        self._channels = array("i")
        self._speakers = array("i")
        self._files = array("i")
        self._times = array("d")
        self._sorting_times = array("d")
        self._places = array("q")  # among messages of one time

        self._entry_of_file: dict[int, int] = {}
        self._channel_numbers: dict[Hashable, int] = {}
        self._speaker_numbers: dict[tuple[str, Person], int] = {}

    def add(self, message: Entry, file: Path, clock: Clock) -> None:
        if isinstance(message, LeftOut):
            self.omissions.count(*message)
        elif message.is_bot and not self.config.bots:
            self.omissions.count("Without data.bots=true, lm leaves out messages by bots", message.text)
        elif not (isinstance(message.speaker, str) and isinstance(message.text, str)):
            raise BadRecord("a message's speaker or text is not a string. Export the chat again")
        elif not (text := clean(message.text).strip()):
            self.omissions.count(MEDIA)
        else:
            if message.has_attachment and self.config.placeholders:
                text += " " + ATTACHMENT
                self.placeholders[ATTACHMENT] += 1
            clock.add(message.time)
            self._texts.append(text)
            self._hashes.append(hash(text))
            channel = file if message.channel is None else message.channel
            self._channels.append(self._channel_numbers.setdefault(channel, len(self._channel_numbers)))
            # A webhook has one id, and speaks under many names.
            speaker = clean(message.speaker), None if message.is_bot or self.edition < 4 else message.person
            self._speakers.append(self._speaker_numbers.setdefault(speaker, len(self._speaker_numbers)))

    def end_file(self, file: File, clock: Clock, is_in_order: bool) -> None:
        times, is_doubtful = clock.seconds()
        if is_doubtful and not is_in_order:
            raise UserError(
                f"{file.path} has dates such as 01/02/2024, and its rows would be in another order if those "
                "start with the day than with the month. Write them as in 2024-02-01, or sort the rows."
            )
        first = len(self._times)
        sorting_times = np.zeros_like(times) if is_in_order else np.nan_to_num(times)
        is_newest_first = np.sign(np.diff(sorting_times)).sum() < 0
        places = range(first, first + len(times))
        self._places.extend(reversed(places) if is_newest_first else places)
        self._files.extend([first] * len(times))
        self._entry_of_file[first] = file.entry
        self._times.extend(times)
        self._sorting_times.extend(sorting_times)

    def finish(self, kinds: str) -> None:
        """`kinds` names the kinds of log, for a note."""
        order = np.lexsort((self._places, self._sorting_times, self._channels))
        channels = groupby(self._without_repeats(order.data), self._channels.__getitem__)
        chats = [np.fromiter(numbers, np.int64) for _, numbers in channels]
        hashes, people, times = map(np.asarray, (self._hashes, self._speakers, self._times))
        if self.edition > 3 and any(self._files):
            merge_overlaps(chats, hashes, people, times, self._files)
        names = [self._plain_name(name) for name, _ in self._speaker_numbers]
        speakers = self._final_speakers(chats, dict(enumerate(names)))
        for chat in chats:
            mentions = Mentions()
            pauses = np.flatnonzero(abs(np.diff(times[chat])) > 60 * self.config.gap_minutes)
            for session in np.split(chat, pauses + 1):
                mentions.present.clear()  # People leave in a pause, but not where a session is cut for its length.
                for conversation in self._cut_for_length(session.data, speakers):
                    numbers, _, texts = zip(*conversation, strict=True)
                    turns = [
                        (speakers[speaker], self._final_text(text.decode(), names[speaker], mentions))
                        for _, speaker, text in conversation
                    ]
                    self._finished.append(json.dumps(turns, ensure_ascii=False))
                    self.split_keys.append(_split_key(times[numbers[0]], texts))
                    self.entries.append(self._entry_of_file[self._files[numbers[0]]])
        self._texts = Spool()

        messages = sum(map(len, chats))
        self.notes.insert(0, f"Messages: {messages:,}; conversations: {len(self.entries):,}; read as {kinds}")
        if repeats := len(order) - messages:
            self.notes.append(f"Messages that are in more than one file, and count once: {repeats:,}")
        if counts := sorted(f"{name} {count:,}" for name, count in self.placeholders.items() if count):
            self.notes.append(f"Placeholders, which the model reads but never writes: {', '.join(counts)}")

    def passages(self, entry: int, title: str) -> Iterator[Passage]:
        numbers = np.flatnonzero(np.equal(self.entries, entry))
        with progress(title, len(numbers)) as update:
            for done, conversation in enumerate(self._finished.read(numbers)):
                update(done)
                for index, (speaker, text) in enumerate(json.loads(conversation)):
                    yield Passage(text, speaker, opens_document=index == 0)

    def _without_repeats(self, numbers: Iterable[int]) -> Iterator[int]:
        """Drop the messages that two files have, among the exports that name their channel."""
        for _, same_moment in groupby(numbers, lambda number: (self._channels[number], self._times[number])):
            files: dict[int, int] = {}
            for number in same_moment:
                if files.setdefault(self._hashes[number], self._files[number]) == self._files[number]:
                    yield number

    def _cut_for_length(self, session: Sequence[int], speakers: dict[int, str]) -> Iterator[list[tuple]]:
        """Give the number, speaker and text of each conversation's messages. An answer stays with its question."""
        conversation: list[tuple] = []
        size = last_speaker = 0
        for number, text in zip(session, self._texts.read(session), strict=True):
            speaker = self._speakers[number]
            is_answer = speakers[speaker] == ASSISTANT and speaker != last_speaker
            if conversation and size + len(text) > LONGEST_BYTES and not is_answer:
                yield conversation
                conversation = []
                size = 0
            conversation.append((number, speaker, text))
            size += len(text)
            last_speaker = speaker
        if conversation:
            yield conversation

    def _final_speakers(self, chats: list[np.ndarray], names: dict[int, str]) -> dict[int, str]:
        spoken: Iterable[int] = self._speakers
        if self.edition > 3:
            names |= self._name_people(chats, names)
            spoken = (self._speakers[number] for chat in chats for number in chat.data)
        turns = Counter(map(names.__getitem__, spoken))
        if len(turns) <= MOST_SPEAKERS:
            return names
        frequent = set(sorted(turns, key=lambda name: (-turns[name], name))[: MOST_SPEAKERS - 1])
        self.notes.append(f"Rare speakers, who are all called {SOMEONE}: {len(turns) - len(frequent):,}")
        return {number: name if name in frequent else SOMEONE for number, name in names.items()}

    def _name_people(self, chats: list[np.ndarray], names: dict[int, str]) -> dict[int, str]:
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
                around = chats[index][max(0, place + 1 - FIRST_MESSAGES) :][:FIRST_MESSAGES]
                first_messages = (normalize_message(text.decode()) for text in self._texts.read(around.data))
                people[speaker] = self.people.name(
                    names[speaker], persons[speaker], first_messages, min(place, FIRST_MESSAGES)
                )
        return people

    def _plain_name(self, name: str) -> str:
        name = plain_speaker(clean(name)) or SOMEONE
        is_hidden = self.edition < 4 and self.config.placeholders and not name.isdigit()
        return third_edition_pseudonym(name) if is_hidden and with_placeholders(name) != name else name

    def _final_text(self, text: str, speaker: str, mentions: Mentions) -> str:
        if not self.config.placeholders:
            return text
        written = text
        text = normalize_message(text, lambda person, label: self._plain_name(self.names.get(person) or label))
        for placeholder in PLACEHOLDERS if text != written else ():
            self.placeholders[placeholder] += text.count(placeholder) - written.count(placeholder)
        return mentions.numbered(speaker, text) if self.config.mentions and self.edition > 3 else text


def _split_key(time: float, texts: Sequence[bytes]) -> int:
    opening = b"".join(texts)[:OPENING_BYTES] if np.isnan(time) else b"%.0f %s" % (time, texts[0])
    return int.from_bytes(hashlib.blake2b(opening, digest_size=8).digest())


LONGEST_PHONE_NUMBER = 15  # digits; a longer number is an id


class People:
    """Names the people of a log. `known` has the names that were given before, and gains the new ones."""

    def __init__(self, known: dict[str, str], hides_numbers: bool) -> None:
        self.known = known
        self._hides_numbers = hides_numbers
        self._taken = {(key.partition(":")[0], name) for key, name in known.items()}
        self._namesakes: Counter[str] = Counter()

    def name(self, name: str, person: Person, first_messages: Iterable[str], place: int) -> str:
        """A pseudonym follows from the messages around the person's first one, and from its `place` among them.

        So it tells nothing to anyone who lacks the chat, and a later export of the chat gives the same one.
        """
        is_id = name.isdigit() and len(name) > LONGEST_PHONE_NUMBER
        if self._hides_numbers and not is_id and with_placeholders(name) != name:
            person = person or ("", "".join(filter(str.isalnum, name)))
            name = self.known.get(third_edition_pseudonym(name)) or "member-" + digest(place, *first_messages)[:6]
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
    """This hashes the phone number, so a guess can be checked against it. Only models that already have it use it."""
    return "member-" + hashlib.sha256("".join(filter(str.isalnum, name)).encode()).hexdigest()[:6]


MINUTES_A_DAY = 24 * 60
OPENING = 20  # messages. Where two exports overlap, the opening of one lies within the other.
MATCHES_PER_MISMATCH = 4  # a few messages may have been edited in between


def merge_overlaps(
    chats: list[np.ndarray], texts: np.ndarray, speakers: np.ndarray, times: np.ndarray, files: Sequence[int]
) -> None:
    """Join the chats that are exports of the same one, and leave the others of them empty.

    A chat holds the numbers of its messages, and `texts` has their hashes.
    """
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
    twins: dict[int, int] = {}  # for each message that was dropped, the duplicate that was kept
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
    """Merge two chats that share a message into a list of stretches. It is empty if they are different chats."""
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
