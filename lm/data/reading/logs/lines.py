"""Logs in plain text: WhatsApp's, LINE's, DiscordChatExporter's, IRC's and the like, and any other by data.pattern."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from lm.data.reading.logs.messages import DISCORD_NOTICE, MEDIA, NOTICES, Entries, Entry, LeftOut, Message
from lm.data.reading.logs.times import ANY_CLOCK, ANY_DATE, DATE, HALF, MARKS, read_stamp

FEWEST_TIMED_LINES = 3
LONGEST_NAME = 60
MOST_PASTED_LINES = 20
LOG_LEVEL = re.compile(r"\b(TRACE|DEBUG|INFO|NOTICE|WARN|WARNING|ERROR|CRITICAL|FATAL)\b", re.IGNORECASE)
STARTS_WITH_TIME = re.compile(rf"\W{{0,2}}({DATE}|\d\d?:\d\d|[A-Z][a-z]{{2}} +\d\d? \d\d:\d\d)")

_WORDS = r"[^\d\[\]:\t\n–-]{0,24}?"  # such as "at", or "in the evening"
WHATSAPP_HEAD = re.compile(
    rf"[\ufeff{MARKS}]*(?P<bracket>\[[\ufeff{MARKS}]*)?"
    rf"(?:{ANY_DATE}{_WORDS}{ANY_CLOCK}|(?:{HALF}\s?)?{ANY_CLOCK}{_WORDS}{ANY_DATE})"
    rf"(?(bracket){_WORDS}\]|(?:{_WORDS}\s[{MARKS}]?(?P<dash>[-–])|(?:\s?{HALF})?:))\s"
)
LINE_HEAD = re.compile(rf"{_WORDS}{ANY_CLOCK}{_WORDS}\t")
_DATE_IN_WORDS = r"(?:[^\W\d]{3,9}\.? \d\d?,|\d\d?\.? [^\W\d]{3,9}\.?) \d{4}"
LINE_DAY = re.compile(rf'(?:Th \d, |[^\d\n"]{{0,14}}?)({ANY_DATE}|{_DATE_IN_WORDS})(?:[^\d\n"]{{0,14}}| Th \d)')
DISCORD_HEAD = re.compile(rf"\[[^\[\]]{{6,30}}?{ANY_CLOCK}{_WORDS}\]\s(?=\S)")
DISCORD_EXTRAS = re.compile(r"\n(\{(?:Attachments|Stickers|Embed|Reactions|Forwarded Message)\}|={62}) *\n")

# The first time of day in a line, with any date before it and any zone after it.
_STAMP = (
    r"(?>(?P<day>[^<\t]{0,40}?)(?P<time>\d\d?:\d\d(?::\d\d)?))(?:[.,]\d{1,9})?(?P<half>\s?[AaPp][Mm]\b)?"
    r"(?:Z|[+-]\d\d:?\d\d|[^\[\]<:]{1,20}(?=\]))?[\])]?(?: [-|])?[ \xa0]{0,20}"
)
# WeeChat puts the nick between tabs, and other clients put it in angle brackets, some with its host.
IRC_SPEECH = (
    rf"(?:{_STAMP}|\[?(?P<seconds>\d{{10}})\]? |\[[\d .:/T-]{{4,30}}\] )?"
    r"(?:(?P<angle>\t?<)|(?<=.)\t(?!\d))\s{0,20}[~&@%+]{0,3}"
    r"(?P<speaker>[^\s<>!*=-][^<>!\t]{0,40})(?(angle)(?:![^<>]{1,200})?>(?:\s|$)|\t)"
)
IRC_NOTICE = re.compile(rf"{_STAMP}\s{{0,2}}(?:-!-|\*\*\*|-->\s\D|<--|--\t|\*\t|\* .*[@#])|--- |\*{{4}} |Session ")
IRC_DAY = re.compile(r"(?:-|\*|#|Session )\D*(?<= )([A-Z][a-z]{2} [ \d]\d .{0,9}\d{4}|\d{4}-\d\d-\d\d)")
# What was said with /me. Other clients than irssi and WeeChat write their own notices in the same way.
IRC_ACTION = re.compile(r"^([^<*]{0,40}\d)(?:  \* |\t \*\t)(\S{1,40}) ")
IRC_STYLES = re.compile(r"\x1b\[[\d;]{0,20}m|\x03(?:\d\d?(?:,\d\d?)?)?|[\x02\x0f\x11\x16\x1d-\x1f]")
NAME_AND_COLON = rf"(?=\W?(?:\w{{3}},? )?\d){_STAMP}(?P<speaker>\w(?:[^\s:\[\]()<>]{{0,30}}+ ?){{0,3}}):\s"

# Chat programs write these themselves, and their exports do not set them apart from what people said.
WHATSAPP_EDITED = re.compile(
    r"\s[\u200e\u200f]?<[^<>]{0,80}(edit|bearbeitet|modifi|bewerkt|измен|編集|编辑|수정)[^<>]{0,80}>$"
)
WHATSAPP_ATTACHED = re.compile(r"\s?[\u200e\u200f](<[^<>]+>|\w+( \w+){1,2})$")
WHATSAPP_NOTICE = re.compile(
    r"(null|This message was deleted|You deleted this message|Missed (group )?(voice|video) call"
    r"|Messages .{0,60}end-to-end encrypt.*"
    r"|Waiting for this message.*|Diese Nachricht wurde gelöscht|Du hast diese Nachricht gelöscht"
    r"|Se eliminó este mensaje|Eliminaste este mensaje|Ce message a été supprimé|Vous avez supprimé ce message"
    r"|Mensagem apagada|Você apagou esta mensagem|Questo messaggio è stato eliminato|Dit bericht is verwijderd"
    r"|Данное сообщение удалено|Pesan ini dihapus|このメッセージは削除されました)[.。]?"
)
LINE_MEDIA = re.compile(
    r"\[[^\[\]\n]{1,20}\]|(☎|\[(位置情報|Location|連絡先|Contact|アルバム|Albums?|ファイル|File)\]).*", re.DOTALL
)

# The third edition of the reader uses those above, so more wordings go below.

WHATSAPP_MEDIA = re.compile(
    r"\W{0,2}(?:<(?![a-z]+>|3)[^<>@/]+>"  # <Media omitted>, but not <sigh>
    r"|[A-Z]{3}-\d{8}-WA\d+\.\w* \([^()]+\)"
    r"|.{1,200}\.\w{2,4} \([^()]{0,20}"
    r"(attach|angehängt|adjunt|joint|anex|allegat|bijgev|добавлен|添付|附件|첨부|lampir)[^()]{0,20}\)"
    r"|[^\s:]{1,20}(?: location)? ?: https://(maps\.google\.com/\?q=[-\d.,]+|foursquare\.com/v/\S+)"
    r"|(image|video|audio|sticker|GIF|document|Contact card) omitted|(Bild|Video|Audio|Sticker|GIF) weggelassen)$"
)
WHATSAPP_OPENING = re.compile("WhatsApp|end-to-end|Ende-zu-Ende|extremo a extremo|bout en bout|ponta a ponta|сквозн")
# This one starts where a speaker's name would.
WHATSAPP_NOTICE_LINE = re.compile(
    r"(?:[^\s:]{1,40} ){6}"  # a sentence, and no name
    r"|(?=(?:[^\s:]{1,40} ){5})[^:]{0,80}"
    r"(?i:communit|comunidad|communaut|сообществ|komunitas|topluluk|społeczno|yhteisö)"
    r"|Welcome to the |[^:]{1,60} (?:changed|added|created|joined|removed|pinned|geändert|hinzugefügt|cambió|añadió"
    r"|alterou|adicionou|modifié|ajouté|изменила?|добавила?)\b"
    r"|(?=[^:]{15})[^:]{0,80}(?:コミュニティ|社群|커뮤니티)"
    r"|[^:]{1,60}:\s(?:"
    # A poll has a heading, a question, and options with their votes.
    r"[^\s:]{1,20}\s?[:：] *\n.*\n([^\s:]{1,20}\s?[:：]).*[(（][^()\n]{1,30}[)）] *"
    r"(?:\n\1(?>.*[(（][^()\n]{1,30}[)）]) *)+\Z"
    r"|EVENT: .*\nEvent Start time: "
    r"|(.{1,200})\.\w{2,4} \([^()]{1,40}\)\n\2(?:\.\w{2,4})?\Z"  # a document, and its title
    r"|(?i:live location shared|Live-Standort wird geteilt|ubicación en tiempo real compartida"
    r"|localização em tempo real compartilhada|(?:position|localisation) en direct partagée"
    r"|posizione in tempo reale condivisa|live locatie gedeeld|Verpasster (?:Sprach|Video)anruf)\.?\Z)"
)
# LINE gives some notices a sender, whom their text names again.
LINE_NOTICE = re.compile(
    r"([^\t\n]{1,60})\t(?:[\u2068\u2069]*(?:\1|You)[\u2068\u2069]*"
    r"(?: (?:created|added|deleted|changed|renamed|removed) .{0,80}\balbum\b.{0,120}\."
    r"| unsent a message\.| (?:joined|left) the (?:group|chat)\.| invited .{1,200} to the group\."
    r"|が.{0,80}(?:アルバム|グループ|ノート|メッセージの送信).{0,80}ました。?|\s?已.{0,40}(?:相簿|相册|收回訊息|群組).{0,40}"
    r"|\s?님이 .{0,40}(?:앨범|그룹).{0,40}습니다\.?|\s?(?:สร้าง|เพิ่ม).{0,40}อัลบั้ม.{0,40})"
    r"|アルバムを作成しました|メッセージの送信を取り消しました)\s*\Z"
    r'|[^\t\n]{1,60}\t"?\[(?:Poll|投票|Event|イベント|相簿|位置訊息|앨범)\]'
)
LINE_EMOJI = re.compile(r"\((?:emoji|絵文字|表情貼|이모티콘|อิโมจิ)\)")

Head = re.Match[str] | None


def blocks(lines: Iterable[str], head_of: Callable[[str], Head]) -> Iterator[tuple[int, Head, str]]:
    """Give each message's line number, its head, and its text. A head is the timestamp that starts a message."""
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


