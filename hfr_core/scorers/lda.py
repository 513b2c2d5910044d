"""Fisher's linear discriminant: distance along the C - 1 leading solutions of S_B w = l S_W w, for C subjects."""

import scipy.linalg

from hfr_core.config.schema import ScorerSettings
from hfr_core.scorers.base import LabeledVectors, register_scorer
from hfr_core.scorers.quadratic import Metric, QuadraticScorer


@register_scorer("lda")
class LdaScorer(QuadraticScorer):
    @classmethod
    def fit_metric(cls, settings: ScorerSettings, examples: LabeledVectors) -> Metric:
        counts, means, scatter = examples.compute_subject_statistics()
        between = (means.T * counts) @ means / counts.sum()
        within = scatter / counts.sum() + examples.compute_regularizer(settings.ridge)
        _, axes = scipy.linalg.eigh(between, within)
        return Metric.from_distance_axes(axes[:, ::-1][:, : len(counts) - 1])
