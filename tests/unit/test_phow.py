"""PHOW descriptors: every back end against VLFeat, and input validation."""

import cv2
import numpy as np
import pytest

from hfr_core import HfrError, phow
from hfr_core.config.schema import FaceSettings, PhowSettings
from hfr_core.features.bovw.phow.geometry import compute_scales
from hfr_core.imaging.faces import extract_face
from tests.support.phow import assert_descriptors_agree, compute_reference_descriptors

SHAPES = [(150, 150), (31, 31), (23, 64), (97, 41), (128, 129), (400, 333)]
CUSTOM_SETTINGS = PhowSettings(sizes=(3, 5, 12), step=2, magnification=4, window=2, contrast=0.02)


def build_test_images(fold, shape):
    """Return a photo, a sketch, uniform noise and a piecewise constant image, each of `shape`."""
    rng = np.random.default_rng(shape)
    crops = [extract_face(sample.image, FaceSettings()).crop for sample in fold.train[1:3]]
    blocks = cv2.resize(rng.random((4, 4), np.float32), shape[::-1], interpolation=cv2.INTER_NEAREST)
    return [*(cv2.resize(crop, shape[::-1]) for crop in crops), rng.random(shape, np.float32), blocks]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("backend", ["numba", "torch", "cyvlfeat"])
def test_backend_matches_vlfeat(vlfeat, fold, backend, shape):
    for image in build_test_images(fold, shape):
        assert_descriptors_agree(
            phow(image, PhowSettings(backend=backend)), compute_reference_descriptors(vlfeat, image)[0]
        )


@pytest.mark.parametrize("backend", ["numba", "torch", "cyvlfeat"])
def test_backend_matches_vlfeat_with_custom_settings(vlfeat, fold, backend):
    for image in build_test_images(fold, (90, 120)):
        assert_descriptors_agree(
            phow(image, CUSTOM_SETTINGS.model_copy(update={"backend": backend})),
            compute_reference_descriptors(vlfeat, image, CUSTOM_SETTINGS)[0],
        )


def test_descriptors_and_centers_match_vlfeat_at_random_sizes(vlfeat):
    rng = np.random.default_rng(0)
    for shape in rng.integers(22, 110, (40, 2)):
        image = rng.random(shape, np.float32)
        descriptors, expected_centers = compute_reference_descriptors(vlfeat, image)
        assert_descriptors_agree(phow(image), descriptors)
        centers = np.concatenate([scale.compute_centers() for scale in compute_scales(image.shape, PhowSettings())])
        np.testing.assert_array_equal(centers, expected_centers)


def test_torch_backend_matches_numba(fold, device):
    import torch

    from hfr_core.features.bovw.phow.torch_backend import compute_descriptor_tensor

    batch = np.stack(build_test_images(fold, (150, 150)))
    actual = compute_descriptor_tensor(torch.tensor(batch, device=device), PhowSettings())
    assert_descriptors_agree(actual.cpu().numpy(), np.stack([phow(image) for image in batch]))


def test_constant_crop_yields_6894_zero_descriptors():
    descriptors = phow(np.full((150, 150), 0.5, np.float32))
    assert descriptors.shape == (6894, 128)
    assert not descriptors.any()


def test_horizontal_ramp_fills_orientation_zero():
    bins = phow(np.tile(np.linspace(0, 1, 60), (60, 1))).reshape(-1, 16, 8)
    assert bins[..., 0].min() > 60
    assert bins[..., 1:].max() <= 1


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_image_smaller_than_frame_yields_no_descriptors(backend):
    assert phow(np.zeros((21, 300), np.float32), PhowSettings(backend=backend)).shape == (0, 128)


def test_descriptors_are_independent_of_strides_and_dtype():
    image = np.random.default_rng(0).random((120, 80), np.float32)[::2, ::-1]
    np.testing.assert_array_equal(phow(image.astype(float)), phow(image.copy()))
    np.testing.assert_array_equal(phow(image), phow(image.copy()))


@pytest.mark.parametrize(
    "image", [np.zeros((50, 50, 3)), np.zeros((50, 50), np.uint8), np.full((50, 50), 255.0), np.full((50, 50), np.nan)]
)
def test_phow_rejects_invalid_image(image):
    with pytest.raises(HfrError, match=r"\[0, 1\]"):
        phow(image)
