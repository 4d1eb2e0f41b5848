"""Parses times in the forms that people have them in, to microseconds since 1970.

A time with no zone is taken as UTC.
"""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from beam_pipelines.core.reading.posts import (
    UNCLEAR_DATE_ORDER,
    Fields,
    FormatError,
    replace_undecodable,
)

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_SECONDS = (631_152_000, 4_102_444_800)  # Only a number from 1990 to 2100 is a time.
_SERIAL_DAYS = (32_874, 73_051)  # The same years, in the days that spreadsheets count.
_SERIAL_OF_1970 = 25_569

_MAX_TIME_CHARACTERS = 70

_NUMBER = re.compile(r"(\d+)(?:[.,](\d+))?")
_TIME_OF_DAY = re.compile(
    r"(?<!\d)(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?\s*(?:([ap])\.? ?m\b\.?)?"
    r"\s*(?:(?:utc|gmt)?([-+])(\d\d?):?(\d\d)?\b)?"
)
_DOTTED_TIME = re.compile(r"(?<=\d{4} )(\d\d?)\.(\d\d)(?:\.(\d\d))?$")
# How each month's name starts in English, Italian, Spanish, Portuguese, French and German.
_MONTH_NAMES = (
    *("jan|gen|ene|jän", "feb|fev|fév", "mar|mär|mrz", "apr|abr|avr", "may|mag|mai"),
    *("jun|giu|juin", "jul|lug|juil", "aug|ago|aoû|aou", "sep|set", "oct|ott|out|okt", "nov"),
    "dec|dic|dez|déc",
)
_MONTH = re.compile(r"\b(?:" + "|".join(f"({names})" for names in _MONTH_NAMES) + ")")
_ENGLISH_MONTHS = {names[:3].title(): n for n, names in enumerate(_MONTH_NAMES, 1)}
_TWITTER = re.compile(r"\w{3} (\w{3}) (\d\d) ([\d:]{8}) \+0000 (\d{4})")
_ZONE_HOURS = {
    "bst": 1,
    "cet": 1,
    "cest": 2,
    "eet": 2,
    "eest": 3,
    "msk": 3,
    "jst": 9,
    "kst": 9,
    "est": -5,
    "edt": -4,
    "cst": -6,
    "cdt": -5,
    "mst": -7,
    "mdt": -6,
    "pst": -8,
    "pdt": -7,
}
_ZONE = re.compile(rf"\b(?:{'|'.join(_ZONE_HOURS)})\b")
_YEAR_FIRST = re.compile(r"\D*(\d{4})[-/.年년] ?(\d\d?)[-/.月월] ?(\d\d?)\D*")
_YEAR_LAST = re.compile(r"\D*(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)\D*")

# Given a date and its first two numbers, this says whether the day comes first, if that is known.
_Order = Callable[[str, int, int], bool | None]


class TimeReader:
    """Reads one file's times, which all have day and month in the same order.

    `find_order` looks through the file for a date that shows the order. Without it, only the dates
    read so far can.
    """

    def __init__(self, fields: Fields, find_order: Callable[[], bool | None] | None = None) -> None:
        self.day_first = fields.day_first
        self._column = fields.time_column
        self._find_order = find_order
        self._has_read_a_time = False
        self._first_other_value = ""

    def read(self, value: object, column: str) -> int | None:
        """Returns the time in a cell, or None. `column` is the plain name of its column."""
        # A column called `time` may as well hold durations, which look like counts of days.
        time = _parse(value, self._is_day_first, column != "time")
        if time is not None:
            self._has_read_a_time = True
        elif self._column and not self._first_other_value and value is not None:
            self._first_other_value = str(value).strip()[:40]
        return time

    def check(self) -> None:
        """Refuses the column that --time_field names if it has held values, but never a time."""
        if self._first_other_value and not self._has_read_a_time:
            value = replace_undecodable(self._first_other_value)
            raise FormatError(
                f"--time_field={self._column} holds {value!r}, which is no time; "
                "write times as in 2024-03-01 17:30",
                flag="time_field",
            )

    def _is_day_first(self, date: str, first: int, second: int) -> bool | None:
        """Returns the order for a date whose first two numbers are `first` and `second`."""
        # The date itself shows the order only if one of its numbers cannot be a month.
        by_this_date = first > 12 if max(first, second) > 12 else None
        if self.day_first is None:
            self.day_first = self._find_order() if self._find_order else by_this_date
        if self.day_first is None and "." in date and self._find_order:
            self.day_first = True  # Nobody writes the month first with full stops.
        if not self._find_order:
            return self.day_first if by_this_date is None else by_this_date
        if self.day_first is None:
            raise FormatError(
                f"the date {date} is ambiguous, and no other says whether the day or the month "
                "comes first; write dates as in 2024-03-01, or give --time_field=:dmy or "
                "--time_field=:mdy (after the column's name, if you name it), or --time_field=none",
                code=UNCLEAR_DATE_ORDER,
                flag="time_field",
            )
        if by_this_date not in (None, self.day_first):
            raise FormatError(
                f"the date {date} has day and month in another order than the earlier dates or "
                "--time_field; write them as in 2024-03-01, or give --time_field=none",
                code=UNCLEAR_DATE_ORDER,
                flag="time_field",
            )
        return self.day_first


