"""Signs that an external system's scores do not mean what its user intended."""

import numpy as np

from hfr_core.evaluation.record import EvaluationRecord

MAX_FAILED_FRACTION = MAX_TIED_FRACTION = 0.05
MAX_INVERSION_RATE = 0.6  # the fraction of impostors that outscore the mate; chance gives 0.5


def diagnose_scores(record: EvaluationRecord) -> list[str]:
    """Return the warnings for the report."""
    warnings, first = [], record.folds[0]
    if len(record.failures) > MAX_FAILED_FRACTION * (first.probes + first.gallery_size):
        warnings.append(
            f"{len(record.failures):,} test image(s) have no score, which lowers the rates or shrinks the gallery. "
            "If they are not meant to be tested, mark their subjects `train` in the column `split`."
        )
    inversion_rates, is_tied = [], []
    for scores in record.scores:
        for row in np.flatnonzero(np.isfinite(scores.genuine) & (scores.impostor_pairs > 0)).tolist():
            impostors = scores.get_impostor_scores(row)
            inversion_rates.append(np.mean(impostors > scores.genuine[row]))
            is_tied.append((impostors == scores.genuine[row]).any())
    if inversion_rates and np.mean(inversion_rates) > MAX_INVERSION_RATE:
        warnings.append("Mates rank below chance. A higher score must mean more similar, so negate distances.")
    if is_tied and (fraction := np.mean(is_tied)) > MAX_TIED_FRACTION:
        warnings.append(f"{fraction:.0%} of the mates tie with an impostor, and ties count against the system.")
    return warnings
