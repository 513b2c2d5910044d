"""Mean rates and curves over folds."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from hfr_core.config.schema import ReportSettings
from hfr_core.evaluation.metrics import OperatingCurves, Scores

CURVE_POINT_COUNT = 100
Curve = tuple[np.ndarray, np.ndarray]  # x and y


class MetricSummary(BaseModel):
    metrics: dict[str, float]  # the mean of each rate that every fold can measure
    deviations: dict[str, float]  # the sample standard deviation; empty for a single fold


class ModalityResult(BaseModel):
    probes: int  # summed over folds
    metrics: dict[str, float]


def compute_fold_rates(scores: Scores, settings: ReportSettings) -> dict[str, float | None]:
    return {name: None if rate is None else float(rate[0]) for name, rate in scores.compute_rates(settings).items()}


def summarize_folds(folds: Sequence[Scores], settings: ReportSettings) -> MetricSummary:
    fold_rates = [compute_fold_rates(scores, settings) for scores in folds]
    rates_by_name = {name: [rates.get(name) for rates in fold_rates] for name in fold_rates[0]}
    measurable = {name: np.array(values) for name, values in rates_by_name.items() if None not in values}
    return MetricSummary(
        metrics={name: float(values.mean()) for name, values in measurable.items()},
        deviations={name: float(values.std(ddof=1)) for name, values in measurable.items() if len(values) > 1},
    )


def summarize_modalities(folds: Sequence[Scores], settings: ReportSettings) -> dict[str, ModalityResult]:
    """Return the rates of each probe modality, as if it were tested alone, or nothing if there is only one."""
    modalities = np.unique(np.concatenate([scores.modalities for scores in folds])).tolist()
    results = {}
    for modality in modalities if len(modalities) > 1 else ():
        subsets = [scores.select_modality(modality) for scores in folds if modality in scores.modalities]
        probe_count = sum(len(scores.distinct_rows) for scores in subsets)
        results[modality] = ModalityResult(probes=probe_count, metrics=summarize_folds(subsets, settings).metrics)
    return results


def compute_cmc_curve(folds: Sequence[Scores]) -> Curve:
    ranks = np.arange(1, min(CURVE_POINT_COUNT, max(len(scores.gallery) for scores in folds)) + 1)
    return ranks, np.mean([scores.compute_cmc(ranks) for scores in folds], axis=0)


def compute_roc_curve(folds: Sequence[Scores]) -> Curve:
    return _average_curves([scores.compute_verification_curves() for scores in folds])


def compute_det_curve(folds: Sequence[Scores]) -> Curve:
    fars, hit_rates = compute_roc_curve(folds)
    return fars, 1 - hit_rates


def compute_open_set_curve(folds: Sequence[Scores]) -> Curve:
    fpirs, hit_rates = _average_curves([scores.compute_open_set_curves() for scores in folds])
    return fpirs, 1 - hit_rates


def format_caption(folds: Sequence[Scores], synthetic: bool) -> str:
    """Return the probe, gallery and fold counts, and the kind of mates, that accompany every rate."""

    def format_range(counts: list[int]) -> str:
        return f"{min(counts):,}" + (f" to {max(counts):,}" if max(counts) > min(counts) else "")

    unmated_counts = [len(scores.unmated) // scores.draws for scores in folds]
    draw_counts = [scores.draws for scores in folds]
    return (
        ("Synthetic faces: " if synthetic else "")
        + f"{format_range([len(scores.distinct_rows) for scores in folds])} probes"
        + (f" and {format_range(unmated_counts)} without a mate" if any(unmated_counts) else "")
        + f", gallery of {format_range([len(scores.gallery) for scores in folds])}"
        + (f", mean of {len(folds)} folds" if len(folds) > 1 else "")
        + (f", {format_range(draw_counts)} draws of one photo each" if max(draw_counts) > 1 else "")
        + "; source photos excluded" * any(scores.excludes_sources for scores in folds)
        + "; may be same-picture accuracy" * any(scores.same_picture for scores in folds)
    )


def _average_curves(fold_curves: Sequence[OperatingCurves]) -> Curve:
    """Return the mean hit rate, starting at the lowest false-match rate that every fold can measure."""
    trial_count = min(curves.impostor_trial_count for curves in fold_curves)
    limits = np.geomspace(1 / trial_count, 1, CURVE_POINT_COUNT) if trial_count else np.empty(0)
    hit_rates = np.array([[curves.get_hit_rate(limit) for limit in limits] for curves in fold_curves])
    return limits, hit_rates.mean(axis=0).ravel()
