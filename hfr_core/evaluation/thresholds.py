"""From the scores of an evaluation to the calibrated thresholds of verification."""

from dataclasses import replace

import numpy as np

from hfr_core.errors import HfrError
from hfr_core.evaluation.metrics import Scores
from hfr_core.evaluation.record import EvaluationRecord
from hfr_core.imaging.augmentation import UNDISTORTED
from hfr_core.matching.calibration import Calibration, Threshold

FALSE_MATCH_RATES = (1e-2, 1e-3, 1e-4, 1e-5)
MIN_FALSE_MATCHES = 3  # that a rate must allow among the impostor pairs, to count as measured
MAX_MODALITY_FACTOR = 2


def compute_calibration(record: EvaluationRecord, matcher_id: str) -> Calibration:
    """Distractors are excluded: subjects from another data set are easier to reject than those from the same one."""
    folds = [scores for fold, scores in zip(record.folds, record.scores, strict=True) if fold.matcher == matcher_id]
    if not folds or record.conditions.distortion != UNDISTORTED:
        raise HfrError(
            f"The report must be an undistorted test of the model {matcher_id}, without `warp=` or `landmark_error=`."
        )
    is_test_subject = np.isin(folds[0].gallery, folds[0].tested_subjects)
    scores = replace(folds[0], values=folds[0].values[:, is_test_subject], gallery=folds[0].gallery[is_test_subject])
    pair_count = int(scores.impostor_pairs.sum()) // scores.draws
    thresholds = [
        Threshold(false_match_rate=rate, score=score, false_non_match_rate=np.mean(scores.genuine <= score))
        for rate in FALSE_MATCH_RATES
        if rate * pair_count >= MIN_FALSE_MATCHES and (score := _compute_threshold(scores, rate)) is not None
    ]
    return Calibration(
        matcher=matcher_id,
        subjects=len(scores.gallery),
        impostor_pairs=pair_count,
        thresholds=thresholds,
        reference=record.reference,
    )


def _compute_threshold(scores: Scores, rate: float) -> float | None:
    """Bound the false-match rate by `rate` over all probes, and by MAX_MODALITY_FACTOR times that in each modality."""
    if (threshold := scores.compute_threshold(rate)) is None:
        return None
    for modality in np.unique(scores.modalities):
        rows = np.flatnonzero(scores.modalities == modality).tolist()
        if len(impostors := np.concatenate(list(map(scores.get_impostor_scores, rows)))):
            threshold = max(threshold, float(np.quantile(impostors, 1 - MAX_MODALITY_FACTOR * rate, method="higher")))
    return threshold
