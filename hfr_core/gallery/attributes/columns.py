"""A dictionary-encoded column that holds one attribute of every photo, and infers its type."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain, count, islice
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from hfr_core.errors import replace_surrogates
from hfr_core.gallery.attributes.dates import DateOrder, Interval
from hfr_core.gallery.attributes.values import AttributeType, classify_value, fold_text, is_unknown, parse_intervals

MAX_LISTED_VALUES = 30
TYPE_SAMPLE_SIZE = 2000  # photos; parsing 100,000 identifiers as numbers and dates would take seconds
MAX_INVALID_DATE_FRACTION = 0.05  # among the six- and eight-digit values of a column of dates
OrderName = Literal["day_first", "month_first", "year_first", "ambiguous"]
_ORDER_NAMES: dict[int, OrderName] = {
    DateOrder.DAY_FIRST: "day_first",
    DateOrder.MONTH_FIRST: "month_first",
    DateOrder.YEAR_FIRST: "year_first",
}


class Attribute(BaseModel):
    name: str
    type: AttributeType
    numeric: bool = Field(description="Whether most values are written as numbers, as years are.")
    date_order: OrderName | None = Field(
        description="The field order of dates such as 07.03.1984; null if no value depends on it."
    )
    values: list[str] = Field(description=f"The distinct values; empty if there are more than {MAX_LISTED_VALUES}.")


class ColumnProfile(NamedTuple):
    """The properties that are inferred from the column's current values."""

    type: AttributeType
    numeric: bool
    date_order: OrderName | None
    orders: int  # the `DateOrder`s that are consistent with the values
    is_present: np.ndarray  # by code: whether the value is known, and at least one photo has it
    intervals: np.ndarray  # (readings, 2), of the column's type and under `orders`
    interval_codes: np.ndarray  # (readings,)


