"""Heterogeneous face recognition: find a person's photo from a sketch or an infrared image. See docs/api.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hfr_core.errors import HfrError

if TYPE_CHECKING:
    from hfr_core.api import (
        build_splits,
        evaluate_embeddings,
        evaluate_matcher,
        evaluate_preset,
        evaluate_scores,
        train_matcher,
    )
    from hfr_core.datasets.synthetic import synthesize_dataset
    from hfr_core.evaluation.reporting.report import Report, load_report
    from hfr_core.features.bovw.phow import phow
    from hfr_core.gallery.api import Gallery, open_gallery
    from hfr_core.matching.matcher import Matcher, load_matcher

__all__ = [
    "Gallery",
    "HfrError",
    "Matcher",
    "Report",
    "build_splits",
    "evaluate_embeddings",
    "evaluate_matcher",
    "evaluate_preset",
    "evaluate_scores",
    "load_matcher",
    "load_report",
    "open_gallery",
    "phow",
    "synthesize_dataset",
    "train_matcher",
]

# Each name is imported on first use. These bypass `hfr_core.api`, so that a search does not import the evaluation.
_DEFINING_MODULES = {
    **dict.fromkeys(("Gallery", "open_gallery"), "gallery.api"),
    **dict.fromkeys(("Matcher", "load_matcher"), "matching.matcher"),
    **dict.fromkeys(("Report", "load_report"), "evaluation.reporting.report"),
    "phow": "features.bovw.phow",
    "synthesize_dataset": "datasets.synthetic",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_DEFINING_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
