"""Histograms of visual words, in the paper's layout or in that of VLFeat's Caltech-101 demo."""

from functools import lru_cache

import numpy as np

from hfr_core.config.schema import PhowSettings
from hfr_core.features.bovw.phow.geometry import compute_scales

SPATIAL_GRID_SIZES = (2, 4)


class HistogramLayout:
    """Assigns descriptors to histogram cells: by scale if `name` is "scales", else to a cell of each spatial grid."""

    def __init__(self, name: str, shape: tuple[int, int], phow: PhowSettings) -> None:
        scales = compute_scales(shape, phow)
        if name == "scales":
            levels = [np.repeat(np.arange(len(scales)), [scale.rows * scale.columns for scale in scales])]
            self.cell_count = len(scales)
        else:
            centers = np.concatenate([scale.compute_centers() for scale in scales]) / (np.array(shape) - 1)
            levels, self.cell_count = [], 0
            for grid_size in SPATIAL_GRID_SIZES:
                row, column = (centers * grid_size).astype(int).T
                levels.append(self.cell_count + row * grid_size + column)
                self.cell_count += grid_size * grid_size
        self.cells = np.array(levels)  # (levels, descriptors) cell indices

    def count_words(self, word_indices: np.ndarray, word_count: int) -> np.ndarray:
        """Return the (cells, word_count) counts of one face's (descriptors,) `word_indices`."""
        counts = np.bincount((self.cells * word_count + word_indices).ravel(), minlength=self.cell_count * word_count)
        return counts.astype(np.int32).reshape(self.cell_count, word_count)


get_histogram_layout = lru_cache(maxsize=8)(HistogramLayout)


def normalize_histograms(counts: np.ndarray, square_root: bool) -> np.ndarray:
    """Return (faces, cells, words) `counts` as (faces, cells * words), L1-normalized per cell before `square_root`."""
    frequencies = np.divide(counts, np.maximum(counts.sum(axis=2, keepdims=True), 1), dtype=np.float32)
    return (np.sqrt(frequencies, out=frequencies) if square_root else frequencies).reshape(len(counts), -1)
