"""The placeholders for a log's links, addresses, phone numbers and attachments, and for its speakers' names."""

import re
from collections import Counter
from collections.abc import Callable

from lm.data.speakers import ASSISTANT, SOMEONE, USER

LINK = "<|link|>"
EMAIL = "<|email|>"
PHONE = "<|phone|>"
ATTACHMENT = "<|attachment|>"
PLACEHOLDERS = LINK, EMAIL, PHONE, ATTACHMENT
# A model reads these, and never writes them.
# Each is one token, with any space before it: a model that had learnt to write that space would have to fill it.
SYMBOLS = (*PLACEHOLDERS, *(" " + placeholder for placeholder in PLACEHOLDERS))

# These stand for the other speakers, the latest first. Each has three bytes, and a shorter name stays as it is.
MENTIONS = "⓵⓶⓷⓸⓹⓺⓻⓼⓽⓾⓫⓬⓭⓮⓯⓰⓱⓲⓳⓴"
READS_MENTIONS = "<|mentions|>"  # No text has this token. It shows that a tokenizer's model was trained on those.

FEWEST_DIGITS = 9
FEWEST_DIGITS_AFTER_PLUS = 7

# Chinese and Japanese put no space around an address, so their letters are never part of one.
_LETTER = r"[^\W\u2e80-\U0010ffff]"
_LABEL = rf"(?:{_LETTER}|-){{1,63}}"
_REST = r"""[^\s<>"\u2e80-\U0010ffff]*[^\s<>"'.,;:!?)\]*_|\u2e80-\U0010ffff]"""
_START = rf"(?<!{_LETTER})(?<![.-])"
_MENTION = re.compile(r"<(?:@[!&]?(?P<person>\w+)(?:\|(?P<label>[^<>]*))?|a?(?P<emoji>:\w+:)\d+|#\d+)>")
_WORD = re.compile(rf"(<\|\w+\|>|{_LETTER}+)")
_EDGE = "\uffff"  # This marks the edge of a word. Unicode keeps the code for a program's own use.
_MAY_BE_PRIVATE = re.compile(r"[.@]\w|://|\d\D{0,3}\d\D{0,3}\d")
_EMAIL = re.compile(
    rf"(?:mailto:)?(?:{_LETTER}|[.+%'-]){{1,64}}@{_LABEL}(?:\.{_LABEL}){{0,8}}\.[^\W\d_\u2e80-\U0010ffff]{{2,24}}"
)
_WITH_SCHEME = re.compile(rf"(?:(?:https?|ftps?|wss?)://|(?<!{_LETTER})www\.){_REST}", re.IGNORECASE)
_BARE_LINK = re.compile(
    rf"{_START}(?:{_LABEL}\.){{1,8}}(?:[a-z]{{2,12}}/{_REST}|(?:com|org|net|edu|gov|io)(?:\.[a-z]{{2}})?(?!{_LETTER}))"
)
_DIGITS = re.compile(
    r"(?<![A-Za-z\d$€£¥])(?<!\d:)(?<!:\d\d\.)[+＋]?\(?\d(?:[ \u00a0().\-\u2010-\u2015−－ー/]{0,3}\d){6,}"
)
_OTHER_NUMBER = re.compile(
    r"(?:19|20)\d\d([-./])\d\d?\1\d\d?(?!\d).*"  # a date
    r"|\d\d?([-./])\d\d?\2(?:19|20)\d\d(?!\d).*"
    r"|\d+\.\d+"
    r"|[1-9].*[ .]000"
    r"|(?:(?:19|20)\d\d\D*)+"  # years
    r"|(?:[1-9]\d?\D+){5,}\d\d?"  # a list of small numbers
)


def normalize_message(text: str, name_of: Callable[[str, str], str] = lambda person, label: label) -> str:
    """Put in names for mentions, and placeholders. `name_of` gets a person's id and what the text calls them."""

    def mentioned(found: re.Match[str]) -> str:
        if person := found["person"]:
            return "@" + name_of(person, found["label"] or SOMEONE)
        return found["emoji"] or "#channel"

    return with_placeholders(_MENTION.sub(mentioned, text))


def with_placeholders(text: str) -> str:
    """Replace links, addresses and phone numbers."""
    if not _MAY_BE_PRIVATE.search(text):
        return text
    for sign, pattern, placeholder in ("", _WITH_SCHEME, LINK), ("@", _EMAIL, EMAIL), (".", _BARE_LINK, LINK):
        if sign in text:
            text = pattern.sub(placeholder, text)
    return _DIGITS.sub(_without_phone, text)


def _without_phone(found: re.Match[str]) -> str:
    number = found[0]
    digits = sum(map(str.isdigit, number))
    if number[0] in "+＋":
        return PHONE if digits >= FEWEST_DIGITS_AFTER_PLUS else number
    return number if digits < FEWEST_DIGITS or (digits < 40 and _OTHER_NUMBER.fullmatch(number)) else PHONE


class Mentions:
    """Follows a chat, and numbers the names in its messages by how lately each person has spoken.

    So a model learns to address whoever asked, and needs to know no name. Only earlier messages count, so a later
    export gives the same text.
    """

    def __init__(self) -> None:
        self.present: list[str] = []  # the latest speaker first
        # A word's uses, less the turns of a speaker of that name. Above 0, it is an ordinary word, such as "will".
        self._uses: Counter[str] = Counter()

    def others(self, speaker: str) -> list[str]:
        return [name for name in self.present if name != speaker][: len(MENTIONS)]

    def numbered(self, speaker: str, text: str) -> str:
        """Read the next message. A person is called by their whole name, or by its first word."""
        others = self.others(speaker)
        for mention, name in zip(MENTIONS, others, strict=False):
            if (first := first_name(name)) in text and self._is_name(first):
                whole_words = _with_edges(text).replace(_with_edges(name), mention).replace(_with_edges(first), mention)
                text = whole_words.replace(_EDGE, "")
        self.present = [speaker, *others]
        self._uses.update(_WORD.findall(text.lower()))
        self._uses[first_name(speaker).lower()] -= 1
        return text

    def _is_name(self, word: str) -> bool:
        is_long = len(word) > 1 and len(word.encode()) >= 3
        return is_long and self._uses[word.lower()] <= 0 and word.lower() not in (USER, ASSISTANT, SOMEONE)


def first_name(name: str) -> str:
    return name.partition(" ")[0]


def _with_edges(text: str) -> str:
    return _EDGE.join(_WORD.split(text))
