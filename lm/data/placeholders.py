"""What stands in a log for links, addresses, phone numbers and attachments. A model reads but never writes one."""

import re
from collections import Counter
from collections.abc import Callable

from lm.data.speakers import SOMEONE

LINK = "<|link|>"
EMAIL = "<|email|>"
PHONE = "<|phone|>"
ATTACHMENT = "<|attachment|>"
PLACEHOLDERS = LINK, EMAIL, PHONE, ATTACHMENT
# Each is one token, with any space before it: a model that had learnt to write that space would have to fill it.
SYMBOLS = (*PLACEHOLDERS, *(" " + placeholder for placeholder in PLACEHOLDERS))

FEWEST_DIGITS = 9
FEWEST_DIGITS_AFTER_PLUS = 7

# Chinese and Japanese put no space around an address, so their letters are never part of one.
_LETTER = r"[^\W\u2e80-\U0010ffff]"
_LABEL = rf"(?:{_LETTER}|-){{1,63}}"
_REST = r"""[^\s<>"\u2e80-\U0010ffff]*[^\s<>"'.,;:!?)\]*_|\u2e80-\U0010ffff]"""
_START = rf"(?<!{_LETTER})(?<![.-])"
_MENTION = re.compile(r"<(?:@[!&]?(?P<person>\w+)(?:\|(?P<label>[^<>]*))?|a?(?P<emoji>:\w+:)\d+|#\d+)>")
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


def normalize_message(
    text: str,
    counts: Counter[str] | None = None,
    name_of: Callable[[str, str], str] = lambda person, label: label,
) -> str:
    """Put in names for mentions, and placeholders. `name_of` gets a person's id and what the text calls them."""

    def mentioned(found: re.Match[str]) -> str:
        if person := found["person"]:
            return "@" + name_of(person, found["label"] or SOMEONE)
        return found["emoji"] or "#channel"

    return with_placeholders(_MENTION.sub(mentioned, text), Counter() if counts is None else counts)


def with_placeholders(text: str, counts: Counter[str]) -> str:
    """Replace links, addresses and phone numbers, and add them to `counts`."""
    if not _MAY_BE_PRIVATE.search(text):
        return text

    def phone(found: re.Match[str]) -> str:
        is_phone = _is_phone(found[0])
        counts[PHONE] += is_phone
        return PHONE if is_phone else found[0]

    for sign, pattern, placeholder in ("", _WITH_SCHEME, LINK), ("@", _EMAIL, EMAIL), (".", _BARE_LINK, LINK):
        if sign in text:
            text, count = pattern.subn(placeholder, text)
            counts[placeholder] += count
    return _DIGITS.sub(phone, text)


def _is_phone(number: str) -> bool:
    digits = sum(map(str.isdigit, number))
    if number[0] in "+＋":
        return digits >= FEWEST_DIGITS_AFTER_PLUS
    return digits >= FEWEST_DIGITS and not (digits < 40 and _OTHER_NUMBER.fullmatch(number))
