"""The times of a log, however it spells them. Whether a date starts with its day or its month follows from them all."""

import functools
import math
import re
import warnings
from array import array
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
from dateutil import parser

from lm.data.reading.parsing import BadRecord

HOUR = 3600
DAY = 24 * HOUR
SPREADSHEET_DAYS = 30_000, 70_000  # a spreadsheet counts days, and these are 1982 and 2091
LATEST_SECOND = 10**11  # since 1970; a larger number counts in thousandths, or less

HALF = (
    r"(?i:a\.?\s?m\.?|午前|上午|凌晨|清晨|早上|오전|vorm\.|ص|ÖÖ|fm|π\.μ\."
    r"|p\.?\s?m\.?|午後|下午|中午|傍晚|晚上|오후|nachm\.|م|ÖS|em|μ\.μ\.)"
)
DATE = r"\d{1,4}[./年-] ?\d{1,2}[./月-] ?\d{1,4}[.日]?"
TIME_OF_DAY = rf"(?:{HALF}\s?)?\d{{1,2}}[:.]\d\d(?:[:.]\d\d)?(?:\s?{HALF})?"

# A phone writes its timestamps in its own language, digits and calendar, with invisible marks of direction.
MARKS = "\u200e\u200f\u061c\u202a-\u202e\u2066-\u2069"
ANY_DATE = rf"(?:[RH]|令和|平成|民國)?\d{{1,4}}(?:[{MARKS}]?[./年月년월-]\s?[{MARKS}]?\d{{1,4}}){{2}}"
ANY_CLOCK = r"\d\d?(?:[:.]|\sh\s)\d\d(?:(?:[:.]|\smin\s)\d\d)?"
# The words for the times of day, without their dots.
_BEFORE_NOON = re.compile(
    r"\b(?:a\s?m|vm|vorm|ap|dop|de\W*$|fm|fh|pg|sa|öö|πμ|дп|ص|ق\s?ظ|morning|morgens|mañana|manhã|madrugada"
    r"|pagi|утра|sf|pd|to|priešpiet|priekšp|претпл|үө)\b"
    r"|午前|上午|凌晨|清晨|早上|오전|새벽|सुबह|पूर्वाह्न|ก่อนเที่ยง|לפנה|ጥዋት|နံနက်|ກ່ອນທ່ຽງ|පෙව"
)
_AFTER_NOON = re.compile(
    r"\b(?:p\s?m|nm|nachm|ip|odp|pop|popiet|pēcp|попл|du|em|eh|ptg|ch|ös|μμ|пп|م|ب\s?ظ|afternoon|evening|abends"
    r"|(?:nach)?mittags|tarde|sore|дня|вечера|ym|md|tk|үх)\b"
    r"|午後|下午|中午|傍晚|晚上|오후|저녁|दोपहर|शाम|अपराह्न|หลังเที่ยง|אחה|ከሰዓት|ညနေ|ຫຼັງທ່ຽງ|පව"
)
_AT_NIGHT = re.compile("night|nachts|noche|noite|malam|ночи|밤|रात|রাত")
_MONTHS = "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"

_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?(?:[eE]\+?\d\d?)?")
_IN_DIGITS = re.compile(rf"(?P<date>{DATE})?[,،T\s]*+(?P<time>{TIME_OF_DAY})?[,\s]*+(?P<date_last>{DATE})?")
_DIGITS = re.compile(r"\d+")
_LEAP_YEAR = datetime(2000, 1, 1)  # for what a date does not say

# A time in seconds, read with the day first and with the month first. It is NaN where there is no such day.
Readings = tuple[float, float]


class Clock:
    """Takes the times of one file, in its order."""

    def __init__(self) -> None:
        self._readings = array("d")
        self._last: Readings = math.nan, math.nan
        self._fits = np.ones(2, bool)  # whether all the dates can start with the day, and whether with the month
        self._has_hours = False  # as in 10:00
        self._days_passed = 0  # in a log that has no dates

    def add(self, time: Any) -> None:
        """A message without a time takes that of the one before."""
        if isinstance(time, tuple):  # from `read_stamp`
            self._last = time
        elif time is not None and (text := str(time).strip()):
            self._last = self._checked(text)
            self._has_hours |= ":" in text
        self._readings.extend(self._last)

    def seconds(self) -> tuple[np.ndarray, bool]:
        """Return each message's time, or NaN for all, and whether the other reading of dates would reorder them."""
        both = np.array(self._readings).reshape(-1, 2).T
        # Messages before the first time get that one.
        fitting = [
            np.nan_to_num(times, nan=next(iter(times[~np.isnan(times)]), math.nan)) for times in both[self._fits]
        ]
        fitting.sort(key=lambda times: (_disorder(times), np.abs(np.diff(times)).sum()))
        best, other = fitting[0], fitting[-1]
        if not self._has_hours and ((best > SPREADSHEET_DAYS[0]) & (best < SPREADSHEET_DAYS[1])).all():
            return best * DAY, False
        orders_agree = np.array_equal(best.argsort(kind="stable"), other.argsort(kind="stable"))
        return best, _disorder(best) > 0 and not orders_agree

    def _checked(self, text: str) -> Readings:
        if not (found := read_time(text)):
            raise BadRecord(f"{text!r:.60} is not a time that lm knows. Write it as in 2024-03-01 10:00")
        day_first, month_first = found
        if day_first < 2 * DAY and ":" in text and not re.search(r"\d{4}", text):  # only the time of day
            if day_first + self._days_passed * DAY < self._last[0] - HOUR:
                self._days_passed += 1
            return (day_first + self._days_passed * DAY,) * 2
        if day_first != month_first:
            self._fits &= ~np.isnan(found)
            if not self._fits.any():
                raise BadRecord(f"the date in {text!r:.60} does not fit those before it. Write all as in 2024-03-01")
        return found


