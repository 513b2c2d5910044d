"""Fold an attribute's text, parse it as a number or a date, and classify it for type inference."""

import math
import re
import unicodedata
from datetime import date
from enum import StrEnum
from itertools import product

from hfr_core.errors import replace_surrogates
from hfr_core.gallery.attributes.dates import Interval, parse_date

RANGE_OPERATOR = re.compile(r" ?\.{2,} ?")
_UNKNOWN = re.compile(
    r"[-?._/ ]*(?:|u|unk|unkn|unknown|n[./ ]?[ak]|#n/a|<na>|nan|nat|null|\\n|tb[acd]|missing|blank|withheld|redacted"
    r"|no (?:data|info|information|record)|don't know|#(?:value|ref|num|null|div/0)!|#name"
    r"|(?:not[-_ ]|un)(?:known|recorded|stated|specified|given|provided|available|applicable|reported|disclosed"
    r"|determined|collected|set|defined|sure|clear))[-?. ]*"
)
_INVISIBLE = re.compile(r"[\xad\u061c\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]")
_PUNCTUATION = str.maketrans("\u2010\u2011\u2012\u2013\u2014\u2212\u2018\u2019\u02bc\u201c\u201d", "------'''\"\"")
_NUMBER = r"[-+]?\d+(?:\.\d+|,(?!\d{3}\b)\d+)?"  # 1,500 is 1.5 or 1500, so it is not parsed
_NUMBERS = re.compile(rf"({_NUMBER})(?: ?(?:-|to) ?({_NUMBER}))?")
_APPROXIMATE = re.compile(r"(?:c[. ]|ca|circa|about|approx|around|before|after|over|under|[~<>≤≥]=?)\.? ?\d.*|\d.*[+?]")
_ZERO_PADDED = re.compile(r"(?<![\d.,])0\d")
_MIN_DAY, _MAX_DAY = date(1900, 1, 1).toordinal(), date(2099, 12, 31).toordinal()  # for numbers parsed as dates


class AttributeType(StrEnum):
    NUMBER = "number"
    DATE = "date"
    TEXT = "text"


def fold_text(text: str) -> str:
    """Remove differences of case, Unicode form, whitespace, invisible characters, dashes and quotation marks."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", replace_surrogates(text))).translate(_PUNCTUATION)
    return " ".join(text.casefold().replace("\x00", " ").split())  # NumPy drops trailing NULs


def is_unknown(value: str) -> bool:
    return bool(_UNKNOWN.fullmatch(value.strip("()[]")))


def is_zero_padded(value: str) -> bool:
    return bool(_ZERO_PADDED.search(value))


def parse_intervals(value: str, attribute_type: AttributeType) -> list[Interval]:
    """Return each reading of the folded `value`, a point or a range; none if it is not of `attribute_type`."""
    parse = _parse_dates if attribute_type is AttributeType.DATE else _parse_numbers
    match RANGE_OPERATOR.split(value):
        case [point]:
            return parse(point)
        case [low, high] if low or high:
            open_ends = ("", "0", "9999") if attribute_type is AttributeType.DATE else ("",)
            return _join_endpoints(
                *([Interval(-math.inf, math.inf)] if end in open_ends else parse(end) for end in (low, high))
            )
    return []


def classify_value(value: str) -> AttributeType | None:
    """Return the type that the folded `value` is evidence of; None for an approximation such as `c. 1970`."""
    numbers, dates = parse_intervals(value, AttributeType.NUMBER), parse_intervals(value, AttributeType.DATE)
    if dates and (not numbers or any(_MIN_DAY <= low <= high <= _MAX_DAY for low, high, _ in dates)):
        return AttributeType.DATE
    if numbers and not is_zero_padded(value) and not _is_serial_number(value, numbers[0]):
        return AttributeType.NUMBER
    return None if _APPROXIMATE.fullmatch(value) else AttributeType.TEXT


def _is_serial_number(value: str, interval: Interval) -> bool:
    """Return whether `value` is an identifier that also parses as a range, such as `2019-4471` or `19-4471`."""
    if not re.fullmatch(r"\d+-\d{3,}", value):
        return False
    low, high, _ = interval
    return (1900 <= low < 2100 < high and bool(low % 100 or high % 100)) or high > 20 * low > 100


def _parse_numbers(value: str) -> list[Interval]:
    if not (ends := _NUMBERS.fullmatch(value)):
        return []
    low, high = (float(end.replace(",", ".")) for end in (ends[1], ends[2] or ends[1]))
    return [Interval(low, high)] if low <= high else []


def _parse_dates(value: str) -> list[Interval]:
    if readings := parse_date(value):
        return readings
    parts = re.split(r" - | to ", value)
    parts = parts if len(parts) == 2 else value.split("-")
    if len(parts) % 2:
        return []
    middle = len(parts) // 2
    return _join_endpoints(parse_date("-".join(parts[:middle])), parse_date("-".join(parts[middle:])))


def _join_endpoints(lows: list[Interval], highs: list[Interval]) -> list[Interval]:
    """Return the range from each of `lows` to each of `highs` that is valid under the same date order."""
    return [
        Interval(low.low, high.high, low.orders & high.orders)
        for low, high in product(lows, highs)
        if low.orders & high.orders and low.low <= high.high
    ]
