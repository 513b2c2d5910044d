"""Bootstrap confidence intervals, and the paired comparison of two systems.

Probe subjects are resampled with replacement, each with all its probes in all its folds. The gallery and the trained
models stay fixed, and thresholds are recomputed for each resample.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy.special import bdtr

from hfr_core.config.schema import ReportSettings
from hfr_core.errors import HfrError
from hfr_core.evaluation.aggregation import summarize_folds
from hfr_core.evaluation.metrics import MIN_TRIALS, Scores

RESAMPLE_COUNT, RESAMPLE_BATCH_SIZE = 2000, 100
TAIL_PROBABILITY = 0.025  # on each side of a 95% interval
Intervals = dict[str, list[float]]  # the lower and upper bound, by metric


class UnpairedError(HfrError):
    """Two evaluations do not have the same folds and subjects."""


class SignTest(BaseModel):
    better: int  # the number of subjects for which the system has more rank-1 hits than the baseline
    worse: int
    p: float  # two-sided


class PairedComparison(BaseModel):
    metrics: dict[str, float]  # of the baseline
    differences: dict[str, float]  # the system minus the baseline
    intervals: Intervals  # of the differences
    rank_1_sign_test: SignTest


def compute_intervals(folds: Sequence[Scores], settings: ReportSettings) -> Intervals:
    metrics = summarize_folds(folds, settings).metrics
    resampled = _resample_rates(folds, settings)
    return {name: _compute_interval(values, metrics[name], folds, 0) for name, values in resampled.items()}


def compare_paired(system: Sequence[Scores], baseline: Sequence[Scores], settings: ReportSettings) -> PairedComparison:
    """Compare two systems on the same resamples, so that the difficulty of each subject cancels out."""
    _validate_pairing(system, baseline)
    metrics, baseline_metrics = (summarize_folds(folds, settings).metrics for folds in (system, baseline))
    resampled, baseline_resampled = (_resample_rates(folds, settings) for folds in (system, baseline))
    differences = {name: value - baseline_metrics[name] for name, value in metrics.items() if name in baseline_metrics}
    hit_differences = _count_rank_1_hits(system) - _count_rank_1_hits(baseline)
    better, worse = int((hit_differences > 0).sum()), int((hit_differences < 0).sum())
    p_value = min(1.0, 2 * float(bdtr(min(better, worse), better + worse, 0.5)))
    return PairedComparison(
        metrics=baseline_metrics,
        differences=differences,
        intervals={
            name: _compute_interval(values - baseline_resampled[name], differences[name], system, -1)
            for name, values in resampled.items()
            if name in differences
        },
        rank_1_sign_test=SignTest(better=better, worse=worse, p=p_value),
    )


def _validate_pairing(system: Sequence[Scores], baseline: Sequence[Scores]) -> None:
    mismatches = [f"{len(system)} fold(s) against {len(baseline)}"] * (len(system) != len(baseline))
    for number, (scores, baseline_scores) in enumerate(zip(system, baseline, strict=False), start=1):
        if scores.draws != baseline_scores.draws:
            mismatches.append(f"{scores.draws} gallery draw(s) against {baseline_scores.draws} in fold {number}")
        for label, subjects in _list_subjects_by_role(scores).items():
            if not np.array_equal(np.sort(subjects), np.sort(_list_subjects_by_role(baseline_scores)[label])):
                mismatches.append(f"other subjects in the {label} of fold {number}")
    if mismatches:
        raise UnpairedError(
            f"A paired comparison needs two tests on the same subjects, and these have {mismatches[0]}. "
            "Give both the same manifest, seed, one_photo, `splits=`, `distractors=` and `unmated=`."
        )


def _list_subjects_by_role(scores: Scores) -> dict[str, np.ndarray]:
    return {"probes": scores.probes[scores.distinct_rows], "unmated probes": scores.unmated, "gallery": scores.gallery}


def _resample_rates(folds: Sequence[Scores], settings: ReportSettings) -> dict[str, np.ndarray]:
    """Return each rate's mean over `folds` for every resample, or nothing if a fold has too few subjects."""
    if min(len(np.unique(scores.probes)) for scores in folds) < MIN_TRIALS:
        return {}
    subjects = np.unique(np.concatenate([scores.subjects for scores in folds]))
    is_mated = np.isin(subjects, _list_mated_subjects(folds))
    random, weights = np.random.default_rng(0), np.zeros((RESAMPLE_COUNT, len(subjects)))
    for stratum in (is_mated, ~is_mated):
        if count := stratum.sum():
            weights[:, stratum] = random.multinomial(count, np.full(count, 1 / count), RESAMPLE_COUNT)
    # A resample that leaves a fold without probes has no rates.
    weights = weights[np.all([weights[:, np.isin(subjects, scores.probes)].any(axis=1) for scores in folds], axis=0)]
    batch_means = defaultdict(list)
    for batch in np.array_split(weights, RESAMPLE_COUNT // RESAMPLE_BATCH_SIZE):
        fold_rates = [
            scores.compute_rates(settings, batch[:, np.searchsorted(subjects, scores.subjects)]) for scores in folds
        ]
        for name in fold_rates[0]:
            values = [rate for rates in fold_rates if (rate := rates.get(name)) is not None]
            if len(values) == len(folds):
                batch_means[name].append(np.mean(values, axis=0))
    return {name: np.concatenate(means) for name, means in batch_means.items()}


def _compute_interval(resampled: np.ndarray, estimate: float, folds: Sequence[Scores], minimum: float) -> list[float]:
    """Return the 95% interval of a quantity between `minimum` and 1.

    A bootstrap cannot represent a kind of subject that the sample missed, so the interval is widened by the largest
    fraction of the population that could be unobserved. For a rate without errors, that is the exact binomial interval.
    """
    observed_fraction = TAIL_PROBABILITY ** (1 / len(_list_mated_subjects(folds)))
    low, high = np.quantile(resampled, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]).tolist()
    return [
        max(minimum, min(low, observed_fraction * estimate + (1 - observed_fraction) * minimum)),
        min(1, max(high, observed_fraction * estimate + 1 - observed_fraction)),
    ]


def _list_mated_subjects(folds: Sequence[Scores]) -> np.ndarray:
    return np.unique(np.concatenate([scores.probes for scores in folds]))


def _count_rank_1_hits(folds: Sequence[Scores]) -> np.ndarray:
    """Return, for each subject, the number of its probes in all folds whose mate has rank 1."""
    subject_indices = np.unique(np.concatenate([scores.probes for scores in folds]), return_inverse=True)[1]
    return np.bincount(subject_indices, np.concatenate([scores.ranks == 1 for scores in folds]))
