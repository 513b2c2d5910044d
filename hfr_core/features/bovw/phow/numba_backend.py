"""The Numba PHOW back end. Orientations are the last axis, so a bin is one vector load and a filter a flat loop."""

from typing import Any

import cv2
import numpy as np

from hfr_core.compute.simd import (
    LANES,
    allocate_aligned,
    concatenate_vectors,
    kernel,
    load_vector,
    reduce_sum,
    store_vector,
)
from hfr_core.config.schema import DESCRIPTOR_LENGTH, PhowSettings
from hfr_core.features.bovw.phow.geometry import (
    ATAN_CUBIC,
    ATAN_LINEAR,
    BINS,
    CLIP_THRESHOLD,
    EPSILON,
    MAX_OUTPUT,
    MIN_SQUARED_GRADIENT,
    ORIENTATIONS,
    OUTPUT_SCALE,
    Scale,
    compute_scales,
    count_descriptors,
)

STRIP_WIDTH = 8 * LANES  # eight accumulators hide the latency of a multiply-add
BLOCK_ROWS = 64  # frame rows per block, so that the planes of a large image stay in the cache
ZERO, HALF, ONE, TWO, EIGHT = map(np.float32, (0, 0.5, 1, 2, 8))


def compute_descriptors(images: np.ndarray, settings: PhowSettings) -> np.ndarray:
    scales = compute_scales(images.shape[1:], settings)
    descriptors = np.empty((len(images), count_descriptors(scales), DESCRIPTOR_LENGTH), np.uint8)
    for image, output in zip(images, descriptors, strict=True):
        for scale in scales:
            blurred = cv2.sepFilter2D(image, -1, scale.blur_taps, scale.blur_taps, borderType=cv2.BORDER_REPLICATE)
            frames = output[scale.start_index : scale.end_index].reshape(scale.rows, scale.columns, DESCRIPTOR_LENGTH)
            for row in range(0, scale.rows, BLOCK_ROWS):
                _compute_descriptor_block(
                    blurred, scale, scale.origin + row * scale.step, frames[row : row + BLOCK_ROWS]
                )
    return descriptors


@kernel
def _compute_descriptor_block(image: np.ndarray, scale: Scale, top: int, output: np.ndarray) -> None:
    """Fill the (rows, columns, 128) `output` with the descriptors whose first bins start at pixel row `top`."""
    height, width = image.shape
    radius = scale.size - 1
    # The extent in pixels from the first bin's center to the last bin's.
    extent_y = (len(output) - 1) * scale.step + (BINS - 1) * scale.size + 1
    extent_x = (scale.columns - 1) * scale.step + (BINS - 1) * scale.size + 1
    # If the bin size is a multiple of the step, only every step-th row is sampled.
    row_step = scale.step if scale.size % scale.step == 0 else 1

    row_stride = (extent_x * ORIENTATIONS + STRIP_WIDTH - 1) // STRIP_WIDTH * STRIP_WIDTH
    planes = allocate_aligned((extent_y + 2 * radius) * row_stride)
    row_buffer = allocate_aligned(row_stride + 2 * radius * ORIENTATIONS)
    lower_bins, weights = np.empty(width, np.uint32), np.empty((2, width), np.float32)
    for row in range(extent_y + 2 * radius):
        _bin_gradients(image, _clamp_index(top - radius + row, height), lower_bins, weights)
        row_buffer[:] = 0
        for column in range(extent_x + 2 * radius):
            x, bins = np.uint32(_clamp_index(scale.origin - radius + column, width)), np.uint32(column * ORIENTATIONS)
            row_buffer[bins + lower_bins[x] % np.uint32(ORIENTATIONS)] = weights[0, x]
            row_buffer[bins + (lower_bins[x] + np.uint32(1)) % np.uint32(ORIENTATIONS)] = weights[1, x]
        for offset in range(0, row_stride, STRIP_WIDTH):
            store_vector(
                planes, row * row_stride + offset, _apply_filter(row_buffer, offset, ORIENTATIONS, scale.triangle_taps)
            )
    # Filter vertically in place, one column strip after another, so that the inputs stay in the L1 cache.
    for left in range(0, row_stride, STRIP_WIDTH):
        for offset in range(left, extent_y * row_stride, row_step * row_stride):
            store_vector(planes, offset, _apply_filter(planes, offset, row_stride, scale.triangle_taps))
    _gather_descriptors(planes, row_stride, scale, output)


