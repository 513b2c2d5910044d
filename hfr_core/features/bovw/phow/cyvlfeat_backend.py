"""The reference PHOW back end, built on VLFeat's dense SIFT.

`cyvlfeat.sift.phow` is unsuitable: it ignores the window size, reflects the border and offsets the grid by a pixel.
"""

import numpy as np
from cyvlfeat.sift import dsift
from scipy.ndimage import correlate1d

from hfr_core.config.schema import DESCRIPTOR_LENGTH, PhowSettings
from hfr_core.features.bovw.phow.geometry import compute_scales, count_descriptors


def compute_descriptors(images: np.ndarray, settings: PhowSettings) -> np.ndarray:
    _, height, width = images.shape
    scales = compute_scales((height, width), settings)
    descriptors = np.empty((len(images), count_descriptors(scales), DESCRIPTOR_LENGTH), np.uint8)
    for image, output in zip(images, descriptors, strict=True):
        for scale in scales:
            blurred = correlate1d(image, scale.blur_taps, axis=0, mode="nearest")
            frames, scale_descriptors = dsift(
                correlate1d(blurred, scale.blur_taps, axis=1, mode="nearest"),
                step=scale.step,
                size=scale.size,
                bounds=(scale.origin, scale.origin, height - 1, width - 1),
                window_size=settings.window,
                norm=True,
                fast=True,
            )
            scale_descriptors[frames[:, 2] < settings.contrast] = 0
            output[scale.start_index : scale.end_index] = scale_descriptors
    return descriptors
