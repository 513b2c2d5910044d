"""The out-of-distribution test: whether a face crop is of the kind that a calibration was measured on.

Two descriptors are tested. Texture separates media (a photo, one artist's pencil, another's), and layout separates
framings (a frontal face, a profile, a whole portrait). Each has a Gaussian for each modality, and a crop must lie
within both. Neither depends on the matcher, whose templates are trained to ignore these differences.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np

from hfr_core.datasets.manifests import PHOTO, Sample
from hfr_core.imaging.alignment import PORTRAIT_SIZE
from hfr_core.imaging.orientations import Grid, compute_orientation_histograms
from hfr_core.scorers.base import Side

LEVEL_QUANTILES, BAND_QUANTILES = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98), (0.02, 0.25, 0.75, 0.98)
BAND_SIGMAS = (0.7, 1.5, 3, 6, 12)  # in pixels
LAYOUT_GRID = Grid(cells=6, sigma=8, margin=8)
MIN_SUBJECTS = FOLD_COUNT = 10  # of one modality
COVERAGE = 0.99  # the fraction of in-distribution images that each descriptor accepts


class Appearance(NamedTuple):
    texture: np.ndarray
    layout: np.ndarray


def compute_appearance(crop: np.ndarray) -> Appearance:
    """Return the descriptors of a gray `crop` in [0, 1]. Texture is quantiles of its levels and of five bands."""
    crop = np.clip(crop, 0, 1, dtype=np.float32)
    blurred = np.stack([crop, *(cv2.GaussianBlur(crop, (0, 0), sigma) for sigma in BAND_SIGMAS)])[:, ::2, ::2]
    levels = _compute_quantiles(blurred[:1], LEVEL_QUANTILES)
    bands = _compute_quantiles(blurred[:-1] - blurred[1:], BAND_QUANTILES)
    texture = np.hstack([np.log((levels + 0.02) / (1.02 - levels)), np.arcsinh(500 * bands)])
    return Appearance(
        texture, compute_orientation_histograms(np.sqrt(cv2.resize(crop, (PORTRAIT_SIZE, PORTRAIT_SIZE))), LAYOUT_GRID)
    )


@dataclass(frozen=True, eq=False)
class ReferenceDistribution:
    """Statistics over many subjects; it holds no single image's values."""

    # Under `MODALITY/DESCRIPTOR`: a (d + 1, d) array of the mean, and a matrix that maps the accepted
    # deviations from it into the unit ball.
    arrays: Mapping[str, np.ndarray]

    @classmethod
    def fit(cls, appearances: Mapping[Sample, Appearance]) -> Self:
        """Fit each modality that has at least MIN_SUBJECTS subjects. Images of the others are out of distribution."""
        arrays = {}
        for modality in sorted({sample.modality for sample in appearances}):
            samples = [sample for sample in appearances if sample.modality == modality]
            subjects, indices = np.unique([sample.subject for sample in samples], return_inverse=True)
            if len(subjects) >= MIN_SUBJECTS:
                for name in Appearance._fields:
                    vectors = np.array([getattr(appearances[sample], name) for sample in samples], float)
                    arrays[f"{modality}/{name}"] = _fit_ellipsoid(vectors, indices)
        return cls(arrays)

    def get_modalities(self, side: Side) -> set[str]:
        modalities = {key.rpartition("/")[0] for key in self.arrays}
        return modalities & {PHOTO} if side == "gallery" else modalities - {PHOTO}

    def contains(self, crop: np.ndarray, side: Side) -> bool:
        """Return whether `crop` is in the distribution of any modality of `side`."""
        descriptors = compute_appearance(crop)._asdict().items()
        return any(
            all(_compute_distances(self.arrays[f"{modality}/{name}"], vector) <= 1 for name, vector in descriptors)
            for modality in self.get_modalities(side)
        )


def _compute_quantiles(images: np.ndarray, quantiles: Sequence[float]) -> np.ndarray:
    values = np.sort(images.reshape(len(images), -1))
    return values[:, np.multiply(quantiles, values.shape[1]).astype(int)].ravel()


def _fit_ellipsoid(vectors: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """Return a Gaussian scaled by the upper prediction bound of the log distance, cross-validated over subjects."""
    from scipy.special import stdtrit

    folds = (subjects % FOLD_COUNT == index for index in range(FOLD_COUNT))
    distances = np.concatenate([_compute_distances(_fit_gaussian(vectors[~fold]), vectors[fold]) for fold in folds])
    log_distances, subject_count = np.log(distances + 1e-9), subjects.max() + 1
    radius = np.exp(
        log_distances.mean()
        + log_distances.std(ddof=1) * stdtrit(subject_count - 1, COVERAGE) * np.sqrt(1 + 1 / subject_count)
    )
    ellipsoid = _fit_gaussian(vectors)
    ellipsoid[1:] /= radius
    return np.ascontiguousarray(ellipsoid, np.float32)  # safetensors ignores strides


def _fit_gaussian(vectors: np.ndarray) -> np.ndarray:
    """Return the mean above a whitening matrix. Shrinkage allows fewer vectors than dimensions."""
    from sklearn.covariance import ledoit_wolf

    mean, scale = vectors.mean(axis=0), vectors.std(axis=0) + 1e-3
    covariance = ledoit_wolf((vectors - mean) / scale)[0] + 1e-6 * np.eye(len(mean))
    return np.vstack([mean, np.linalg.inv(np.linalg.cholesky(covariance)).T / scale[:, None]])


def _compute_distances(ellipsoid: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm((vectors - ellipsoid[0]) @ ellipsoid[1:], axis=-1)