@kernel
def _clamp_index(index: int, length: int) -> int:
    return min(max(index, 0), length - 1)


@kernel
def _apply_filter(values: np.ndarray, offset: int, stride: int, taps: np.ndarray) -> Any:
    """Return STRIP_WIDTH outputs of the filter `taps`, whose inputs start at `offset` and are `stride` apart."""
    sums = load_vector(values, offset, STRIP_WIDTH) * taps[0]
    for tap in range(1, len(taps)):
        sums = sums + load_vector(values, offset + tap * stride, STRIP_WIDTH) * taps[tap]
    return sums


@kernel
def _bin_gradients(image: np.ndarray, y: int, lower_bins: np.ndarray, weights: np.ndarray) -> None:
    """Split the gradient magnitude of each pixel in row `y` between its two nearest orientations.

    `lower_bins` receives the first orientation's index, and the (2, width) `weights` the magnitudes of both.
    """
    height, width = image.shape
    above, row, below = image[max(y - 1, 0)], image[y], image[min(y + 1, height - 1)]
    y_scale = HALF if 0 < y < height - 1 else ONE
    lower_weights, upper_weights = weights[0], weights[1]
    x_gradients = lower_weights  # the same buffer: each element is read before it is overwritten
    x_gradients[0], x_gradients[width - 1] = row[1] - row[0], row[width - 1] - row[width - 2]
    for x in range(width - 2):
        x_gradients[x + 1] = HALF * (row[x + 2] - row[x])
    for x in range(width):
        dx, dy = x_gradients[x], y_scale * (below[x] - above[x])
        squared_magnitude = dx * dx + dy * dy
        magnitude = np.sqrt(squared_magnitude) if squared_magnitude >= MIN_SQUARED_GRADIENT else ZERO
        ratio = (abs(dx) - abs(dy) - EPSILON) / (abs(dx) + abs(dy) + EPSILON)
        angle_from_vertical = ONE - (ATAN_CUBIC * ratio * ratio - ATAN_LINEAR) * ratio
        angle = TWO - angle_from_vertical if dx >= 0 else TWO + angle_from_vertical
        angle = EIGHT - angle if dy < 0 else angle
        floor = np.floor(angle)
        lower_bins[x] = np.int32(floor)
        upper_weights[x] = magnitude * (angle - floor)
        lower_weights[x] = magnitude * (ONE - (angle - floor))


@kernel
def _gather_descriptors(planes: np.ndarray, row_stride: int, scale: Scale, output: np.ndarray) -> None:
    """Gather the 4x4 bins of each frame from the filtered `planes`, normalize them, and store them in `output`."""
    x_stride, y_stride = scale.size * ORIENTATIONS, scale.size * row_stride
    for row in range(len(output)):
        for column in range(scale.columns):
            offset = scale.step * (row * row_stride + column * ORIENTATIONS)
            top_half = concatenate_vectors(
                _load_bin_row(planes, offset, x_stride), _load_bin_row(planes, offset + y_stride, x_stride)
            )
            bottom_half = concatenate_vectors(
                _load_bin_row(planes, offset + 2 * y_stride, x_stride),
                _load_bin_row(planes, offset + 3 * y_stride, x_stride),
            )
            bins = concatenate_vectors(top_half, bottom_half) * load_vector(scale.window, 0, DESCRIPTOR_LENGTH)
            output_scale = OUTPUT_SCALE if reduce_sum(bins) >= scale.min_bin_sum else ZERO
            bins = min(bins * (ONE / (np.sqrt(reduce_sum(bins * bins)) + EPSILON)), CLIP_THRESHOLD)
            bins = min(bins * (output_scale / (np.sqrt(reduce_sum(bins * bins)) + EPSILON)), MAX_OUTPUT)
            store_vector(output, (row * scale.columns + column) * DESCRIPTOR_LENGTH, bins)


@kernel
def _load_bin_row(planes: np.ndarray, offset: int, x_stride: int) -> Any:
    left_half = concatenate_vectors(
        load_vector(planes, offset, ORIENTATIONS), load_vector(planes, offset + x_stride, ORIENTATIONS)
    )
    right_half = concatenate_vectors(
        load_vector(planes, offset + 2 * x_stride, ORIENTATIONS),
        load_vector(planes, offset + 3 * x_stride, ORIENTATIONS),
    )
    return concatenate_vectors(left_half, right_half)
