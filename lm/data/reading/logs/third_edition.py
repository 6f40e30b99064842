"""How lm 0.3 found the messages of WhatsApp and LINE. It is kept only to give stored runs their tokens.

Never correct it.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from lm.data.reading.logs.lines import LOG_LEVEL, Head, blocks, line_entry, whatsapp_entry, without_marks
from lm.data.reading.logs.messages import Entries, Message
from lm.data.reading.logs.times import DATE, TIME_OF_DAY

_STAMP = rf"{DATE}[,،]?\s[\u200e\u200f]?{TIME_OF_DAY}|{TIME_OF_DAY}, {DATE}"
WHATSAPP_HEAD = re.compile(rf"[\ufeff\u200e\u200f]*(?:\[({_STAMP})\]|({_STAMP})(?:\s[-–]|:))\s")
WHATSAPP_MEDIA = re.compile(r"<[^<>@/]+>$|[\u200e\u200f]?\S+\.\w{2,4} \([^()]+\)$|(live )?location: https://\S+$")
LINE_HEAD = re.compile(rf"({TIME_OF_DAY})\t")
LINE_DAY = re.compile(rf"(?:\w{{1,10}}[.,]{{1,2}} )?({DATE})(?: ?[(（]?[^\W\d]{{1,10}}[)）]?)?(?: BE)?\s*")


def _whatsapp(lines: Iterable[str]) -> Entries:
    for number, head, rest in blocks(lines, WHATSAPP_HEAD.match):
        if head:
            rest = re.sub(r":(\xa0|(?=\n)|$)", ": ", rest.rstrip(), count=1)
            yield number, whatsapp_entry(without_marks(head[1] or head[2]), rest, WHATSAPP_MEDIA)


def _is_whatsapp(top: Sequence[str]) -> bool:
    if not WHATSAPP_HEAD.match(top[0]):
        return False
    entries = [entry for _, entry in _whatsapp(top)]
    first_words = [entry.speaker.split(" ")[0] for entry in entries if isinstance(entry, Message)]
    could_be_any_log = re.match(r"\[\d{4}-\d+-\d+ ", top[0]) and isinstance(entries[0], Message)
    if could_be_any_log or any(map(LOG_LEVEL.fullmatch, first_words)):
        return False
    return 10 * len(first_words) >= len(entries)


def _line(lines: Iterable[str]) -> Entries:
    day = ""
    was_blank = False

    def head_of(line: str) -> Head:
        nonlocal was_blank
        found = LINE_HEAD.match(line) or (LINE_DAY.fullmatch(line) if was_blank or not day else None)
        was_blank = not line.strip()
        return found

    for number, head, rest in blocks(lines, head_of):
        if head and head.re is LINE_DAY:
            day = head[1]
        elif head:
            yield number, line_entry(f"{day} {head[1]}", rest)


def _is_line(top: Sequence[str]) -> bool:
    starts = [LINE_DAY.fullmatch(day) and LINE_HEAD.match(first) for day, first in pairwise(top[:5])]
    return any(starts) or (top[0].startswith("[LINE]") and any(map(LINE_HEAD.match, top)))


TEXT_EXPORTS = ("WhatsApp", _is_whatsapp, _whatsapp), ("LINE", _is_line, _line)
