"""Ranks the gallery's subjects for probe templates, from in-memory caches that follow the database."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import batched
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection

from hfr_core.errors import HfrError, replace_surrogates
from hfr_core.gallery.attributes.cache import AttributeCache
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.database.photos import read_photo_labels
from hfr_core.gallery.database.schema import GalleryState, read_state
from hfr_core.gallery.index.incremental_cache import IncrementalCache
from hfr_core.gallery.index.template_index import PROBE_BATCH_SIZE, Hit, TemplateIndex
from hfr_core.gallery.releases import get_release_matcher, read_current_state
from hfr_core.gallery.responses import Candidate, Exclusion
from hfr_core.gallery.screening import get_reference
from hfr_core.matching.out_of_distribution import ReferenceDistribution
from hfr_core.matching.similarity import NON_FINITE_SCORES_MESSAGE

EMPTY_GALLERY_MESSAGE = "The gallery is empty. Add photos with `hfr enroll MANIFEST`."


class Ranking(NamedTuple):
    candidates: list[list[Candidate]]  # one list per probe
    gallery_size: int
    excluded_count: int  # the number of subjects that the filters excluded
    exclusions: list[Exclusion]
    warnings: list[str]


class Ranker:
    """Caches the indexes and the attributes. Each ranking first applies the latest changes, so it is never stale."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._indexes: dict[str, TemplateIndex] = {}  # by release
        self._indexes_lock = threading.Lock()
        self._attributes = AttributeCache()

    def rank_templates(
        self, release: str, probes: np.ndarray, top_k: int, filters: Sequence[str] = ()
    ) -> Ranking | None:
        """Return the `top_k` subjects for each row of `probes`, with ties ordered by subject id.

        Return None if `release`, whose matcher computed `probes`, is no longer live.
        """
        if not np.isfinite(probes).all():
            raise HfrError(NON_FINITE_SCORES_MESSAGE)
        index = self._get_index(release)
        if filters and not self._attributes.revision:  # the first load is slow, so it must not hold the index's lock
            self._refresh_cache(self._attributes)
        with self._attributes.lock if filters else nullcontext(), index.lock, self.database.begin_read() as connection:
            if (state := read_state(connection)).live != release:
                return None
            if not state.gallery_size:
                raise HfrError(EMPTY_GALLERY_MESSAGE)
            index.refresh(connection, state)
            if filters:
                self._attributes.refresh(connection, state)
            is_excluded, exclusions, warnings = self._attributes.apply_filters(filters, state.last_subject)
            excluded_count = int(np.count_nonzero(is_excluded))
            is_excluded[0] = True  # subject number 0 marks the unused rows of the index
            hits = index.find_top_hits(connection, probes, top_k, is_excluded)
            candidates = list(_generate_candidates(connection, hits, top_k))
        return Ranking(candidates, state.gallery_size, excluded_count, exclusions, warnings)

    def refresh_caches(self) -> GalleryState:
        """Load the latest changes, including the templates of a running promotion, so that no search has to."""
        state = read_current_state(self.database)
        for release in state.releases:
            self._refresh_cache(self._get_index(release))
            self._load_reference(release, state)
        if self._attributes.revision:  # the attributes use no memory until they are first needed
            self._refresh_cache(self._attributes)
        return state

    def _load_reference(self, release: str, state: GalleryState) -> tuple[ReferenceDistribution | None, list[str]]:
        """Return the probes' reference distribution, and warnings. A ranking does not need an intact calibration."""
        try:
            reference = get_reference(self.database.workspace, release, state.calibrations)
        except HfrError as error:
            return None, [replace_surrogates(str(error))]
        return reference if reference and reference.get_modalities("probe") else None, []

    def _refresh_cache(self, cache: IncrementalCache) -> None:
        with cache.lock, self.database.begin_read() as connection:
            cache.refresh(connection, read_state(connection))

    def _get_index(self, release: str) -> TemplateIndex:
        """Return the index of `release`, and evict the indexes of releases that are neither live nor next."""
        if (index := self._indexes.get(release)) is None or len(self._indexes) > 1:
            offset_mask = get_release_matcher(self.database.workspace, release).offset_mask
            with self._indexes_lock:
                index = self._indexes.setdefault(release, TemplateIndex(release, offset_mask))
                active_releases = read_current_state(self.database).releases
                self._indexes = {name: cached for name, cached in self._indexes.items() if name in active_releases}
        return index


def _generate_candidates(
    connection: Connection, hits_by_probe: Sequence[Sequence[Hit]], top_k: int
) -> Iterator[list[Candidate]]:
    """Yield each probe's candidates. Probes have many hits in common, so labels are read once per batch of probes."""
    for batch in batched(hits_by_probe, PROBE_BATCH_SIZE):
        labels = read_photo_labels(connection, sorted({hit.photo for hits in batch for hit in hits}))
        for hits in batch:
            top_hits = sorted(hits, key=lambda hit: (-hit.score, labels[hit.photo].subject))[:top_k]
            yield [
                Candidate(
                    rank=rank,
                    subject=labels[photo].subject,
                    score=score,
                    photo=photo,
                    attributes=labels[photo].attributes,
                )
                for rank, (photo, score) in enumerate(top_hits, start=1)
            ]
