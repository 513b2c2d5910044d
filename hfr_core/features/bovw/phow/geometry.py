"""The definition of a PHOW descriptor: the grids, filters and constants that all back ends share.

For each bin size s the image is blurred, and each pixel's gradient is split between the two nearest of
8 orientations. A SIFT bin sums one orientation under a triangle of half-width s, so filtering the 8 planes
once with that triangle gives every bin of every descriptor. A descriptor is then 4x4 samples of the
planes, s apart, each weighted by the mean of the Gaussian window over its bin (VLFeat's "fast" mode).
It is normalized, clipped at 0.2, normalized again, and stored as min(512 d, 255).
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hfr_core.config.schema import PhowSettings

BINS = 4
ORIENTATIONS = 8
CLIP_THRESHOLD, OUTPUT_SCALE, MAX_OUTPUT = np.float32(0.2), np.float32(512), np.float32(255)
EPSILON = np.finfo(np.float32).eps
# VLFeat treats a squared gradient magnitude below this as zero.
MIN_SQUARED_GRADIENT = np.float32(1e-8)
# VLFeat's arctangent, in orientation bins: with r = (|x| - |y|) / (|x| + |y|), the angle in the first
# quadrant is 1 + (ATAN_CUBIC r^2 - ATAN_LINEAR) r. Its error, up to 0.01 bins, is visible in the descriptors.
ATAN_CUBIC, ATAN_LINEAR = np.float32(0.1821 * 4 / math.pi), np.float32(0.9675 * 4 / math.pi)


class Scale(NamedTuple):
    """The grid and filters of one bin size. The first bin of frame (i, j) is at origin + step * (i, j)."""

    size: int  # of a bin, in pixels
    origin: int
    step: int
    rows: int
    columns: int
    start_index: int  # index of this scale's first descriptor
    blur_taps: np.ndarray
    triangle_taps: np.ndarray
    window: np.ndarray  # (128,) weights of the bins
    min_bin_sum: float  # a descriptor that sums to less has too little contrast, and becomes zero

    @property
    def end_index(self) -> int:
        return self.start_index + self.rows * self.columns

    def compute_centers(self) -> np.ndarray:
        """Return the (rows * columns, 2) y and x coordinates of the frame centers, in row-major order."""
        grid = np.indices((self.rows, self.columns)).reshape(2, -1).T
        return self.origin + self.step * grid + self.size * (BINS - 1) / 2


@lru_cache(maxsize=32)
def compute_scales(shape: tuple[int, int], settings: PhowSettings) -> tuple[Scale, ...]:
    """Return the scales that have at least one frame in an image of `shape`."""
    scales: list[Scale] = []
    for size in settings.sizes:
        origin = 3 * (max(settings.sizes) - size) // 2  # so that all scales share their centers
        span = (BINS - 1) * size + 1
        rows, columns = ((side - origin - span) // settings.step + 1 for side in shape)
        if rows > 0 and columns > 0:
            scales.append(
                Scale(
                    size,
                    origin,
                    settings.step,
                    rows,
                    columns,
                    start_index=count_descriptors(scales),
                    blur_taps=_compute_gaussian_taps(size / settings.magnification),
                    triangle_taps=(1 - np.abs(np.arange(1 - size, size)) / size).astype(np.float32),
                    window=_compute_window_weights(size, settings.window),
                    min_bin_sum=settings.contrast * span**2,
                )
            )
    return tuple(scales)


def count_descriptors(scales: tuple[Scale, ...] | list[Scale]) -> int:
    return scales[-1].end_index if scales else 0


def _compute_gaussian_taps(sigma: float) -> np.ndarray:
    radius = math.ceil(4 * sigma)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return (taps / taps.sum()).astype(np.float32)


def _compute_window_weights(size: int, window_size: float) -> np.ndarray:
    """Return the mean over each bin of a Gaussian window whose standard deviation is `window_size` bins."""
    centers = size * (np.arange(BINS) - (BINS - 1) / 2)
    distances = np.arange(1 - size, size) - centers[:, None]
    means = np.exp(-0.5 * (distances / (size * window_size)) ** 2).mean(axis=1)
    return np.repeat(np.outer(means, means), ORIENTATIONS).astype(np.float32)
