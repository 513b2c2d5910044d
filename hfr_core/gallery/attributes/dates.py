"""Parse a date, as people and spreadsheets write it, into every interval of days that it can denote.

dateutil returns one reading and fills missing fields from today: it parses `03.1984` as 3 January of this year.
"""

import re
from calendar import monthrange
from collections.abc import Iterator
from datetime import date
from enum import IntFlag
from typing import NamedTuple

MIN_YEAR, MAX_YEAR = 1000, 2999  # other years, such as 0001 and 9999, are placeholders
MAX_FUTURE_YEARS = 20  # a two-digit year is 19xx, and also 20xx up to this far ahead
_MONTH_NAMES = (  # English, German, French and Spanish
    "january januar janvier enero",
    "february februar février febrero",
    "march märz mrz mars marzo",
    "april avril abril",
    "may mai mayo",
    "june juni juin junio",
    "july juli juillet julio",
    "august août agosto",
    "september septembre septiembre",
    "october oktober octobre octubre",
    "november novembre noviembre",
    "december dezember décembre diciembre",
)
_MONTHS = {
    name[:length]: month
    for month, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for length in (3, 4, None)
    if name[:length] != "jui"  # juin or juillet
}
_TIME = re.compile(
    r"(?:(?:t|,? (?:at )?)\d\d?:\d\d|(?<=\d{8})t\d{4})[\d:.,]*(?: ?[ap]m)?(?: ?[a-z]{1,4})?(?: ?[-+][\d:]+)?$"
)
_IGNORED = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th)\b|\b(?:of|de)\b|(?<=^\d{4})\.0$")
_MISSING_FIELD = re.compile(r"\?\?|\bxx\b")
_FIELD = re.compile(r"\d+|[^-\d./, 年月日]+")


class DateOrder(IntFlag):
    DAY_FIRST = 1
    MONTH_FIRST = 2
    YEAR_FIRST = 4  # with a two-digit year
    ANY = 7


class Interval(NamedTuple):
    """A closed interval of numbers or of day ordinals, and the date orders under which a text denotes it."""

    low: float
    high: float
    orders: int = DateOrder.ANY


def parse_date(value: str) -> list[Interval]:
    """Return each reading of the folded text `value`, or none if it is not a date. A time of day is ignored."""
    if re.fullmatch(r"[12]\d\d0'?s", value):
        decade = int(value[:4])
        return [Interval(date(decade, 1, 1).toordinal(), date(decade + 9, 12, 31).toordinal())]
    fields = _FIELD.findall(_MISSING_FIELD.sub("00", _IGNORED.sub(" ", _TIME.sub("", value))))
    if not all(field.isdecimal() or field in _MONTHS for field in fields):
        return []
    return [
        Interval(*days, orders)
        for year, month, day, orders in _assign_fields(fields)
        for full_year in _expand_year(year)
        if (days := _compute_day_range(full_year, month, day))
    ]


def _assign_fields(fields: list[str]) -> Iterator[tuple[str, str, str, DateOrder]]:
    """Yield each (year, month, day, orders) that `fields` can be. A missing field is "0"."""
    match fields:
        case [digits] if len(digits) == 8:
            yield digits[:4], digits[4:6], digits[6:], DateOrder.ANY
            if not ("19" <= digits[:2] <= "20" and digits[4:6] <= "12"):
                yield from _assign_fields([digits[:2], digits[2:4], digits[4:]])
        case [digits] if len(digits) == 6:
            if "19" <= digits[:2] <= "20":
                yield digits[:4], digits[4:], "0", DateOrder.ANY
            if digits[2:4] != "00":  # 120000 is a number
                yield from _assign_fields([digits[:2], digits[2:4], digits[4:]])
        case [year] if len(year) == 4:
            yield year, "0", "0", DateOrder.ANY
        case [year, month] if len(year) == 4 and year.isdecimal():
            yield year, month, "0", DateOrder.ANY
        case [month, year] if len(year) == 4 or (month in _MONTHS and year > "31"):  # `mar-07` may be a day
            yield year, month, "0", DateOrder.ANY
        case [year, month, day] if len(year) == 4 and year.isdecimal():
            yield year, month, day, DateOrder.ANY
        case [day, month, year] if month in _MONTHS:
            yield year, month, day, DateOrder.ANY
        case [month, day, year] if month in _MONTHS:
            yield year, month, day, DateOrder.ANY
        case [first, second, third]:
            yield third, second, first, DateOrder.DAY_FIRST
            yield third, first, second, DateOrder.MONTH_FIRST
            yield first, second, third, DateOrder.YEAR_FIRST


def _expand_year(text: str) -> list[int]:
    if not text.isdecimal() or len(text) not in (2, 4):
        return []
    if len(text) == 4:
        return [int(text)] if MIN_YEAR <= int(text) <= MAX_YEAR else []
    return [year for year in (1900 + int(text), 2000 + int(text)) if year <= date.today().year + MAX_FUTURE_YEARS]


def _compute_day_range(year: int, month_text: str, day_text: str) -> tuple[int, int] | None:
    """Return the first and last day ordinals, or None for an invalid date. A month or day of 0 is unknown."""
    if len(day_text) > 2 or (len(month_text) > 2 and month_text not in _MONTHS):
        return None
    try:
        month, day = _MONTHS.get(month_text) or int(month_text), int(day_text)
        if day:
            return (ordinal := date(year, month, day).toordinal()), ordinal
        last_month = month or 12
        last_day = date(year, last_month, monthrange(year, last_month)[1])
        return date(year, month or 1, 1).toordinal(), last_day.toordinal()
    except ValueError:
        return None
