"""KISSME: the distance (x - y)' M (x - y), with M the positive part of inv(S_genuine) - inv(S_impostor).

The pairs are those that a search compares: every probe image with every photo.
"""

import numpy as np

from hfr_core.config.schema import ScorerSettings
from hfr_core.scorers.base import LabeledVectors, register_scorer
from hfr_core.scorers.quadratic import Metric, QuadraticScorer


@register_scorer("kissme")
class KissmeScorer(QuadraticScorer):
    @classmethod
    def fit_metric(cls, settings: ScorerSettings, examples: LabeledVectors) -> Metric:
        genuine_scatter, genuine_count = _compute_pair_scatter(examples)
        total_scatter, total_count = _compute_pair_scatter(examples._replace(subjects=np.zeros_like(examples.subjects)))
        regularizer = examples.compute_regularizer(settings.ridge)
        genuine_covariance = genuine_scatter / genuine_count + regularizer
        impostor_covariance = (total_scatter - genuine_scatter) / (total_count - genuine_count) + regularizer
        values, vectors = np.linalg.eigh(np.linalg.inv(genuine_covariance) - np.linalg.inv(impostor_covariance))
        return Metric.from_distance_axes(vectors[:, values > 0] * np.sqrt(values[values > 0]))


def _compute_pair_scatter(examples: LabeledVectors) -> tuple[np.ndarray, float]:
    """Return the sum of (x - y)(x - y)' over each subject's probe-photo pairs, and the pair count, in linear time."""
    vectors, subjects, is_photo = examples
    photo_counts, probe_counts = (np.bincount(subjects, weights=mask) for mask in (is_photo, ~is_photo))
    pair_counts = np.where(is_photo, probe_counts[subjects], photo_counts[subjects])
    photo_sums, probe_sums = (examples.sum_by_subject(vectors * mask[:, None]) for mask in (is_photo, ~is_photo))
    cross_terms = photo_sums.T @ probe_sums
    return (vectors.T * pair_counts) @ vectors - cross_terms - cross_terms.T, float(photo_counts @ probe_counts)
