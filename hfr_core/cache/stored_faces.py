"""A set of training images whose views are in the feature store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel

from hfr_core.cache.erasure_guard import ErasureGuard
from hfr_core.cache.store import CacheEntry, FeatureStore
from hfr_core.config.schema import CachedView
from hfr_core.datasets.manifests import FailedImage, Sample, list_failed_images
from hfr_core.storage.hashing import compute_content_hash


class ExtractionSummary(BaseModel):
    images: int
    computed: int  # the number of images that were not in the store before
    fingerprint: str
    synthetic: bool
    failures: list[FailedImage]


@dataclass(frozen=True)
class StoredFaces:
    """Extracted training images, in an order that is independent of the manifest's.

    For each view, `entries` has one item per sample.
    """

    erasure_guard: ErasureGuard
    samples: list[Sample]
    entries: dict[CachedView, list[CacheEntry]]
    failures: dict[Sample, str] = field(default_factory=dict)
    computed: int = 0  # the number of images that were not in the store before

    @property
    def store(self) -> FeatureStore:
        return self.erasure_guard.store

    @property
    def pixel_hashes(self) -> list[str]:
        return [entry.pixel_hash for entry in self._first_view_entries]

    @property
    def keys(self) -> list[str]:
        return [entry.key for entry in self._first_view_entries]

    @property
    def fingerprint(self) -> str:
        """A hash of the images, landmarks and labels. It does not depend on paths."""
        labels = [(sample.subject, sample.modality, *sample.source_label) for sample in self.samples]
        return compute_content_hash(self.keys, labels)

    @property
    def synthetic(self) -> bool:
        return any(sample.is_synthetic for sample in self.samples)

    @property
    def _first_view_entries(self) -> list[CacheEntry]:
        return next(iter(self.entries.values()))

    def get_or_compute_array(self, kind: str, inputs: Any, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Like `FeatureStore.get_or_compute_array` for an array derived from these images, guarded against erasure."""
        return self.erasure_guard.run_guarded(
            partial(self.store.get_or_compute_array, kind, inputs, compute), self.store.delete_derived_arrays
        )

    def summarize(self) -> ExtractionSummary:
        return ExtractionSummary(
            images=len(self.samples),
            computed=self.computed,
            fingerprint=self.fingerprint,
            synthetic=self.synthetic,
            failures=list_failed_images(self.failures),
        )

    def select_balanced_subset(self, count: int) -> "StoredFaces":
        """Return at most `count` evenly spaced photos, and at most as many probe images."""
        is_photo = np.array([sample.is_photo for sample in self.samples])
        groups = (np.array_split(np.flatnonzero(mask), count) for mask in (is_photo, ~is_photo))
        return self.select_subset([self.samples[indices[0]] for group in groups for indices in group if len(indices)])

    def select_subset(self, samples: Sequence[Sample]) -> "StoredFaces":
        selected = set(samples)
        indices = [index for index, sample in enumerate(self.samples) if sample in selected]
        entries = {view: [entries[index] for index in indices] for view, entries in self.entries.items()}
        return StoredFaces(self.erasure_guard, [self.samples[index] for index in indices], entries)