def parse_platform_time(value: object) -> int | None:
    """Returns a time that a platform wrote, where day and month are never in doubt."""
    return _parse(value, lambda *_: None, False)


def _parse(value: object, order: _Order, may_be_days: bool) -> int | None:
    """Returns the time, or None. With `may_be_days`, a number may be a spreadsheet's day count."""
    if value is None or isinstance(value, dict | list):
        return None
    if isinstance(value, datetime):
        return _microseconds(value)
    text = str(value).strip()
    if len(text) > _MAX_TIME_CHARACTERS:
        return None
    try:
        if number := _NUMBER.fullmatch(text):
            if number[2] or len(text) not in (8, 14):  # Those are 20240301 and 20240301173000.
                return _from_number(number[1], number[2] or "", may_be_days)
            text = f"{text[:8]}T{text[8:] or '00'}"
        elif (tweeted := _TWITTER.fullmatch(text)) and tweeted[1] in _ENGLISH_MONTHS:
            # `_from_words` could read Twitter's format too, but far more slowly.
            text = f"{tweeted[4]}-{_ENGLISH_MONTHS[tweeted[1]]:02}-{tweeted[2]}T{tweeted[3]}"
        try:
            time: datetime | None = datetime.fromisoformat(text)
        except ValueError:
            time = _from_words(" ".join(text.lower().split()), order)
        return None if time is None or (number and time.year < 1990) else _microseconds(time)
    except (ValueError, OverflowError):
        return None


def _microseconds(time: datetime) -> int | None:
    if not 1000 < time.year < 2200:
        return None
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // _MICROSECOND


def _from_number(whole: str, decimals: str, may_be_days: bool) -> int | None:
    """Reads a Unix time in any unit from seconds to nanoseconds, or a count of days."""
    number, unit = int(whole + decimals), 10 ** len(decimals)
    if may_be_days and _SERIAL_DAYS[0] <= int(whole) < _SERIAL_DAYS[1]:
        return round((number / unit - _SERIAL_OF_1970) * 86_400) * 10**6
    for per_second in (1, 10**3, 10**6, 10**9):
        if _SECONDS[0] <= int(whole) // per_second < _SECONDS[1]:
            return number * 10**6 // (unit * per_second)
    return None


def _from_words(text: str, order: _Order) -> datetime | None:
    """Reads a lower-cased date, with or without a time of day, that is not in ISO format."""
    text = _DOTTED_TIME.sub(lambda time: ":".join(filter(None, time.groups())), text)
    since_midnight = timedelta()
    if clock := _TIME_OF_DAY.search(text):
        hour, minute, second, decimals, am_or_pm, sign, zone_hours, zone_minutes = clock.groups("")
        hours = int(hour)
        if am_or_pm:
            hours = hours % 12 + (12 if am_or_pm == "p" else 0)
        if not sign:
            zone = _ZONE.search(text)
            offset = 60 * _ZONE_HOURS[zone[0]] if zone else 0
        else:
            offset = 60 * int(zone_hours) + int(zone_minutes or 0)
            offset = -offset if sign == "-" else offset
        seconds = float(f"{second or 0}.{decimals or 0}")
        since_midnight = timedelta(hours=hours, minutes=int(minute) - offset, seconds=seconds)
        text = f"{text[: clock.start()]} {text[clock.end() :]}"
    date = _date(re.sub(r"\(.*\)", "", text), order)
    return date and datetime(*date, tzinfo=UTC) + since_midnight


def _date(text: str, order: _Order) -> tuple[int, int, int] | None:
    """Returns the year, the month and the day, or None."""
    if match := _YEAR_FIRST.fullmatch(text):
        return int(match[1]), int(match[2]), int(match[3])
    if match := _YEAR_LAST.fullmatch(text):
        day, month = int(match[1]), int(match[3])
        if not (0 < min(day, month) <= 12 and max(day, month) <= 31):
            return None
        date = text[match.start(1) : match.end(4)]
        day_first = day == month or order(date, day, month)
        if day_first is None:
            return None
        return (_year(match[4]), month, day) if day_first else (_year(match[4]), day, month)
    numbers, months = re.findall(r"\d+", text), list(_MONTH.finditer(text))
    if len(numbers) != 2 or not months:
        return None
    day_text, year = numbers[::-1] if len(numbers[0]) == 4 else numbers
    # The last name is the month, since the weekday `martedì` looks like March.
    return _year(year), months[-1].lastindex or 0, int(day_text)


def _year(digits: str) -> int:
    year = int(digits)
    return year if len(digits) != 2 else year + (2000 if year < 70 else 1900)
