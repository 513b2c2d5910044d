"""The public interface for adding a feature or a scorer. See docs/extending.md."""

from hfr_core.config.schema import FeatureSettings, ScorerSettings
from hfr_core.features.base import Feature, PortraitFeature, register_feature
from hfr_core.features.fit_context import FitContext
from hfr_core.scorers.base import BaseScorer, LabeledVectors, Scorer, Side, register_scorer
from hfr_core.scorers.quadratic import Metric, QuadraticScorer

__all__ = [
    "BaseScorer",
    "Feature",
    "FeatureSettings",
    "FitContext",
    "LabeledVectors",
    "Metric",
    "PortraitFeature",
    "QuadraticScorer",
    "Scorer",
    "ScorerSettings",
    "Side",
    "register_feature",
    "register_scorer",
]
