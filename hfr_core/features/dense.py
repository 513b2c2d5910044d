"""The dense feature: a grid of orientation histograms and a grid of visual-word histograms of a realigned face."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import numpy as np
from pydantic import Field

from hfr_core.compute.simd import kernel
from hfr_core.config.schema import DESCRIPTOR_LENGTH, FeatureSettings, PhowSettings
from hfr_core.features.base import PortraitFeature, register_feature
from hfr_core.features.bovw.dictionary import fit_dictionary, sample_descriptors
from hfr_core.features.bovw.phow import compute_descriptors
from hfr_core.features.bovw.phow.geometry import compute_scales
from hfr_core.features.bovw.quantization import find_nearest_words
from hfr_core.features.fit_context import FEATURE_VERSION, FitContext
from hfr_core.features.realignment import (
    apply_correction,
    convert_to_gamma_gray,
    estimate_correction,
    fit_regression,
    sample_gray_faces,
)
from hfr_core.imaging.alignment import PORTRAIT_SIZE
from hfr_core.imaging.orientations import ORIENTATION_BINS, Grid, compute_orientation_histograms

ORIENTATION_GRID, WORD_GRID = Grid(cells=18, sigma=3.5, margin=2), Grid(cells=8, sigma=7, margin=7.5)
WORD_WEIGHT = 0.7  # relative to the orientation histograms
INNER_RADII = (40, 34)  # vertical and horizontal, in pixels: from the brows to the lips, and between the temples
PHOW = PhowSettings(sizes=(3, 5), contrast=0)
DICTIONARY_SAMPLE_COUNT = 50_000  # descriptors that the dictionary is fitted on


class DenseSettings(FeatureSettings):
    kind: Literal["dense"] = "dense"
    words: int = Field(200, ge=0, le=1000)  # 0 leaves only the orientation histograms
    realign: int = Field(3, ge=0, le=10)
    outline: float = Field(0.5, ge=0, le=1)


@register_feature("dense")
@dataclass(frozen=True)
class DenseFeature(PortraitFeature):
    settings: DenseSettings
    regression: np.ndarray  # the realignment model
    words: np.ndarray  # (words, 128) uint8

    settings_class = DenseSettings

    @classmethod
    def fit(cls, settings: DenseSettings, context: FitContext) -> "DenseFeature":
        faces, seed = context.faces, context.settings.seed

        def fit_words() -> np.ndarray:
            random = np.random.default_rng(seed)
            samples = sample_descriptors(
                sample_gray_faces(faces, random),
                _compute_face_descriptors,
                DICTIONARY_SAMPLE_COUNT,
                lambda population, size: random.permutation(population)[:size],
            )
            return fit_dictionary(samples, settings.words, seed)

        words = np.empty((0, DESCRIPTOR_LENGTH), np.uint8)
        if settings.words:
            inputs = (FEATURE_VERSION, faces.keys, settings.words, seed)
            words = faces.get_or_compute_array("dictionaries", inputs, fit_words)
        return cls(settings, fit_regression(faces, seed), words)

    def embed(self, portraits: Sequence[np.ndarray]) -> np.ndarray:
        faces = (
            apply_correction(face, estimate_correction(face, self.regression, self.settings.realign))
            for face in map(convert_to_gamma_gray, portraits)
        )
        grids = [
            np.hstack([compute_orientation_histograms(face, ORIENTATION_GRID), self._compute_word_histograms(face)])
            for face in faces
        ]
        return np.stack(grids) * self._dimension_weights

    def _compute_word_histograms(self, face: np.ndarray) -> np.ndarray:
        """Return the square root of each word's frequency in each cell."""
        frequencies = np.zeros((len(self.words), WORD_GRID.cells**2), np.float32)
        if len(self.words):
            nearest = find_nearest_words(_compute_face_descriptors(face), self.words)
            _accumulate_frequencies(nearest, _compute_cell_memberships(), frequencies)
        return np.sqrt(frequencies).ravel()

    @cached_property
    def _dimension_weights(self) -> np.ndarray:
        """The weight of each dimension. Outer cells get `outline`, since a sketch's hair and outline are unreliable."""

        def compute_cell_weights(grid: Grid) -> np.ndarray:
            y, x = ((grid.centers - (PORTRAIT_SIZE - 1) / 2) / radius for radius in INNER_RADII)
            inner = np.exp(-0.5 * (y[:, None] ** 2 + x**2) ** 2).ravel()
            return inner + self.settings.outline * (1 - inner)

        parts = (
            compute_cell_weights(ORIENTATION_GRID).repeat(ORIENTATION_BINS),
            WORD_WEIGHT * np.tile(compute_cell_weights(WORD_GRID), len(self.words)),
        )
        return np.hstack(parts, dtype=np.float32)


def _compute_face_descriptors(face: np.ndarray) -> np.ndarray:
    return compute_descriptors(face[None], PHOW)[0]


@cache
def _compute_cell_memberships() -> np.ndarray:
    """Return the (descriptors, cells) weight of each descriptor in each cell. Each cell's weights sum to 1."""
    centers = np.concatenate(
        [scale.compute_centers() for scale in compute_scales((PORTRAIT_SIZE, PORTRAIT_SIZE), PHOW)]
    )
    rows, columns = (WORD_GRID.compute_windows(coordinates).T for coordinates in centers.T)
    weights = (rows[:, :, None] * columns[:, None]).reshape(len(centers), -1)
    return np.ascontiguousarray(weights / weights.sum(axis=0))


@kernel
def _accumulate_frequencies(nearest: np.ndarray, memberships: np.ndarray, frequencies: np.ndarray) -> None:
    for descriptor, word in enumerate(nearest):
        for cell in range(frequencies.shape[1]):
            frequencies[word, cell] += memberships[descriptor, cell]
