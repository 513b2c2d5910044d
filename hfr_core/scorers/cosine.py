"""Cosine similarity of the unchanged vectors, for a network that has learned its own metric."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from hfr_core.config.schema import ScorerSettings
from hfr_core.scorers.base import BaseScorer, LabeledVectors, Side, register_scorer


@register_scorer("cosine")
@dataclass(frozen=True)
class CosineScorer(BaseScorer):
    dimensions: np.ndarray  # (1,)

    learns_from_examples: ClassVar[bool] = False

    @classmethod
    def fit(cls, settings: ScorerSettings, examples: LabeledVectors) -> Self:
        return cls(settings, np.array(examples.vectors.shape[1:]))

    @property
    def template_length(self) -> int:
        return int(self.dimensions[0])

    def compute_templates(self, vectors: np.ndarray, side: Side) -> np.ndarray:
        return normalize_rows(vectors)


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
