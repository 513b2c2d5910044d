"""Joint Bayesian: a face is identity plus variation, both Gaussian; the score is the log-likelihood ratio.

On axes where the variation's covariance is I and the identity's is diag(l), the axes are independent. On each, two
images of one subject have the covariance [[l + 1, l], [l, l + 1]], and images of two subjects (l + 1) I.
"""

import numpy as np
import scipy.linalg

from hfr_core.config.schema import ScorerSettings
from hfr_core.scorers.base import LabeledVectors, register_scorer
from hfr_core.scorers.quadratic import Metric, QuadraticScorer

EM_ITERATIONS = 30


@register_scorer("joint_bayesian")
class JointBayesianScorer(QuadraticScorer):
    @classmethod
    def fit_metric(cls, settings: ScorerSettings, examples: LabeledVectors) -> Metric:
        ratios, axes = _diagonalize_covariances(*estimate_covariances(examples, settings.ridge))
        cross = ratios / (2 * ratios + 1)
        offset = np.sum(np.log1p(ratios) - np.log1p(2 * ratios) / 2)
        return Metric(axes, cross, -cross * ratios / (2 * ratios + 2), offset)


def estimate_covariances(examples: LabeledVectors, ridge: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the covariances of identity and of variation, by expectation-maximization on centered `examples`."""
    counts, means, scatter = examples.compute_subject_statistics()
    regularizer, image_counts = examples.compute_regularizer(ridge), counts[:, None]
    identity, variation = means.T @ means / len(counts), scatter / counts.sum() + regularizer
    for _ in range(EM_ITERATIONS):
        ratios, axes = _diagonalize_covariances(identity, variation)
        inverse = variation @ axes  # of the transposed axes
        posterior_variances = ratios / (image_counts * ratios + 1)  # of each subject's identity
        posterior_means = (image_counts * posterior_variances * (means @ axes)) @ inverse.T
        identity_uncertainty = (inverse * posterior_variances.sum(axis=0)) @ inverse.T
        identity = (posterior_means.T @ posterior_means + identity_uncertainty) / len(counts)
        errors = means - posterior_means
        residual = scatter + (errors.T * counts) @ errors + (inverse * (counts @ posterior_variances)) @ inverse.T
        variation = residual / counts.sum() + regularizer
    return identity, variation


def _diagonalize_covariances(identity: np.ndarray, variation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ratios, axes = scipy.linalg.eigh(identity, variation)
    return np.maximum(ratios, 0), axes
