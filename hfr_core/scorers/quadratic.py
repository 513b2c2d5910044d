"""The base of the scorers that apply PCA and then a learned quadratic form: LDA, KISSME and Joint Bayesian."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from hfr_core.config.schema import ScorerSettings
from hfr_core.scorers.base import BaseScorer, LabeledVectors, Side
from hfr_core.scorers.pca import compute_principal_axes


class Metric(NamedTuple):
    """With u = x @ axes and v = y @ axes:  score(x, y) = sum(cross u v + square (u^2 + v^2)) + offset."""

    axes: np.ndarray
    cross: np.ndarray
    square: np.ndarray
    offset: float = 0.0

    @classmethod
    def from_distance_axes(cls, axes: np.ndarray) -> "Metric":
        """Return the negative squared Euclidean distance after projection on the columns of `axes`."""
        ones = np.ones(axes.shape[1])
        return cls(axes, 2 * ones, -ones)


@dataclass(frozen=True)
class QuadraticScorer(BaseScorer, ABC):
    """A subclass implements only `fit_metric`."""

    mean: np.ndarray  # (d,)
    projection: np.ndarray  # (d, k): PCA followed by the metric's axes
    cross: np.ndarray  # (k,)
    square: np.ndarray  # (k,)
    offset: np.ndarray  # (1,)

    offset_count: ClassVar[int] = 2

    @classmethod
    @abstractmethod
    def fit_metric(cls, settings: Any, examples: LabeledVectors) -> Metric:
        """Learn from `examples` that are centered and reduced to at most `settings.pca` dimensions."""

    @classmethod
    def fit(cls, settings: ScorerSettings, examples: LabeledVectors) -> Self:
        mean = examples.vectors.mean(axis=0, dtype=np.float64)
        centered = examples.vectors - mean
        basis = compute_principal_axes(centered, settings.pca)
        metric = cls.fit_metric(settings, examples._replace(vectors=centered @ basis))
        return cls(settings, mean, basis @ metric.axes, metric.cross, metric.square, np.array([metric.offset]))

    @property
    def template_length(self) -> int:
        return len(self.cross) + self.offset_count

    def compute_templates(self, vectors: np.ndarray, side: Side) -> np.ndarray:
        """Return (n, k + 2) templates: [cross u, a(u), 1] for a probe, and [v, 1, b(v)] for a gallery photo."""
        points = (vectors - self.mean) @ self.projection
        square_terms, ones = points**2 @ self.square, np.ones(len(points))
        if side == "probe":
            return np.column_stack([points * self.cross, square_terms + self.offset, ones])
        return np.column_stack([points, ones, square_terms])
