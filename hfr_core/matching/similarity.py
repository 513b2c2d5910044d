"""Scores as inner products of templates, for every kind of scorer."""

from collections.abc import Sequence

import numpy as np

from hfr_core.errors import HfrError

NON_FINITE_SCORES_MESSAGE = "The matcher gave scores that are not finite. Train it again with a larger `ridge`."
PROBE_BATCH_SIZE = 256


def is_finite(scores: np.ndarray) -> bool:
    """Return whether all `scores` are finite, without allocating a mask of their size."""
    return bool(np.isfinite([scores.min(initial=0), scores.max(initial=0)]).all())


def compute_scores(probes: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    if not is_finite(scores := probes @ gallery.T):
        raise HfrError(NON_FINITE_SCORES_MESSAGE)
    return scores


class SubjectTemplates:
    """A gallery's templates, grouped by subject. A subject's score is the maximum over its photos."""

    def __init__(self, subjects: Sequence[str], templates: np.ndarray) -> None:
        self.ids, first_rows, columns = np.unique(np.array(subjects, str), return_index=True, return_inverse=True)
        self._first_templates = templates[first_rows]
        self._other_templates, self._other_columns = (
            np.delete(array, first_rows, axis=0) for array in (templates, columns)
        )

    def score(self, probes: np.ndarray) -> np.ndarray:
        """Return the (probes, subjects) scores of (probes, length) templates."""
        scores = compute_scores(probes, self._first_templates)
        for start in range(0, len(probes), PROBE_BATCH_SIZE):
            other_scores = compute_scores(probes[start : start + PROBE_BATCH_SIZE], self._other_templates)
            for row, other_row in zip(scores[start:], other_scores, strict=False):
                np.maximum.at(row, self._other_columns, other_row)
        return scores
