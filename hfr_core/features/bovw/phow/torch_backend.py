"""The batched torch PHOW back end: compiled with `torch.compile` on a GPU, eager on the CPU."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from hfr_core.compute.devices import select_device
from hfr_core.config.schema import DESCRIPTOR_LENGTH, PhowSettings
from hfr_core.features.bovw.phow import geometry
from hfr_core.features.bovw.phow.geometry import BINS, ORIENTATIONS, compute_scales

# Converted to Python floats, which the compiler folds into its kernels.
CLIP_THRESHOLD = float(geometry.CLIP_THRESHOLD)
OUTPUT_SCALE, MAX_OUTPUT = float(geometry.OUTPUT_SCALE), float(geometry.MAX_OUTPUT)
EPSILON, MIN_SQUARED_GRADIENT = float(geometry.EPSILON), float(geometry.MIN_SQUARED_GRADIENT)
ATAN_CUBIC, ATAN_LINEAR = float(geometry.ATAN_CUBIC), float(geometry.ATAN_LINEAR)


def compute_descriptors(images: np.ndarray, settings: PhowSettings) -> np.ndarray:
    return compute_descriptor_tensor(torch.tensor(images, device=select_device()), settings).cpu().numpy()


def compute_descriptor_tensor(images: Tensor, settings: PhowSettings) -> Tensor:
    """Return (batch, n, 128) uint8 descriptors of (batch, height, width) float32 `images`, on the same device."""
    return _build_extractor((images.shape[1], images.shape[2]), settings, images.device)(images)


@cache
def _build_extractor(shape: tuple[int, int], settings: PhowSettings, device: torch.device) -> Callable[..., Tensor]:
    extractors = [_build_scale_extractor(scale, device) for scale in compute_scales(shape, settings)]

    def extract_all_scales(images: Tensor) -> Tensor:
        empty = images.new_empty((len(images), 0, DESCRIPTOR_LENGTH), dtype=torch.uint8)
        return torch.cat([empty, *(extract(images) for extract in extractors)], dim=1)

    return torch.compile(extract_all_scales) if device.type == "cuda" else extract_all_scales


def _build_scale_extractor(scale: geometry.Scale, device: torch.device) -> Callable[[Tensor], Tensor]:
    blur, triangle = tuple(scale.blur_taps.tolist()), tuple(scale.triangle_taps.tolist())
    window = torch.tensor(scale.window, device=device)
    size, origin, step, min_bin_sum = scale.size, scale.origin, scale.step, scale.min_bin_sum
    span = (BINS - 1) * size + 1

    def extract_scale(images: Tensor) -> Tensor:
        planes = _apply_filter(_bin_gradients(_apply_filter(images[:, None], blur)), triangle)
        # (batch, orientation, row, column, bin y, bin x), without a copy
        frames = planes[..., origin:, origin:].unfold(2, span, step).unfold(3, span, step)[..., ::size, ::size]
        bins = frames.permute(0, 2, 3, 4, 5, 1).reshape(len(images), -1, DESCRIPTOR_LENGTH) * window
        has_contrast = bins.sum(-1, keepdim=True) >= min_bin_sum
        bins = _normalize_l2(_normalize_l2(bins).clamp(max=CLIP_THRESHOLD))
        return (bins * OUTPUT_SCALE * has_contrast).clamp(max=MAX_OUTPUT).to(torch.uint8)

    return extract_scale


def _apply_filter(planes: Tensor, taps: tuple[float, ...]) -> Tensor:
    """Apply a separable filter as sums of shifted views, since a convolution would round to TF32 on a GPU."""
    for axis in (3, 2):
        # Replicate the border with `cat`, because torch 2.11 cannot compile shifted views of the output of `pad`.
        first, last = ([planes.narrow(axis, index, 1)] * (len(taps) // 2) for index in (0, -1))
        planes = torch.cat([*first, planes, *last], axis)
        length = planes.shape[axis] - len(taps) + 1
        sums = planes.narrow(axis, 0, length) * taps[0]
        for shift in range(1, len(taps)):
            sums = sums.add(planes.narrow(axis, shift, length), alpha=taps[shift])
        planes = sums
    return planes


def _bin_gradients(images: Tensor) -> Tensor:
    """Return the (batch, 8, height, width) orientation planes of (batch, 1, height, width) `images`."""
    dy, dx = torch.gradient(images, dim=(2, 3))
    squared_magnitude = dx * dx + dy * dy
    magnitude = squared_magnitude.sqrt() * (squared_magnitude >= MIN_SQUARED_GRADIENT)
    ratio = (dx.abs() - dy.abs() - EPSILON) / (dx.abs() + dy.abs() + EPSILON)
    angle_from_vertical = 1 - (ATAN_CUBIC * ratio * ratio - ATAN_LINEAR) * ratio
    angle = torch.where(dx >= 0, 2 - angle_from_vertical, 2 + angle_from_vertical)
    angle = torch.where(dy < 0, ORIENTATIONS - angle, angle)
    distance = (angle - torch.arange(ORIENTATIONS, device=images.device)[:, None, None]).abs()
    return magnitude * (1 - torch.minimum(distance, (ORIENTATIONS - distance).abs())).clamp(min=0)


def _normalize_l2(bins: Tensor) -> Tensor:
    return bins / (bins.square().sum(-1, keepdim=True).sqrt() + EPSILON)