def _style(stamp: str) -> str:
    """Reduce a timestamp to what all in one file share: punctuation, the year's length, and where words stand."""
    stamp = re.sub(rf"[\s\ufeff{MARKS}]", "", re.sub(r"\d{1,2}", "0", stamp.replace("–", "-")))
    return re.sub(r"[^0,،./:\[\]()-][^0,،:\[\]()-]*", "a", stamp)


def _in_one_style(pattern: re.Pattern[str]) -> Callable[[str], Head]:
    """A line with another style of timestamp than the first was pasted into a message."""
    first = ""

    def head_of(line: str) -> Head:
        nonlocal first
        if found := pattern.match(line):
            style = _style(found[0])
            first = first or style
        return found if found and style == first else None

    return head_of


def _whatsapp(lines: Iterable[str]) -> Entries:
    for number, head, rest in blocks(lines, _in_one_style(WHATSAPP_HEAD)):
        if sum(map(bool, map(WHATSAPP_HEAD.match, rest.split("\n")))) > MOST_PASTED_LINES:
            yield (
                number,
                LeftOut("Kept messages that hold many lines with other timestamps, and may be a second export"),
            )
        rest = re.sub(r"^\W{0,2}~\s", "", rest).rstrip()  # the sign of a name that is not among the contacts
        if head and not WHATSAPP_NOTICE_LINE.match(without_marks(rest).replace("\xa0", " ")):
            # An iPhone puts a mark before whatever WhatsApp itself wrote. On Android one means nothing.
            # Nor does it before a mention.
            rest = without_marks(rest) if head["dash"] else rest.replace(": \u200e@", ": @", 1)
            rest = re.sub(r":(\s|$)", ": ", rest, count=1)
            yield number, whatsapp_entry(read_stamp(head[0]), rest, WHATSAPP_MEDIA)
        elif rest:
            yield number, LeftOut(NOTICES, rest)