class Column:
    """Each distinct text has a code, and is parsed lazily into its readings: the intervals that it can denote."""

    def __init__(self, photo_count: int) -> None:
        self._code_by_text: dict[str, int] = defaultdict(count().__next__)
        self.codes = np.full(photo_count, self._code_by_text[""], np.int32)  # by photo
        self.texts: list[str] = []  # by code, as stored
        self.values = np.array([], np.dtypes.StringDType())  # by code, folded; empty if unknown
        self._value_types: dict[int, tuple[AttributeType | None, bool]] = {}  # by code, from `_classify_code`
        self._readings: dict[AttributeType, array[float]] = defaultdict(lambda: array("d"))  # code, low, high, orders
        self._parsed_counts: Counter[AttributeType] = Counter()  # of the codes that `_readings` covers
        self._profile: ColumnProfile | None = None

    def set_texts(self, photo_numbers: np.ndarray, texts: Sequence[str]) -> None:
        codes = np.array([self._code_by_text[text] for text in texts], np.int32)
        if (self.codes[photo_numbers] != codes).any():
            self.codes[photo_numbers], self._profile = codes, None

    def get_profile(self) -> ColumnProfile:
        if self._profile is None:
            self._fold_new_texts()
            self._profile = self._infer_profile()
        return self._profile

    def describe_attribute(self, name: str) -> Attribute | None:
        """Return None if no photo has a known value."""
        profile = self.get_profile()
        values = set(self.values[profile.is_present].tolist())
        listed_values = sorted(values) if len(values) <= MAX_LISTED_VALUES else []
        fields = {"type": profile.type, "numeric": profile.numeric, "date_order": profile.date_order}
        return Attribute.model_validate({"name": name, "values": listed_values, **fields}) if values else None

    def match_intervals(self, intervals: Sequence[Interval]) -> tuple[np.ndarray, np.ndarray]:
        """Return two masks by code: the value overlaps one of `intervals`; the value is of the column's type."""
        profile = self.get_profile()
        return self._find_overlaps(profile.interval_codes, profile.intervals, intervals)

    def match_numbers(self, intervals: Sequence[Interval]) -> tuple[np.ndarray, np.ndarray]:
        """Like `match_intervals`, but parse each value as a number, regardless of the column's type."""
        readings = self._get_readings(AttributeType.NUMBER)
        return self._find_overlaps(readings[:, 0].astype(int), readings[:, 1:3], intervals)

    def _find_overlaps(
        self, codes: np.ndarray, readings: np.ndarray, intervals: Sequence[Interval]
    ) -> tuple[np.ndarray, np.ndarray]:
        (lows, highs), (overlaps, is_parsed) = readings.T, np.zeros((2, len(self.texts)), bool)
        is_parsed[codes] = True
        for low, high, _ in intervals:
            overlaps[codes[(lows <= high) & (low <= highs)]] = True
        return overlaps, is_parsed

    def _fold_new_texts(self) -> None:
        if texts := list(map(replace_surrogates, islice(self._code_by_text, len(self.texts), None))):
            values = ["" if is_unknown(value) else value for value in map(fold_text, texts)]
            self.values = np.append(self.values, np.array(values, self.values.dtype))
            self.texts += texts

    def _classify_code(self, code: int) -> tuple[AttributeType | None, bool]:
        """Return the type that the value is evidence of, and whether it parses as a number."""
        if code not in self._value_types:
            value = self.values[code]
            self._value_types[code] = classify_value(value), bool(parse_intervals(value, AttributeType.NUMBER))
        return self._value_types[code]

    def _infer_type(self, codes: np.ndarray) -> tuple[AttributeType, bool]:
        """Return the type and `numeric`: number or date, whichever more of `codes` have, unless most have text."""
        sample = np.random.default_rng(0).choice(codes, min(len(codes), TYPE_SAMPLE_SIZE), replace=False)
        classified = list(map(self._classify_code, sample.tolist()))
        votes = Counter(value_type for value_type, _ in classified)
        typed_count = votes[AttributeType.DATE] + votes[AttributeType.NUMBER]
        if votes[AttributeType.TEXT] > typed_count or not typed_count:
            return AttributeType.TEXT, False
        values = zip(self.values[sample].tolist(), classified, strict=True)
        compact = [value_type for value, (value_type, _) in values if value.isdecimal() and len(value) in (6, 8)]
        if compact.count(AttributeType.NUMBER) > max(1, MAX_INVALID_DATE_FRACTION * len(compact)):
            votes[AttributeType.DATE] -= compact.count(AttributeType.DATE)  # many serial numbers are valid dates
        column_type = max(AttributeType.DATE, AttributeType.NUMBER, key=votes.__getitem__)
        return column_type, 2 * sum(is_number for _, is_number in classified) > typed_count

    def _get_readings(self, column_type: AttributeType) -> np.ndarray:
        """Return rows of (code, low, high, orders), sorted by code."""
        readings, start = self._readings[column_type], self._parsed_counts[column_type]
        for code, value in enumerate(self.values[start:].tolist(), start):
            readings.extend(chain.from_iterable((code, *interval) for interval in parse_intervals(value, column_type)))
        self._parsed_counts[column_type] = len(self.texts)
        return np.array(readings).reshape(-1, 4)

    def _infer_profile(self) -> ColumnProfile:
        known_codes = self.codes[(self.values != "")[self.codes]]
        is_present = np.bincount(known_codes, minlength=len(self.texts)) > 0
        column_type, is_numeric = self._infer_type(known_codes)
        table = np.zeros((0, 4)) if column_type is AttributeType.TEXT else self._get_readings(column_type)
        table = table[is_present[table[:, 0].astype(int)]]
        codes, intervals, orders = table[:, 0].astype(int), table[:, 1:3], table[:, 3].astype(int)
        column_orders, order_name = _infer_date_order(codes, intervals[:, 0], orders)
        is_valid = (orders & column_orders) > 0
        return ColumnProfile(
            column_type, is_numeric, order_name, column_orders, is_present, intervals[is_valid], codes[is_valid]
        )


def _infer_date_order(codes: np.ndarray, lows: np.ndarray, orders: np.ndarray) -> tuple[int, OrderName | None]:
    """Return the orders under which every value is valid, or all orders if the values conflict, and their name.

    Each argument has one element per reading, sorted by code.
    """
    if (orders == DateOrder.ANY).all():
        return DateOrder.ANY, None
    starts = np.flatnonzero(np.diff(codes, prepend=-1))
    common_orders = int(np.bitwise_and.reduce(np.bitwise_or.reduceat(orders, starts))) or int(DateOrder.ANY)
    if common_orders in _ORDER_NAMES:
        return common_orders, _ORDER_NAMES[common_orders]
    codes, lows, orders = (field[(orders & common_orders) > 0] for field in (codes, lows, orders))
    is_ambiguous = ((np.diff(codes) == 0) & (np.diff(orders) != 0) & (np.diff(lows) != 0)).any()
    return common_orders, "ambiguous" if is_ambiguous else None
