"""The reference implementation and the tolerance that PHOW back ends are tested against."""

import cv2
import numpy as np

from hfr_core.config.schema import PhowSettings


def compute_reference_descriptors(vlfeat, image, settings=PhowSettings()):  # noqa: B008
    """Return the descriptors and frame centers of VLFeat's vl_phow, computed independently of hfr's `geometry`."""
    scale_descriptors, centers = [np.empty((0, 128), np.uint8)], [np.empty((0, 2))]
    for size in settings.sizes:
        sigma, start = size / settings.magnification, int(1.5 * (max(settings.sizes) - size))
        if min(image.shape) <= start + 3 * size:
            continue
        tap_count = 2 * int(np.ceil(4 * sigma)) + 1
        blurred = cv2.GaussianBlur(image.astype(float), (tap_count, tap_count), sigma, borderType=cv2.BORDER_REPLICATE)
        bounds = (start, start, image.shape[0] - 1, image.shape[1] - 1)
        frames, descriptors = vlfeat.dsift(blurred, settings.step, size, bounds, settings.window, norm=True, fast=True)
        scale_descriptors.append(descriptors * (frames[:, 2:] >= settings.contrast))
        centers.append(frames[:, :2])
    return np.concatenate(scale_descriptors), np.concatenate(centers)


def assert_descriptors_agree(actual, expected):
    """Assert that at least 99.9% of the elements differ by at most 1."""
    assert actual.shape == expected.shape
    assert actual.dtype == np.uint8
    assert np.mean(np.abs(actual.astype(int) - expected) <= 1) >= 0.999
