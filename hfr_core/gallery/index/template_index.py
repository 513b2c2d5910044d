"""Exact top-k search over one release's templates, through their quantized copy in memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import Connection

from hfr_core.errors import HfrError
from hfr_core.gallery.database.photos import SELECT_TEMPLATES, decrypt_templates, score_photos
from hfr_core.gallery.database.schema import SelectQuery, templates
from hfr_core.gallery.index.incremental_cache import ROW_BATCH_SIZE, IncrementalCache
from hfr_core.gallery.index.quantization import QuantizedTemplates, Shortlist

PROBE_BATCH_SIZE = 64
BASE_SHORTLIST_SIZE = 1000  # the first scan keeps this many rows, plus four for each requested candidate


class Hit(NamedTuple):
    photo: int
    score: float


class TemplateIndex(IncrementalCache):
    """Upper bounds from the quantized templates select the few rows to read from the database and score exactly."""

    def __init__(self, release: str, offset_mask: np.ndarray) -> None:
        self.release, self._offset_mask = release, offset_mask
        super().__init__()

    def find_top_hits(
        self, connection: Connection, probes: np.ndarray, top_k: int, is_excluded: np.ndarray
    ) -> list[list[Hit]]:
        """Return, for each probe, the best photo of each of the `top_k` best subjects and of any tied with the last.

        `probes` is (probe_count, template_length). `is_excluded` is indexed by subject number, and true at index 0.
        """
        shortlist_size, hits = min(BASE_SHORTLIST_SIZE + 4 * top_k, len(self._quantized.subject_numbers)), []
        for start in range(0, len(probes), PROBE_BATCH_SIZE):
            batch = probes[start : start + PROBE_BATCH_SIZE]
            shortlists = self._quantized.find_shortlists(batch, shortlist_size, is_excluded)
            for probe, shortlist in zip(batch, shortlists, strict=True):
                hits.append(self._rescore_shortlist(connection, probe, top_k, is_excluded, shortlist))
        return hits

    def _rescore_shortlist(
        self, connection: Connection, probe: np.ndarray, top_k: int, is_excluded: np.ndarray, shortlist: Shortlist
    ) -> list[Hit]:
        """Score photos exactly in descending order of bound, until no remaining bound reaches the k-th best score."""
        scores: dict[int, float] = {}
        while True:
            hits = self._select_best_per_subject(scores)
            min_score = hits[top_k - 1].score if len(hits) >= top_k else -np.inf
            eligible = shortlist.rows[shortlist.bounds >= min_score].tolist()
            if unscored := [photo for photo in eligible if photo not in scores]:
                batch = unscored[: max(top_k + 16, 2 * len(scores))]
                if len(batch_scores := score_photos(connection, self.release, batch, probe)) < len(batch):
                    self._invalidate()
                    raise HfrError(
                        "The gallery's database was modified outside hfr, so its index is reloaded. Try again."
                    )
                scores |= batch_scores
            elif shortlist.remainder_bound is None or shortlist.remainder_bound < min_score:
                return [hit for hit in hits if hit.score >= min_score]
            else:
                (shortlist,) = self._quantized.find_shortlists(probe[None], 8 * len(shortlist.rows), is_excluded)

    def _select_best_per_subject(self, scores: dict[int, float]) -> list[Hit]:
        """Return the highest-scoring photo of each subject, in descending order of score."""
        photos, values = np.fromiter(scores, int), np.fromiter(scores.values(), float)
        order = np.lexsort([photos, -values])
        indices = order[np.sort(np.unique(self._quantized.subject_numbers[photos[order]], return_index=True)[1])]
        return list(map(Hit, photos[indices].tolist(), values[indices].tolist()))

    def _needs_rebuild(self) -> bool:
        """Rebuild until the quantization is scaled from a full batch of templates. So few rows reload quickly."""
        return self._quantized.scaling_sample_size < ROW_BATCH_SIZE

    def _reset_storage(self) -> None:
        self._quantized = QuantizedTemplates(self._offset_mask)

    def _reserve_capacity(self, last_photo: int) -> None:
        self._quantized.reserve_capacity(last_photo)

    def _build_change_query(self, after_revision: int) -> SelectQuery:
        return SELECT_TEMPLATES.where(templates.c.revision > after_revision).params(release=self.release)

    def _store_rows(self, rows: Sequence[Any]) -> None:
        photo_numbers, subject_numbers = np.array([row[:2] for row in rows]).T
        self._quantized.store_rows(photo_numbers, subject_numbers, decrypt_templates(rows, self.release))

    def _remove_photos(self, photo_numbers: np.ndarray) -> None:
        self._quantized.clear_rows(photo_numbers)
