"""The bag-of-visual-words feature: histograms of PHOW descriptors that are quantized with a dictionary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field, PositiveInt

from hfr_core.cache.store import CacheEntry
from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.config.schema import CachedView, FeatureSettings, PhowSettings
from hfr_core.features.base import BaseFeature, register_feature
from hfr_core.features.bovw.dictionary import fit_dictionary, sample_descriptors
from hfr_core.features.bovw.histograms import HistogramLayout, get_histogram_layout, normalize_histograms
from hfr_core.features.bovw.phow import compute_descriptors, load_backend
from hfr_core.features.bovw.quantization import find_nearest_words
from hfr_core.features.fit_context import FitContext
from hfr_core.imaging.alignment import CROP_SIZE
from hfr_core.imaging.faces import Face
from hfr_core.storage.hashing import compute_sha256


class BovwSettings(FeatureSettings):
    kind: Literal["bovw"] = "bovw"
    phow: PhowSettings = PhowSettings()
    words: int = Field(600, ge=2, le=16_384)
    samples: PositiveInt = 100_000
    layout: Literal["scales", "spatial"] = "scales"
    square_root: bool = False

    @property
    def view(self) -> CachedView:
        return self.phow


@register_feature("bovw")
@dataclass(frozen=True)
class BovwFeature(BaseFeature):
    settings: BovwSettings
    words: np.ndarray  # (words, 128) uint8

    settings_class = BovwSettings

    @classmethod
    def fit(cls, settings: BovwSettings, context: FitContext) -> "BovwFeature":
        faces, seed = context.faces, context.settings.seed

        def fit_words() -> np.ndarray:
            random = np.random.default_rng(seed)
            samples = sample_descriptors(
                faces.entries[settings.phow],
                CacheEntry.read_array,
                settings.samples,
                lambda population, size: random.choice(population, size, replace=False),
            )
            return fit_dictionary(samples, settings.words, seed)

        inputs = (faces.keys, settings.model_dump(include={"phow", "words", "samples"}), seed)
        return cls(settings, faces.get_or_compute_array("dictionaries", inputs, fit_words))

    def encode_faces(self, faces: Sequence[Face]) -> np.ndarray:
        return self.compute_histograms(np.stack([face.crop for face in faces]))

    def compute_histograms(self, crops: np.ndarray) -> np.ndarray:
        """Convert (faces, 150, 150) `crops` to (faces, cells * words), holding one face's descriptors at a time."""
        phow = self.settings.phow
        if phow.backend == "torch":
            load_backend(phow)
            from hfr_core.features.bovw.histograms_torch import count_words

            counts = count_words(crops, phow, self.words, self._layout)
        else:
            nearest = (find_nearest_words(compute_descriptors(crop[None], phow)[0], self.words) for crop in crops)
            counts = np.stack([self._layout.count_words(face, len(self.words)) for face in nearest])
        return normalize_histograms(counts, self.settings.square_root)

    def encode_stored(self, faces: StoredFaces) -> np.ndarray:
        """Cache two stages: the nearest words, which all layouts share, and the counts, which all scorers share."""
        inputs = (faces.keys, self.settings.phow.model_dump(), compute_sha256(self.words.tobytes()))

        def quantize_descriptors() -> np.ndarray:
            entries = faces.entries[self.settings.phow]
            return np.stack([find_nearest_words(entry.read_array(), self.words) for entry in entries])

        def count_stored_words() -> np.ndarray:
            nearest = faces.get_or_compute_array("words", inputs, quantize_descriptors)
            return np.stack([self._layout.count_words(face, len(self.words)) for face in nearest])

        counts = faces.get_or_compute_array("histograms", (inputs, self.settings.layout), count_stored_words)
        return normalize_histograms(counts, self.settings.square_root)

    @property
    def _layout(self) -> HistogramLayout:
        return get_histogram_layout(self.settings.layout, (CROP_SIZE, CROP_SIZE), self.settings.phow)
