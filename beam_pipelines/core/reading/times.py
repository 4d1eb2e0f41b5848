"""Times as people have them, in microseconds since 1970. One with no zone is taken as UTC."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from beam_pipelines.core.reading.posts import Fields, FormatError, showable

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_SECONDS = (631_152_000, 4_102_444_800)  # 1990 to 2100. Any other number is no time.
_SERIAL_DAYS, _SERIAL_OF_1970 = (32_874, 73_051), 25_569  # The same, as spreadsheets count.

_NUMBER = re.compile(r"(\d+)(?:[.,](\d+))?")
_TIME_OF_DAY = re.compile(
    r"(?<!\d)(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?\s*(?:([ap])\.? ?m\b\.?)?"
    r"\s*(?:(?:utc|gmt)?([-+])(\d\d?):?(\d\d)?\b)?"
)
_DOTTED_TIME = re.compile(r"(?<=\d{4} )(\d\d?)\.(\d\d)(?:\.(\d\d))?$")
_MONTH_NAMES = (  # Their starts, in English, Italian, Spanish, Portuguese, French and German.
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


class Clock:
    """Reads one file's times, which all have day and month in the same order.

    `find_order` looks through the file for a date that tells. Without it, only the dates so far do.
    """

    def __init__(self, fields: Fields, find_order: Callable[[], bool | None] | None = None) -> None:
        self.day_first = fields.day_first
        self._column = fields.time_column
        self._find_order = find_order
        self._has_read = False
        self._not_a_time = ""

    def read(self, value: object, column: str) -> int | None:
        # A column called `time` may as well hold durations, which look like counts of days.
        time = _parse(value, self._order, column != "time")
        if time is not None:
            self._has_read = True
        elif self._column and not self._not_a_time and value is not None:
            self._not_a_time = str(value).strip()[:40]
        return time

    def check(self) -> None:
        """Refuses a column that --time_field names, if it has held only other things."""
        if self._not_a_time and not self._has_read:
            raise FormatError(
                f"--time_field={self._column} holds {showable(self._not_a_time)!r}, which is no "
                "time; write times as in 2024-03-01 17:30"
            )

    def _order(self, date: str, first: int, second: int) -> bool | None:
        own = True if first > 12 else False if second > 12 else None
        if self.day_first is None:
            self.day_first = self._find_order() if self._find_order else own
        if self.day_first is None and "." in date and self._find_order:
            self.day_first = True  # Nobody writes the month first with full stops.
        if not self._find_order:
            return self.day_first if own is None else own
        if self.day_first is None:
            raise FormatError(
                f"the date {date} is ambiguous, and no other says whether the day or the month "
                "comes first; write dates as in 2024-03-01, or give --time_field=:dmy or "
                "--time_field=:mdy (after the column's name, if you name it), or --time_field=none"
            )
        if own not in (None, self.day_first):
            raise FormatError(
                f"the date {date} has day and month in another order than the earlier dates or "
                "--time_field; write them as in 2024-03-01, or give --time_field=none"
            )
        return self.day_first


def instant(value: object) -> int | None:
    """A platform's own time, in which day and month are never in doubt."""
    return _parse(value, lambda *_: None, False)


_Order = Callable[[str, int, int], bool | None]  # Whether the day is first in this date.


def _parse(value: object, order: _Order, may_be_days: bool) -> int | None:
    if value is None or isinstance(value, dict | list) or len(text := str(value).strip()) > 70:
        return None
    try:
        if number := _NUMBER.fullmatch(text):
            if number[2] or len(text) not in (8, 14):  # Those are 20240301 and 20240301173000.
                return _from_number(number[1], number[2] or "", may_be_days)
            text = f"{text[:8]}T{text[8:] or '00'}"
        elif (tweeted := _TWITTER.fullmatch(text)) and tweeted[1] in _ENGLISH_MONTHS:  # For speed.
            text = f"{tweeted[4]}-{_ENGLISH_MONTHS[tweeted[1]]:02}-{tweeted[2]}T{tweeted[3]}"
        try:
            time: datetime | None = datetime.fromisoformat(text)
        except ValueError:
            time = _from_words(" ".join(text.lower().split()), order)
        if time is None or not 1000 < time.year < 2200 or (number and time.year < 1990):
            return None
        return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // _MICROSECOND
    except (ValueError, OverflowError):
        return None


def _from_number(whole: str, decimals: str, may_be_days: bool) -> int | None:
    number, unit = int(whole + decimals), 10 ** len(decimals)
    if may_be_days and _SERIAL_DAYS[0] <= int(whole) < _SERIAL_DAYS[1]:
        return round((number / unit - _SERIAL_OF_1970) * 86_400) * 10**6
    for per_second in (1, 10**3, 10**6, 10**9):
        if _SECONDS[0] <= int(whole) // per_second < _SECONDS[1]:
            return number * 10**6 // (unit * per_second)
    return None


def _from_words(text: str, order: _Order) -> datetime | None:
    text = _DOTTED_TIME.sub(lambda time: ":".join(filter(None, time.groups())), text)
    since_midnight = timedelta()
    if clock := _TIME_OF_DAY.search(text):
        hour, minute, second, decimals, half, sign, zone_hours, zone_minutes = clock.groups("0")
        hours = int(hour) if half == "0" else int(hour) % 12 + 12 * (half == "p")
        if sign == "0":
            zone = _ZONE.search(text)
            offset = 60 * _ZONE_HOURS[zone[0]] if zone else 0
        else:
            offset = int(sign + "1") * (60 * int(zone_hours) + int(zone_minutes))
        seconds = float(f"{second}.{decimals}")
        since_midnight = timedelta(hours=hours, minutes=int(minute) - offset, seconds=seconds)
        text = f"{text[: clock.start()]} {text[clock.end() :]}"
    date = _date(re.sub(r"\(.*\)", "", text), order)
    return date and datetime(*date, tzinfo=UTC) + since_midnight


def _date(text: str, order: _Order) -> tuple[int, int, int] | None:
    if found := _YEAR_FIRST.fullmatch(text):
        return int(found[1]), int(found[2]), int(found[3])
    if found := _YEAR_LAST.fullmatch(text):
        day, month = int(found[1]), int(found[3])
        if not (0 < min(day, month) <= 12 and max(day, month) <= 31):
            return None
        date = text[found.start(1) : found.end(4)]
        if (day_first := day == month or order(date, day, month)) is None:
            return None
        return (_year(found[4]), month, day) if day_first else (_year(found[4]), day, month)
    numbers, months = re.findall(r"\d+", text), list(_MONTH.finditer(text))
    if len(numbers) != 2 or not months:
        return None
    day_text, year = numbers[::-1] if len(numbers[0]) == 4 else numbers
    # The last, since `martedì` looks like March.
    return _year(year), months[-1].lastindex or 0, int(day_text)


def _year(digits: str) -> int:
    year = int(digits)
    return year if len(digits) != 2 else year + (2000 if year < 70 else 1900)
