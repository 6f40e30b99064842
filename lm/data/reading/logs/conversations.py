"""From the messages of all logs to conversations. The texts wait in temporary files, so a log can be of any size."""

import hashlib
import json
import math
import os
import re
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

from lm.data.config import DataConfig
from lm.data.placeholders import ATTACHMENT, with_placeholders
from lm.data.reading.fields import clean
from lm.data.reading.logs.messages import Message
from lm.data.reading.logs.times import Clock
from lm.data.reading.passages import Passage
from lm.data.speakers import ASSISTANT, SOMEONE, plain_speaker

MOST_SPEAKERS = 200
LONGEST_BYTES = 8000  # of a conversation; under the size from which the split may divide a document
OPENING_BYTES = 200
_MENTION = re.compile(r"<(?:@[!&]?(?P<person>\w+)(?:\|(?P<label>[^<>]*))?|a?(?P<emoji>:\w+:)\d+|#\d+)>")


class Spool:
    """Texts in a temporary file, by their number."""

    def __init__(self) -> None:
        self._file = TemporaryFile()  # noqa: SIM115
        self._ends = array("q", [0])
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._ends) - 1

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
    channel: int
    time: float
    file: int
    speaker: int
    text: bytes


class Conversations:
    """Add each file's messages, then call `finish`."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.names: dict[str, str] = {}  # by the ids that mentions use
        self.placeholders: Counter[str] = Counter()
        self.messages = self.repeats = self.rare_speakers = 0
        self.lots = array("Q")  # for each conversation: what decides its side, and stays as it grows
        self._texts = Spool()
        self._finished = Spool()
        self._channel_numbers: dict[Hashable, int] = {}
        self._speaker_numbers: dict[str, int] = {}
        self._channels = array("i")
        self._speakers = array("i")
        self._files = array("i")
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
        self._speakers.append(self._speaker_numbers.setdefault(clean(message.speaker), len(self._speaker_numbers)))

    def end_file(self, is_in_order: bool) -> bool:
        """Returns whether the order of its messages rests on a guess about its dates."""
        times, is_doubtful = self._clock.seconds()
        self._clock = Clock()
        first = len(self._times)
        steps = np.diff(times)
        is_newest_first = not is_in_order and np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0)
        places = range(first, first + len(times))
        self._places.extend(reversed(places) if is_newest_first else places)
        self._files.extend([first] * len(times))
        self._times.frombytes(times.tobytes())
        self._sorting_times.frombytes((np.zeros_like(times) if is_in_order else np.nan_to_num(times)).tobytes())
        return is_doubtful and not is_in_order

    def finish(self) -> None:
        speakers = self._final_speakers()
        for conversation in self._parted(self._without_repeats(self._in_order()), speakers):
            turns = [(speakers[message.speaker], self._final_text(message.text.decode())) for message in conversation]
            self._finished.append(json.dumps(turns, ensure_ascii=False))
            self.lots.append(_lot(conversation))
            self.messages += len(turns)
        self._texts = Spool()

    def passages(self, on_progress: Callable[[int], object]) -> Iterator[Passage]:
        """`on_progress` is told how much of `size` has been read."""
        done = 0
        for conversation in self._finished.read(range(len(self._finished))):
            on_progress(done := done + len(conversation))
            (speaker, text), *others = json.loads(conversation)
            yield Passage(text, speaker, opens_document=True)
            for speaker, text in others:
                yield Passage(text, speaker)

    def _in_order(self) -> Iterator[_Placed]:
        order = np.lexsort([np.asarray(key) for key in (self._places, self._sorting_times, self._channels)]).data
        for at, text in zip(order, self._texts.read(order), strict=True):
            yield _Placed(self._channels[at], self._times[at], self._files[at], self._speakers[at], text)

    def _without_repeats(self, messages: Iterable[_Placed]) -> Iterator[_Placed]:
        """Two exports of one channel can overlap."""
        moment = None
        files: dict[bytes, int] = {}
        for message in messages:
            if moment != (message.channel, message.time):
                moment = message.channel, message.time
                files = {}
            if files.setdefault(message.text, message.file) == message.file:
                yield message
            else:
                self.repeats += 1

    def _parted(self, messages: Iterable[_Placed], speakers: dict[int, str]) -> Iterator[list[_Placed]]:
        gap = 60 * self.config.gap_minutes
        conversation: list[_Placed] = []
        size = 0
        for message in messages:
            if conversation:
                last = conversation[-1]
                is_full = size + len(message.text) > LONGEST_BYTES
                is_answer = speakers[message.speaker] == ASSISTANT and last.speaker != message.speaker
                if (
                    message.channel != last.channel
                    or abs(message.time - last.time) > gap
                    or (is_full and not is_answer)
                ):
                    yield conversation
                    conversation = []
                    size = 0
            conversation.append(message)
            size += len(message.text)
        if conversation:
            yield conversation

    def _final_speakers(self) -> dict[int, str]:
        names = {number: self._final_name(name) for name, number in self._speaker_numbers.items()}
        turns: Counter[str] = Counter()
        for number, count in Counter(self._speakers).items():
            turns[names[number]] += count
        if len(turns) <= MOST_SPEAKERS:
            return names
        frequent = set(sorted(turns, key=lambda name: (-turns[name], name))[: MOST_SPEAKERS - 1])
        self.rare_speakers = len(turns) - len(frequent)
        return {number: name if name in frequent else SOMEONE for number, name in names.items()}

    def _final_name(self, name: str) -> str:
        """A stranger may be listed by their phone number or address, which would be in the model's tokenizer."""
        name = plain_speaker(name) or SOMEONE
        if self.config.placeholders and not name.isdigit() and with_placeholders(name, Counter()) != name:
            letters = "".join(char for char in name if char.isalnum())
            return "member-" + hashlib.sha256(letters.encode()).hexdigest()[:6]
        return name

    def _final_text(self, text: str) -> str:
        if not self.config.placeholders:
            return text
        if "<" in text:
            text = _MENTION.sub(self._mentioned, text)
        return with_placeholders(text, self.placeholders)

    def _mentioned(self, found: re.Match[str]) -> str:
        if person := found["person"]:
            return "@" + self._final_name(clean(self.names.get(person) or found["label"] or SOMEONE))
        return found["emoji"] or "#channel"


def _lot(conversation: list[_Placed]) -> int:
    first = conversation[0]
    if math.isnan(first.time):
        opening = b"".join(message.text for message in conversation)[:OPENING_BYTES]
    else:
        opening = b"%.0f %s" % (first.time, first.text)
    return int.from_bytes(hashlib.blake2b(opening, digest_size=8).digest())