def whatsapp_entry(time: Any, rest: str, media: re.Pattern[str]) -> Entry:
    speaker, colon, text = rest.partition(": ")
    is_in_a_quote = sum(map(speaker.count, '"“”„«»')) % 2  # as in: Ann changed the subject to "Plan: May"
    if not colon or "\n" in speaker or is_in_a_quote or len(speaker) > LONGEST_NAME:
        return LeftOut(NOTICES, rest)
    text = WHATSAPP_EDITED.sub("", text.strip())
    first, _, caption = text.partition("\n")
    if media.match(first):
        return Message(speaker, without_marks(caption), time, has_attachment=True)
    if text.startswith("\u200e") or WHATSAPP_NOTICE.fullmatch(without_marks(text)):
        return LeftOut("Left out system notices and media", text)
    text, attached = WHATSAPP_ATTACHED.subn("", text)
    if attached and " • " in text:  # a document's name and its pages
        return LeftOut(MEDIA, text)
    return Message(speaker.removeprefix("~\u202f"), without_marks(text), time, has_attachment=bool(attached))


def without_marks(text: str) -> str:
    return text if text.isascii() else re.sub("[\u200e\u200f\u2068\u2069]", "", text)


def _is_whatsapp(top: Sequence[str]) -> bool:
    heads = [head for head in map(WHATSAPP_HEAD.match, top) if head]
    if not (WHATSAPP_HEAD.match(top[0]) or 2 * len(heads) > len(top)) or LOG_LEVEL.search(heads[0][0]):
        return False
    entries = [entry for _, entry in _whatsapp(top)]
    return 10 * len(_speakers(entries)) >= len(entries) or bool(WHATSAPP_OPENING.search(top[0]))


def _speakers(entries: Iterable[Entry]) -> list[str]:
    """List the speaker of each message, or none at all in a program's log."""
    speakers = [entry.speaker for entry in entries if isinstance(entry, Message)]
    return [] if any(map(LOG_LEVEL.match, speakers)) else speakers


