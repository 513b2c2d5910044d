"""The scorer protocol, its default base class, and the labeled vectors that a scorer is fitted on."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from hfr_core.config.schema import ScorerSettings
from hfr_core.registry import SCORERS, Component

Side = Literal["probe", "gallery"]


class LabeledVectors(NamedTuple):
    """Training vectors with their subjects and sides."""

    vectors: np.ndarray  # (n, d)
    subjects: np.ndarray  # (n,) integers, numbered from 0 without gaps
    is_photo: np.ndarray  # (n,) booleans; False for a probe image

    def compute_subject_statistics(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each subject's vector count and mean, and the (d, d) within-subject scatter matrix."""
        counts = np.bincount(self.subjects)
        means = self.sum_by_subject(self.vectors) / counts[:, None]
        residuals = self.vectors - means[self.subjects]
        return counts, means, residuals.T @ residuals

    def sum_by_subject(self, rows: np.ndarray) -> np.ndarray:
        sums = np.zeros((self.subjects.max() + 1, rows.shape[1]))
        np.add.at(sums, self.subjects, rows)
        return sums

    def compute_regularizer(self, ridge: float) -> np.ndarray:
        """Return the diagonal matrix that keeps a covariance invertible: `ridge` times the mean variance.

        The vectors must be centered.
        """
        return ridge * np.mean(self.vectors**2) * np.eye(self.vectors.shape[1])


@runtime_checkable
class Scorer(Protocol):
    """Converts vectors to templates. The inner product of a probe and a gallery template is their similarity."""

    settings_class: ClassVar[Any]  # ScorerSettings or a subclass
    learns_from_examples: ClassVar[bool]  # if False, `fit` receives one example, which gives the dimension
    offset_count: ClassVar[int]  # trailing template values that are additive terms, which the index does not quantize

    @classmethod
    def fit(cls, settings: Any, examples: LabeledVectors) -> Self:
        """Learn from `examples`, in which at least two subjects have both a photo and a probe image."""

    @classmethod
    def load(cls, settings: Any, arrays: dict[str, np.ndarray]) -> Self:
        """Restore a scorer from the result of `get_arrays`."""

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the learned arrays, which are saved with the matcher."""

    @property
    def template_length(self) -> int: ...

    def compute_templates(self, vectors: np.ndarray, side: Side) -> np.ndarray:
        """Convert (n, d) `vectors` to (n, template_length) templates."""


class BaseScorer(Component):
    """Defaults for a scorer that is a frozen dataclass of arrays."""

    settings_class: ClassVar[type[ScorerSettings]] = ScorerSettings
    learns_from_examples: ClassVar[bool] = True
    offset_count: ClassVar[int] = 0


def register_scorer[Class: type[Scorer]](kind: str) -> Callable[[Class], Class]:
    """Return a class decorator that makes a scorer available as `scorer.kind`."""
    return SCORERS.register(kind, Scorer)
