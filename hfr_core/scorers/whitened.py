"""The whitened cosine with hubness correction.

Each side is centered on its own mean, and the PCA axes are rescaled so that the within-subject covariance is the
identity. A hub is a photo that scores high against every probe. To correct for hubs, each score of a photo v is
reduced by b(v) = m.v + HUBNESS_DEVIATIONS sqrt(v' S v), where m and S are the mean and covariance of the training
probes' templates. This approximates the photo's highest score against a few hundred impostors.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import scipy.linalg

from hfr_core.config.schema import ScorerSettings
from hfr_core.scorers.base import BaseScorer, LabeledVectors, Side, register_scorer
from hfr_core.scorers.cosine import normalize_rows
from hfr_core.scorers.pca import compute_principal_axes

HUBNESS_DEVIATIONS = 2.5


@register_scorer("whitened")
@dataclass(frozen=True)
class WhitenedScorer(BaseScorer):
    projection: np.ndarray  # (d, k)
    centres: np.ndarray  # (2, k): the projected means of probes and of photos
    probe_mean: np.ndarray  # (k,)
    probe_covariance: np.ndarray  # (k, k)

    offset_count: ClassVar[int] = 1

    @classmethod
    def fit(cls, settings: ScorerSettings, examples: LabeledVectors) -> Self:
        vectors, subjects, is_photo = examples
        means = np.stack([vectors[side].mean(axis=0, dtype=np.float64) for side in (~is_photo, is_photo)])
        centered = vectors.astype(np.float32)
        for mean, side in zip(means, (~is_photo, is_photo), strict=True):
            np.subtract(centered, mean.astype(np.float32), out=centered, where=side[:, None])
        basis = compute_principal_axes(centered, settings.pca)
        reduced = LabeledVectors((centered @ basis).astype(np.float64), subjects, is_photo)
        counts, _, scatter = reduced.compute_subject_statistics()
        within = scatter / counts.sum() + reduced.compute_regularizer(settings.ridge)
        whitening = scipy.linalg.inv(scipy.linalg.cholesky(within))
        projection = basis @ whitening.astype(np.float32)
        probes = normalize_rows(reduced.vectors[~is_photo] @ whitening)
        arrays = projection, means @ projection, probes.mean(axis=0), np.atleast_2d(np.cov(probes.T))
        return cls(settings, *(array.astype(np.float32) for array in arrays))

    @property
    def template_length(self) -> int:
        return len(self.probe_mean) + 1

    def compute_templates(self, vectors: np.ndarray, side: Side) -> np.ndarray:
        """Return (n, k + 1) templates: [u, 1] for a probe, and [v, -b(v)] for a gallery photo."""
        points = normalize_rows(vectors @ self.projection - self.centres[int(side == "gallery")])
        if side == "probe":
            return np.column_stack([points, np.ones(len(points), np.float32)])
        variances = np.einsum("ij,ij->i", points @ self.probe_covariance, points).clip(min=0)
        return np.column_stack([points, -points @ self.probe_mean - HUBNESS_DEVIATIONS * np.sqrt(variances)])