def read_time(text: str) -> Readings | None:
    """Parse a time. One without a zone counts as UTC, so that every machine reads it alike."""
    if _NUMBER.fullmatch(text) and math.isfinite(seconds := float(text.replace(",", "."))):
        while seconds > LATEST_SECOND:
            seconds /= 1000
        return seconds, seconds
    with suppress(ValueError):
        seconds = _seconds(datetime.fromisoformat(text))
        return seconds, seconds
    if (found := _IN_DIGITS.fullmatch(text)) and found.lastgroup:
        day_first, month_first = _midnights(day) if (day := found["date"] or found["date_last"]) else (0, 0)
        seconds = _since_midnight(found["time"]) if found["time"] else 0
        if math.isnan(day_first) and math.isnan(month_first):
            return None
        return day_first + seconds, month_first + seconds
    with suppress(ValueError, ArithmeticError), warnings.catch_warnings(action="ignore"):
        parse = functools.partial(parser.parse, text[:100], default=_LEAP_YEAR, tzinfos=lambda _, offset: offset or 0)
        return _seconds(parse(dayfirst=not text[:4].isdigit())), _seconds(parse(dayfirst=False))
    return None


@functools.lru_cache(4096)
def read_stamp(stamp: str) -> Readings:
    """Parse the time of a log that is in order. It only has to show the pauses, so any calendar counts like ours."""
    day = re.search(ANY_DATE, stamp)
    rest = stamp.replace(day[0], " ") if day else stamp
    seconds = _since_midnight(rest)
    day_first, month_first = _days(day[0] if day else _words(rest))
    return day_first * DAY + seconds, month_first * DAY + seconds


@functools.lru_cache(4096)
def _days(text: str) -> list[int]:
    """Count the days since 1970, with the day first and with the month first."""
    numbers = [int(digits[:4]) for digits in _DIGITS.findall(text)]
    if len(numbers) < 3:  # the month has a name, and the year may be missing
        day, year, *_ = *numbers, _LEAP_YEAR.year, _LEAP_YEAR.year
        month = next((number for number, name in enumerate(_MONTHS, start=1) if name in text), 1)
        dates = [(year, month, day)]
    elif numbers[0] > 31 or text[0].isalpha():  # the year comes first, perhaps after its era
        dates = [(numbers[0], numbers[1], numbers[2])]
    else:
        first, second, year = numbers[:3]
        dates = [(year, month, day) for month, day in ((second, first), (first, second)) if month <= max(12, day)]
    days = []
    for year, month, day in dates[0], dates[-1]:
        months = 12 * (year - 1970 if year > 99 else year + 30) + month - 1
        days.append(int(np.datetime64(months, "M").astype("datetime64[D]").astype(int)) + day - 1)
    return days


def _seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


@functools.lru_cache(4096)
def _midnights(text: str) -> Readings:
    parts = _DIGITS.findall(text)
    first, second, third = map(int, parts)
    if len(parts[0]) > 2:
        return (_midnight(first, second, third),) * 2
    year = third if third > 99 else 2000 + third
    return _midnight(year, second, first), _midnight(year, first, second)


def _midnight(year: int, month: int, day: int) -> float:
    try:
        return _seconds(datetime(year, month, day))
    except ValueError:
        return math.nan


@functools.lru_cache(4096)
def _since_midnight(text: str) -> int:
    hour, minute, *second = map(int, _DIGITS.findall(re.findall(ANY_CLOCK, text)[0]))
    words = _words(text)
    is_night = _AT_NIGHT.search(words)
    if _AFTER_NOON.search(words) or (is_night and hour % 12 > 5):
        hour = hour % 12 + 12
    elif is_night or _BEFORE_NOON.search(words):
        hour %= 12
    return hour * HOUR + minute * 60 + sum(second)


def _words(stamp: str) -> str:
    return re.sub(ANY_CLOCK, " ", stamp).lower().replace(".", "").strip()


def _disorder(times: np.ndarray) -> int:
    """Count the steps that go against the direction of most."""
    steps = np.diff(times)
    return int(min((steps > 0).sum(), (steps < 0).sum()))
