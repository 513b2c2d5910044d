"""Histograms of gradient orientation on a grid of cells.

Orientations are unsigned, because a pencil line and the edge that it depicts have the same orientation whichever side
is darker. Each gradient is divided by the local mean magnitude, which normalizes lighting and pencil pressure.
"""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from hfr_core.compute.simd import kernel
from hfr_core.imaging.alignment import PORTRAIT_SIZE

ORIENTATION_BINS = 8
GRADIENT_STRIDE = 2  # pixels between sampled gradients
BLUR_SIGMA, NORMALIZATION_SIGMA = 0.6, 12  # pixels
NOISE_MAGNITUDE = 0.003  # added to the local mean, so that normalization does not amplify noise


class Grid(NamedTuple):
    cells: int  # along each side
    sigma: float  # the standard deviation of a cell's Gaussian window, in pixels
    margin: float  # pixels from the edge of the portrait to that of the grid

    @property
    def centers(self) -> np.ndarray:
        """The centers of the cells along one axis, in pixels."""
        return self.margin + (np.arange(self.cells) + 0.5) * (PORTRAIT_SIZE - 2 * self.margin) / self.cells - 0.5

    def compute_windows(self, positions: np.ndarray) -> np.ndarray:
        """Return (cells, len(positions)) Gaussian weights that average the values at `positions` for each cell."""
        weights = np.exp(-0.5 * ((self.centers[:, None] - positions) / self.sigma) ** 2)
        weights[weights < 1e-6] = 0  # denormal numbers are slow
        return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def compute_orientation_histograms(face: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the square roots of the mean gradient magnitude per cell and orientation.

    `face` is a (144, 144) float32 image. The result has shape (cells * cells * ORIENTATION_BINS,).
    """
    smooth = cv2.GaussianBlur(face, (5, 5), BLUR_SIGMA, borderType=cv2.BORDER_REPLICATE)
    dx, dy = (
        cv2.Sobel(smooth, -1, x, 1 - x, ksize=1, borderType=cv2.BORDER_REPLICATE)[::GRADIENT_STRIDE, ::GRADIENT_STRIDE]
        for x in (1, 0)
    )
    magnitude, angle = cv2.cartToPolar(dx, dy)
    magnitude /= _get_normalization_windows() @ magnitude @ _get_normalization_windows().T + NOISE_MAGNITUDE
    planes = np.zeros((*magnitude.shape, ORIENTATION_BINS), np.float32)
    _bin_gradients(magnitude, angle, planes)
    windows = _get_cell_windows(grid)
    rows = (windows @ planes.reshape(len(planes), -1)).reshape(grid.cells, -1, ORIENTATION_BINS)
    return np.sqrt(windows @ rows).ravel()


@kernel
def _bin_gradients(magnitude: np.ndarray, angle: np.ndarray, planes: np.ndarray) -> None:
    """Split each gradient's magnitude linearly between its two nearest orientation bins in `planes`."""
    for y, x in np.ndindex(magnitude.shape):
        direction = angle[y, x] * np.float32(ORIENTATION_BINS / np.pi)
        lower_bin = int(direction)
        upper_weight = magnitude[y, x] * (direction - lower_bin)
        planes[y, x, lower_bin % ORIENTATION_BINS] = magnitude[y, x] - upper_weight
        planes[y, x, (lower_bin + 1) % ORIENTATION_BINS] = upper_weight


@cache
def _get_cell_windows(grid: Grid) -> np.ndarray:
    return grid.compute_windows(np.arange(0, PORTRAIT_SIZE, GRADIENT_STRIDE))


def _get_normalization_windows() -> np.ndarray:
    return _get_cell_windows(Grid(PORTRAIT_SIZE // GRADIENT_STRIDE, NORMALIZATION_SIGMA, 0))
