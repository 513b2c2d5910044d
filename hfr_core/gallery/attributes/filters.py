"""Parse a filter and evaluate it on a column. An unknown value never excludes a subject."""

import math
import re
from collections.abc import Container, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hfr_core.datasets.tables import normalize_column_name
from hfr_core.errors import RequestError
from hfr_core.gallery.attributes.columns import Column
from hfr_core.gallery.attributes.dates import Interval
from hfr_core.gallery.attributes.values import (
    RANGE_OPERATOR,
    AttributeType,
    classify_value,
    fold_text,
    is_zero_padded,
    parse_intervals,
)

MISMATCH, UNKNOWN, MATCH = -1, 0, 1
_FILTER = re.compile(r"(.+?)(<=|>=|[=~<>])(.*)", re.DOTALL)
# A bound such as 101020 is a date or a number, so either reading keeps a subject. YYYYMMDD sorts the same in both.
_COMPACT_DIGITS = re.compile(r"(?:(?:\d{5,7}|(?!19|20)\d{8})\b|[-. ])+")
_USAGE = {
    AttributeType.NUMBER: "numbers. Use {0}=30, {0}=LOW..HIGH with the low end first, {0}<30 or {0}>30",
    AttributeType.DATE: "dates. Use {0}=1984, {0}=LOW..HIGH with the low end first, {0}<1984-03 or {0}>1984-03-07",
    AttributeType.TEXT: "text. Use {0}=TEXT, or {0}~TEXT for values that contain TEXT",
}


class Filter(NamedTuple):
    name: str
    operator: str
    value: str  # normalized by `fold_text`

    def __str__(self) -> str:
        return "".join(self)

    @property
    def is_comparison(self) -> bool:
        return self.operator[0] in "<>"


class Evaluation(NamedTuple):
    """The outcome of one filter on one column."""

    filter: Filter
    verdicts: np.ndarray  # by code: MISMATCH, UNKNOWN or MATCH
    intervals: list[Interval]  # each reading of the filter; none if it was compared as text


@lru_cache(1024)
def normalize_name(name: str) -> str:
    return normalize_column_name(fold_text(name))


def parse_filter(text: str, names: Container[str] = ()) -> Filter:
    """Split `text` at its first operator, or at its first `=` if what precedes that is one of `names`."""
    name, operator, value = text.partition("=")
    if normalize_name(name) not in names and (parts := _FILTER.fullmatch(text)):
        name, operator, value = parts.groups()
    if not (normalize_name(name) and fold_text(value)):
        raise RequestError(
            f"A filter is NAME=VALUE, NAME=LOW..HIGH, NAME~TEXT, NAME<VALUE or NAME>VALUE, not {text!r}."
        )
    return Filter(normalize_name(name), operator, fold_text(value))


def evaluate_filter(condition: Filter, column: Column) -> Evaluation:
    """Raise RequestError if `condition` has no meaning for the type of `column`."""
    profile, value = column.get_profile(), condition.value
    if not profile.is_present.any():
        return Evaluation(condition, np.full(len(column.texts), UNKNOWN, np.int8), [])
    is_text = profile.type is AttributeType.TEXT
    is_stored = condition.operator == "=" and bool((profile.is_present & (column.values == value)).any())
    is_identifier = is_stored and profile.type is AttributeType.NUMBER and value.isdecimal() and is_zero_padded(value)
    intervals = [] if is_text or is_identifier else _resolve_intervals(condition, profile.type, profile.orders)
    is_ambiguous = (
        profile.type is AttributeType.DATE
        and profile.numeric
        and not is_identifier
        and _COMPACT_DIGITS.fullmatch(value)
    )
    if is_ambiguous and (numbers := _resolve_intervals(condition, AttributeType.NUMBER, profile.orders)):
        matches, is_known = np.logical_or(column.match_numbers(numbers), column.match_intervals(intervals))
        intervals += numbers
    elif intervals:
        matches, is_known = column.match_intervals(intervals)
    elif is_stored or condition.operator == "~" or (is_text and _is_plain_text(condition)):
        matches, is_known = _match_text(condition, column.values), column.values != ""
    else:
        usage = _USAGE[profile.type].format(condition.name)
        raise RequestError(f"The filter {str(condition)!r} cannot be interpreted: {condition.name} holds {usage}.")
    verdicts = np.where(is_known, np.where(matches, MATCH, MISMATCH), UNKNOWN).astype(np.int8)
    return Evaluation(condition, verdicts, intervals)


def combine_verdicts(evaluations: Sequence[Evaluation]) -> np.ndarray:
    """Combine the filters of one attribute: all comparisons must hold, and at least one of the other filters."""
    comparisons = [evaluation for evaluation in evaluations if evaluation.filter.is_comparison]
    bounds = [comparison.intervals for comparison in comparisons if comparison.intervals]
    lower_bound = max((min(interval.low for interval in readings) for readings in bounds), default=-math.inf)
    upper_bound = min((max(interval.high for interval in readings) for readings in bounds), default=math.inf)
    if lower_bound > upper_bound:
        name = comparisons[0].filter.name
        conjunction = " and ".join(str(comparison.filter) for comparison in comparisons)
        raise RequestError(f"No value satisfies {conjunction}. For alternatives, use {name}=..HIGH and {name}=LOW..")
    required = [comparison.verdicts for comparison in comparisons]
    if alternatives := [evaluation.verdicts for evaluation in evaluations if not evaluation.filter.is_comparison]:
        required.append(np.max(alternatives, axis=0))
    return np.min(required, axis=0)


def _resolve_intervals(condition: Filter, attribute_type: AttributeType, orders: int) -> list[Interval]:
    """Return the intervals that satisfy `condition`. A date is read in the column's `orders` if it is valid in them."""
    _, operator, value = condition
    if operator == "~" or (condition.is_comparison and RANGE_OPERATOR.search(value)):
        return []
    readings = parse_intervals(value, attribute_type)
    readings = [reading for reading in readings if reading.orders & orders] or readings
    if ":" in value and condition.is_comparison:  # times are ignored, so the day itself may satisfy it
        operator = f"{operator[0]}="
    bounds = {
        "=": lambda low, high: (low, high),
        "<=": lambda low, high: (-math.inf, high),
        ">=": lambda low, high: (low, math.inf),
        "<": lambda low, high: (-math.inf, math.nextafter(low, -math.inf)),
        ">": lambda low, high: (math.nextafter(high, math.inf), math.inf),
    }[operator]
    return sorted({Interval(*bounds(low, high)) for low, high, _ in readings})


def _is_plain_text(condition: Filter) -> bool:
    """Return False for a comparison, a range, or a doubled operator such as `==`."""
    numbers = parse_intervals(value := condition.value, AttributeType.NUMBER)
    is_range = any(low < high for low, high, _ in numbers) and classify_value(value) is not AttributeType.TEXT
    return not (condition.is_comparison or is_range or RANGE_OPERATOR.search(value) or value[0] in "=~<>")


def _match_text(condition: Filter, values: np.ndarray) -> np.ndarray:
    """Return the mask of matching `values`. A word and its initial match each other: `female` and `f`."""
    value = condition.value
    matches = np.strings.find(values, value) >= 0 if condition.operator == "~" else values == value
    if len(value) > 2 and value.isalpha():
        matches |= (values == value[0]) | (values == f"{value[0]}.")
    elif re.fullmatch(r"[^\W\d_]\.?", value):
        is_word = np.strings.isalpha(values) & (np.strings.str_len(values) > 2)
        matches |= (is_word & np.strings.startswith(values, value[0])) | (np.strings.rstrip(values, ".") == value[0])
    return matches
