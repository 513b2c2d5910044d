"""Caches the photos' attributes in memory, and computes which subjects a search's filters exclude."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import select

from hfr_core.errors import RequestError
from hfr_core.gallery.attributes.columns import MAX_LISTED_VALUES, Attribute, Column
from hfr_core.gallery.attributes.filters import (
    MATCH,
    MISMATCH,
    Evaluation,
    Filter,
    combine_verdicts,
    evaluate_filter,
    normalize_name,
    parse_filter,
)
from hfr_core.gallery.database.photos import decrypt_attributes
from hfr_core.gallery.database.schema import SelectQuery, photos, secrets
from hfr_core.gallery.index.incremental_cache import IncrementalCache
from hfr_core.gallery.index.quantization import grow_array
from hfr_core.gallery.responses import ExcludedValue, Exclusion


class FilterResult(NamedTuple):
    is_excluded: np.ndarray  # by subject number
    exclusions: list[Exclusion]
    warnings: list[str]


class AttributeCache(IncrementalCache):
    def apply_filters(self, filters: Sequence[str], last_subject: int) -> FilterResult:
        """Exclude each subject that, for some attribute, has a photo that mismatches and none that matches."""
        filters_by_name: dict[str, list[Filter]] = defaultdict(list)
        for text in filters:
            condition = parse_filter(text, self._columns)
            filters_by_name[condition.name].append(condition)
        is_excluded, exclusions, warnings = np.zeros(last_subject + 1, bool), [], []
        for name, conditions in filters_by_name.items():
            if (column := self._columns.get(name)) is None:
                known_names = ", ".join(sorted(self._columns)) or "none"
                raise RequestError(f"No subject has the attribute {name!r}. The gallery's attributes: {known_names}.")
            evaluations = [evaluate_filter(condition, column) for condition in conditions]
            verdicts, mismatches = combine_verdicts(evaluations)[column.codes], np.zeros_like(is_excluded)
            mismatches[self._subject_numbers[verdicts == MISMATCH]] = True
            mismatches[self._subject_numbers[verdicts == MATCH]] = False
            is_excluded |= mismatches
            if text_filters := [evaluation.filter for evaluation in evaluations if not evaluation.intervals]:
                counts = self._count_subjects(column, (verdicts == MISMATCH) & mismatches[self._subject_numbers])
                is_partial = np.zeros(len(counts), bool)
                for condition in text_filters:
                    if condition.operator == "=" and (codes := _find_partial_matches(condition, column, counts > 0)):
                        is_partial[codes] = True
                        warnings.append(
                            f"{condition} excluded values that contain it, such as {column.texts[codes[0]]!r}. "
                            f"{name}~{condition.value} keeps them."
                        )
                if counts.any():
                    exclusions.append(_build_exclusion(name, column, counts, is_partial))
            warnings += _generate_warnings(name, column, evaluations)
        return FilterResult(is_excluded, exclusions, warnings)

    def describe_attributes(self) -> list[Attribute]:
        return list(filter(None, (self._columns[name].describe_attribute(name) for name in sorted(self._columns))))

    def _count_subjects(self, column: Column, photo_mask: np.ndarray) -> np.ndarray:
        """Return, by code, how many subjects have that value on a photo in `photo_mask`."""
        code_count = len(column.texts)
        pairs = np.sort(self._subject_numbers[photo_mask].astype(np.int64) * code_count + column.codes[photo_mask])
        return np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % code_count, minlength=code_count)

    def _reset_storage(self) -> None:
        self._subject_numbers = np.zeros(0, np.int32)  # by photo number
        self._columns: dict[str, Column] = defaultdict(lambda: Column(len(self._subject_numbers)))

    def _reserve_capacity(self, last_photo: int) -> None:
        if last_photo >= len(self._subject_numbers):
            self._subject_numbers = grow_array(self._subject_numbers, last_photo + last_photo // 8 + 1)
            for column in self._columns.values():
                column.codes = grow_array(column.codes, len(self._subject_numbers))

    def _build_change_query(self, after_revision: int) -> SelectQuery:
        query = select(photos.c.number, photos.c.subject, secrets.c.secret, photos.c.details)
        return query.join(secrets, secrets.c.subject == photos.c.subject).where(photos.c.revision > after_revision)

    def _store_rows(self, rows: Sequence[Any]) -> None:
        numbers, subject_numbers, subject_secrets, details = zip(*rows, strict=True)
        self._subject_numbers[photo_numbers := np.array(numbers)] = subject_numbers
        photo_attributes = [
            {normalize_name(name): text for name, text in attributes.items()}
            for attributes in map(decrypt_attributes, subject_secrets, details)
        ]
        for name in set(self._columns).union(*photo_attributes):
            self._columns[name].set_texts(photo_numbers, [attributes.get(name, "") for attributes in photo_attributes])

    def _remove_photos(self, photo_numbers: np.ndarray) -> None:
        for column in self._columns.values():
            column.set_texts(photo_numbers, [""] * len(photo_numbers))


def _generate_warnings(name: str, column: Column, evaluations: Sequence[Evaluation]) -> Iterator[str]:
    profile = column.get_profile()
    if profile.date_order == "ambiguous":
        yield f"The order of day and month in {name} is ambiguous. A subject is kept if either reading fits."
    for condition, verdicts, intervals in evaluations:
        if len(intervals) > 1:
            yield f"The date in {condition} is ambiguous, so every reading is used. Write it as YYYY-MM-DD."
        if not (profile.is_present & (verdicts == MATCH)).any():
            attribute = column.describe_attribute(name)
            values = f" Its values: {', '.join(attribute.values)}." if attribute and attribute.values else ""
            yield f"No subject is known to fit {condition}.{values}"


def _find_partial_matches(condition: Filter, column: Column, code_mask: np.ndarray) -> list[int]:
    """Return the codes in `code_mask` whose value has a word that starts with the filter's value."""
    pattern = re.compile(rf"(?<!\w){re.escape(condition.value)}(?!\d)")
    codes = np.flatnonzero(code_mask & (np.strings.find(column.values, condition.value) >= 0))
    return [code for code in codes.tolist() if pattern.search(column.values[code])]


def _build_exclusion(name: str, column: Column, counts: np.ndarray, is_partial: np.ndarray) -> Exclusion:
    """List partial matches first, then the most frequent values."""
    codes = np.flatnonzero(counts)
    listed_codes = codes[np.lexsort([-counts[codes], ~is_partial[codes]])[:MAX_LISTED_VALUES]]
    values = [ExcludedValue(value=column.texts[code], subject_count=counts[code]) for code in listed_codes]
    return Exclusion(attribute=name, values=values, unlisted_value_count=len(codes) - len(listed_codes))
