"""Realignment: correcting a face's position, scale and rotation, whose detection errors differ between modalities.

Training faces are transformed at random, and a ridge regression learns to predict the transform from the orientation
histograms of the inner face. Inverting the prediction for a new face transforms it toward the mean face. A transform is
two complex numbers, shift and zoom, in units of half the side: the point z is sampled from z + shift + zoom z.
"""

from collections.abc import Sequence
from itertools import chain, cycle

import numpy as np
import scipy.linalg

from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.compute.mappers import map_in_threads
from hfr_core.config.schema import PortraitSettings
from hfr_core.features.fit_context import FEATURE_VERSION
from hfr_core.imaging.alignment import PORTRAIT_SIZE, warp_square
from hfr_core.imaging.orientations import Grid, compute_orientation_histograms
from hfr_core.imaging.pixel_formats import LUMA

INNER_FACE_GRID = Grid(cells=12, sigma=4, margin=24)
MAX_FACES, EXAMPLE_COUNT, TRANSFORM_DEVIATION = 400, 3000, 0.06
# Relative to the mean variance. It is large so as not to overfit the alignment errors of the training faces.
RIDGE = 20
CENTER = (PORTRAIT_SIZE - 1) / 2 * (1 + 1j)


def convert_to_gamma_gray(portrait: np.ndarray) -> np.ndarray:
    """Return gray levels in [0, 1] with a gamma of 0.5, which raises the contrast in shadows."""
    return np.sqrt(portrait @ (LUMA / 255), dtype=np.float32)


def sample_gray_faces(faces: StoredFaces, random: np.random.Generator) -> list[np.ndarray]:
    """Return the gamma-corrected gray images of at most MAX_FACES random training faces."""
    entries = faces.entries[PortraitSettings()]
    indices = random.permutation(len(entries))[:MAX_FACES]
    return [convert_to_gamma_gray(entries[index].read_array()) for index in indices]


def fit_regression(faces: StoredFaces, seed: int) -> np.ndarray:
    """Return the realignment model. It is cached in the store, so all channels share it."""
    return faces.get_or_compute_array(
        "moves",
        (FEATURE_VERSION, faces.keys, seed),
        lambda: _solve_regression(sample_gray_faces(faces, np.random.default_rng(seed)), seed),
    )


def estimate_correction(face: np.ndarray, regression: np.ndarray, steps: int) -> np.ndarray:
    """Return the transform that realigns the gray `face`, refined in `steps` iterations."""
    transform = np.zeros(4)
    for step in range(steps):
        corrected = apply_correction(face, transform) if step else face
        transform -= compute_orientation_histograms(corrected, INNER_FACE_GRID) @ regression[:-1] + regression[-1]
    return transform


def apply_correction(face: np.ndarray, transform: np.ndarray) -> np.ndarray:
    shift, zoom = transform.view(complex)
    return warp_square(face, shift * PORTRAIT_SIZE / 2 - zoom * CENTER, 1 + zoom, PORTRAIT_SIZE)


def _solve_regression(faces: Sequence[np.ndarray], seed: int) -> np.ndarray:
    """Return (orientations + 1, 4) regression weights, with the intercept in the last row."""
    random = np.random.default_rng(seed)
    transforms = random.normal(0, TRANSFORM_DEVIATION, (EXAMPLE_COUNT, 4))
    with_mirrors = [face[:, ::direction] for face in faces for direction in (1, -1)]
    batches = map_in_threads(_compute_transformed_histograms, list(zip(cycle(with_mirrors), transforms)), "Realignment")
    histograms = np.array(list(chain.from_iterable(batches)), np.float64)
    mean = histograms.mean(axis=0)
    scatter = (histograms - mean).T @ (histograms - mean)
    scatter += RIDGE * scatter.diagonal().mean() * np.eye(len(mean))
    weights = scipy.linalg.solve(scatter, (histograms - mean).T @ transforms, assume_a="pos")
    return np.vstack([weights, -mean @ weights]).astype(np.float32)


def _compute_transformed_histograms(examples: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    return [
        compute_orientation_histograms(apply_correction(face, transform), INNER_FACE_GRID)
        for face, transform in examples
    ]
