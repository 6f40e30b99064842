"""Logs in plain text: WhatsApp's, LINE's, and any other by data.pattern."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from lm.data.reading.logs.messages import MEDIA, NOTICES, Entries, Entry, LeftOut, Message
from lm.data.reading.logs.times import DATE, TIME_OF_DAY, read_time

FEWEST_TIMED_LINES = 3
LONGEST_NAME = 60
LOG_LEVELS = {"TRACE", "DEBUG", "INFO", "NOTICE", "WARN", "WARNING", "ERROR", "CRITICAL", "FATAL"}
STARTS_WITH_TIME = re.compile(rf"\W{{0,2}}({DATE}|\d\d?:\d\d|[A-Z][a-z]{{2}} +\d\d? \d\d:\d\d)")
USUAL_PATTERNS = [
    rf"^{time}{speaker} (?P<text>.*)"
    for time in (r"\[(?P<time>[^]]+)\]\s+", r"(?P<time>\S+)\s+", r"(?P<time>\S+ \S+)\s+")
    for speaker in ("<[ @+]?(?P<speaker>[^>]+)>", "(?P<speaker>[^:<]+):")
]

_MARKS = "\u200e\u200f"  # of direction. An iPhone puts one before whatever WhatsApp itself wrote.
_STAMP = rf"{DATE}[,،]?\s[{_MARKS}]?{TIME_OF_DAY}|{TIME_OF_DAY}, {DATE}"
WHATSAPP_LINE = re.compile(rf"[\ufeff{_MARKS}]*(?:\[(?P<bracketed>{_STAMP})\]|(?P<dashed>{_STAMP})(?:\s[-–]|:))\s")
WHATSAPP_MEDIA = re.compile(rf"<[^<>@/]+>$|[{_MARKS}]?\S+\.\w{{2,4}} \([^()]+\)$|(live )?location: https://\S+$")
WHATSAPP_EDITED = re.compile(rf"\s[{_MARKS}]?<[^<>]*(edit|bearbeitet|modifi|bewerkt|измен|編集|编辑|수정)[^<>]*>$")
WHATSAPP_ATTACHED = re.compile(rf"\s?[{_MARKS}](<[^<>]+>|\w+( \w+){{1,2}})$")
WHATSAPP_NOTICE = re.compile(
    r"(null|This message was deleted|You deleted this message|Missed (group )?(voice|video) call"
    r"|Messages .{0,60}end-to-end encrypt.*"
    r"|Waiting for this message.*|Diese Nachricht wurde gelöscht|Du hast diese Nachricht gelöscht"
    r"|Se eliminó este mensaje|Eliminaste este mensaje|Ce message a été supprimé|Vous avez supprimé ce message"
    r"|Mensagem apagada|Você apagou esta mensagem|Questo messaggio è stato eliminato|Dit bericht is verwijderd"
    r"|Данное сообщение удалено|Pesan ini dihapus|このメッセージは削除されました)[.。]?"
)
LINE_MESSAGE = re.compile(rf"({TIME_OF_DAY})\t")
LINE_DAY = re.compile(rf"(?:\w{{1,10}}[.,]{{1,2}} )?({DATE})(?: ?[(（]?[^\W\d]{{1,10}}[)）]?)?(?: BE)?\s*")
LINE_MEDIA = re.compile(
    r"\[[^\[\]\n]{1,20}\]|(☎|\[(位置情報|Location|連絡先|Contact|アルバム|Albums?|ファイル|File)\]).*", re.DOTALL
)


def _whatsapp(lines: Iterable[str]) -> Entries:
    for number, head, rest in _blocks(lines, WHATSAPP_LINE.match):
        if head:
            yield number, _whatsapp_message(_without_marks(head["bracketed"] or head["dashed"]), rest.rstrip())


def _whatsapp_message(time: str, rest: str) -> Entry:
    speaker, colon, text = re.sub(r":(\xa0|(?=\n)|$)", ": ", rest, count=1).partition(": ")
    is_in_a_quote = sum(map(speaker.count, '"“”„«»')) % 2  # as in: Ann changed the subject to "Plan: May"
    if not colon or "\n" in speaker or is_in_a_quote or len(speaker) > LONGEST_NAME:
        return LeftOut(NOTICES, rest)
    text = WHATSAPP_EDITED.sub("", text.strip())
    first, _, caption = text.partition("\n")
    if WHATSAPP_MEDIA.match(first):
        return Message(speaker, _without_marks(caption), time, has_attachment=True)
    if text.startswith("\u200e") or WHATSAPP_NOTICE.fullmatch(_without_marks(text)):
        return LeftOut("Left out notices and media", text)
    text, attached = WHATSAPP_ATTACHED.subn("", text)
    if attached and " • " in text:  # a document's name and its pages
        return LeftOut(MEDIA, text)
    return Message(speaker.removeprefix("~\u202f"), _without_marks(text), time, has_attachment=bool(attached))


def _without_marks(text: str) -> str:
    return text if text.isascii() else re.sub(f"[{_MARKS}\u2068\u2069]", "", text)


def is_named_by_whatsapp(path: Path) -> bool:
    return path.name == "_chat.txt" or "whatsapp" in path.name.lower()


def _is_whatsapp(top: Sequence[str]) -> bool:
    if not (head := WHATSAPP_LINE.match(top[0])):
        return False
    entries = [entry for _, entry in _whatsapp(top)]
    if any(isinstance(entry, Message) and entry.speaker.upper().split(" ")[0] in LOG_LEVELS for entry in entries):
        return False
    could_be_any_log = re.match(r"\[\d{4}-\d+-\d+ ", head[0]) and isinstance(entries[0], Message)
    return not could_be_any_log and 10 * sum(isinstance(entry, Message) for entry in entries) >= len(entries)


def _line(lines: Iterable[str]) -> Entries:
    day = ""
    was_blank = False

    def head_of(line: str) -> re.Match[str] | None:
        nonlocal was_blank
        found = LINE_MESSAGE.match(line) or (LINE_DAY.fullmatch(line) if was_blank or not day else None)
        was_blank = not line.strip()
        return found

    for number, head, rest in _blocks(lines, head_of):
        if not head:
            continue  # the title, and when it was saved
        if head.re is LINE_DAY:
            day = head[1]
            continue
        speaker, tab, text = rest.rstrip().partition("\t")
        if "\n" in text and text.startswith('"') and text.endswith('"'):
            text = text[1:-1].replace('""', '"')
        if not (tab and speaker) or "\n" in speaker:
            yield number, LeftOut(NOTICES, rest)
        elif LINE_MEDIA.fullmatch(text):
            yield number, LeftOut(MEDIA)
        else:
            yield number, Message(speaker, text, f"{day} {head[1]}")


def _is_line(top: Sequence[str]) -> bool:
    starts = [LINE_DAY.fullmatch(day) and LINE_MESSAGE.match(first) for day, first in pairwise(top[:5])]
    return any(starts) or (top[0].startswith("[LINE]") and any(map(LINE_MESSAGE.match, top)))


def _blocks(
    lines: Iterable[str], head_of: Callable[[str], re.Match[str] | None]
) -> Iterator[tuple[int, re.Match[str] | None, str]]:
    """Each line that has a head: its number, that head, and the text from there up to the next."""
    start = 1
    head = None
    parts: list[str] = []
    for number, line in enumerate(lines, start=1):
        if found := head_of(line):
            yield start, head, "".join(parts)
            start, head, parts = number, found, [line[found.end() :]]
        else:
            parts.append(line)
    yield start, head, "".join(parts)


def by_pattern(lines: Iterable[str], pattern: re.Pattern[str], path: Path) -> Entries:
    for number, line in enumerate(lines, start=1):
        found = pattern.search(line.rstrip("\n"))
        if found and found["speaker"]:
            groups = found.groupdict()
            time = " ".join(filter(None, map(groups.get, ("date", "time"))))
            yield number, Message(found["speaker"], found["text"] or "", time, (path, groups.get("channel")))
        elif line.strip():
            yield number, LeftOut("Left out lines that data.pattern does not match", line)


def looks_like_a_log(top: Sequence[str]) -> bool:
    timed = sum(bool(STARTS_WITH_TIME.match(line)) for line in top)
    return timed >= FEWEST_TIMED_LINES and 2 * timed > len(top)


def describing(top: Sequence[str]) -> str:
    """How to name a pattern for these lines, with one that works if it is among the usual."""

    def messages_read(pattern: str) -> int:
        found = filter(None, (re.search(pattern, line) for line in top))
        return sum(bool(read_time(each["time"])) and each["speaker"].upper() not in LOG_LEVELS for each in found)

    best = max(USUAL_PATTERNS, key=messages_read)
    if 3 * messages_read(best) > len(top):
        return f"set 'data.pattern={best}'"
    return "set data.pattern to a regular expression for one line, with the groups speaker, text and time"


class TextExport(NamedTuple):
    name: str
    fits: Callable[[Sequence[str]], bool]  # given the first lines that are not blank
    read: Callable[[Iterable[str]], Entries]


TEXT_EXPORTS = TextExport("WhatsApp", _is_whatsapp, _whatsapp), TextExport("LINE", _is_line, _line)