def _line(lines: Iterable[str]) -> Entries:
    day = ""
    for number, head, rest in blocks(lines, LINE_HEAD.match):
        time = read_stamp(f"{day} {head[0]}") if head else None
        # A day's heading stands between a blank line and the day's first message.
        said, _, last = rest.rstrip().rpartition("\n\n" if head else "\n")
        if (said or not head) and (found := LINE_DAY.fullmatch(last.strip())):
            day, rest = found[1], said
        if head and LINE_NOTICE.match(rest.replace("\xa0", " ")):
            yield number, LeftOut(NOTICES, rest)
        elif head:
            yield number, line_entry(time, LINE_EMOJI.sub("", rest))


def line_entry(time: Any, rest: str) -> Entry:
    speaker, tab, text = rest.rstrip().partition("\t")
    if "\n" in text and text.startswith('"') and text.endswith('"'):
        text = text[1:-1].replace('""', '"')
    if not (tab and speaker) or "\n" in speaker:
        return LeftOut(NOTICES, rest)
    return LeftOut(MEDIA) if LINE_MEDIA.fullmatch(text) else Message(speaker, text, time)


def _is_line(top: Sequence[str]) -> bool:
    starts = [LINE_DAY.fullmatch(day.strip()) and LINE_HEAD.match(first) for day, first in pairwise(top[:5])]
    return any(starts) or (top[0].startswith("[LINE]") and any(map(LINE_HEAD.match, top)))


def _discord(lines: Iterable[str]) -> Entries:
    for number, head, rest in blocks(lines, _in_one_style(DISCORD_HEAD)):
        if head:
            said, *extras = DISCORD_EXTRAS.split(rest)
            speaker, _, text = said.partition("\n")
            if DISCORD_NOTICE.fullmatch(text.strip()):
                yield number, LeftOut(NOTICES, text)
            else:
                has_attachment = "{Attachments}" in extras or "{Stickers}" in extras
                speaker = speaker.strip().removesuffix("(pinned)")
                yield number, Message(speaker, text, read_stamp(head[0]), None, has_attachment)
    if not re.search(r"={62} *\nExported\s", rest):
        yield number, LeftOut("Read exports that are incomplete, since they lack their closing lines")


def _is_discord(top: Sequence[str]) -> bool:
    return bool(re.match(r"={62} *\nGuild:", "".join(top)))


def _line_log(lines: Iterable[str], heads: str) -> Entries:
    """A head without a speaker starts a notice."""
    day = ""
    lines = (IRC_ACTION.sub(r"\1 <\2> /me ", IRC_STYLES.sub("", line)) for line in lines)
    for number, head, rest in blocks(lines, re.compile(heads).match):
        if head and head["speaker"]:
            parts = head.groupdict("")
            time = parts.get("seconds") or parts["time"] + parts["half"]
            own_day = parts["day"] if re.search(r"\d", parts["day"]) else day
            yield number, Message(parts["speaker"], rest, read_stamp(f"{time} {own_day}") if own_day else time)
        elif rest.strip():
            day = found[1] if (found := IRC_DAY.match(rest)) else day
            yield number, LeftOut(NOTICES, rest)


_irc = partial(_line_log, heads=IRC_SPEECH + "|")
_names_and_colons = partial(_line_log, heads=NAME_AND_COLON + r"|(?=[\[(]?\d[\d/.T -]{0,12}:\d\d|# |--- )")


def _is_irc(top: Sequence[str]) -> bool:
    top = [IRC_STYLES.sub("", line) for line in top]
    said = [found for found in map(re.compile(IRC_SPEECH).match, top) if found]
    notices = [found for found in map(IRC_NOTICE.match, top) if found]
    # Markup has angle brackets too, and a table has tabs.
    is_sure = any(found["time"] for found in notices) or any(found["time"] and found["angle"] for found in said)
    return 2 * (len(said) + len(notices)) > len(top) and (
        is_sure or ("</" not in "".join(top) and _take_turns(_irc, top))
    )


def _has_names_and_colons(top: Sequence[str]) -> bool:
    said = sum(map(bool, map(re.compile(NAME_AND_COLON).match, top)))
    return 3 * said > len(top) and _take_turns(_names_and_colons, top)


def _take_turns(read: Callable[[Iterable[str]], Entries], top: Sequence[str]) -> bool:
    speakers = _speakers(entry for _, entry in read(top))
    return 1 < len(set(speakers)) < len(speakers)


def by_pattern(pattern: re.Pattern[str], path: Path, lines: Iterable[str]) -> Entries:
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


# Each has a name, a test of a file's first lines that are not blank, and a reader.
TEXT_EXPORTS = (
    ("DiscordChatExporter", _is_discord, _discord),
    ("LINE", _is_line, _line),
    ("IRC", _is_irc, _irc),
    ("WhatsApp", _is_whatsapp, _whatsapp),
    ("lines with a time and a name", _has_names_and_colons, _names_and_colons),
)
