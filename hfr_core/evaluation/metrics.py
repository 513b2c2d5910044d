"""Identification and verification rates. Ties count against the method, and a failed probe is a miss.

Each rate is computed for every row of `weights`, which gives the multiplicity of each of `Scores.subjects`. A row of
ones gives the measured rate, and bootstrap rows give its confidence interval.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hfr_core.config.schema import ReportSettings
from hfr_core.errors import HfrError
from hfr_core.matching.similarity import is_finite

MIN_TRIALS = 10  # for a rate that has no false-match limit of its own
RATE_TOLERANCE = 1e-9  # absorbs floating-point error in the product of a rate and a count
SCORE_BATCH_SIZE = 2**24
Rates = dict[str, np.ndarray | None]  # None where there are too few trials


class FalseMatchCounts(NamedTuple):
    """False matches by subject and threshold. The candidate thresholds are the distinct genuine scores."""

    probe_thresholds: np.ndarray  # (probes,) the index of each genuine score among the descending thresholds
    subjects: np.ndarray
    counts: np.ndarray  # (subjects, thresholds + 1); the last threshold accepts everything, so it counts the trials

    @classmethod
    def from_scores(
        cls, genuine: np.ndarray, row_subjects: np.ndarray, get_impostor_scores: Callable[[np.ndarray], np.ndarray]
    ) -> "FalseMatchCounts":
        """`get_impostor_scores` maps indices into `row_subjects` to a new array of those rows' impostor scores."""
        thresholds = np.unique(np.append(genuine, -np.inf))[::-1]
        subjects, row_counts = np.unique(row_subjects, return_counts=True)
        counts = np.empty((len(subjects), len(thresholds)))
        for subject_counts, rows in zip(counts, np.split(np.argsort(row_subjects), row_counts.cumsum()), strict=False):
            (scores := get_impostor_scores(rows)).sort()
            subject_counts[:] = len(scores) - np.searchsorted(scores, thresholds)
        return cls(np.searchsorted(-thresholds, -genuine), subjects, counts)


class OperatingCurves(NamedTuple):
    """The accepted fractions of genuine and of impostor trials, by weighting and by descending threshold."""

    hit_rates: np.ndarray  # (weightings, thresholds)
    false_match_rates: np.ndarray  # (weightings, thresholds)
    impostor_trial_count: int  # per draw, since draws repeat trials

    def get_hit_rate(self, max_false_match_rate: float) -> np.ndarray | None:
        """Return the hit rate at the lowest threshold within `max_false_match_rate`, or None with too few trials."""
        if max_false_match_rate * self.impostor_trial_count + RATE_TOLERANCE < 1:
            return None
        is_allowed = self.false_match_rates <= max_false_match_rate * (1 + RATE_TOLERANCE)
        return np.max(self.hit_rates, axis=1, where=is_allowed, initial=0)

    def compute_eer(self) -> np.ndarray:
        """Return the minimum, over thresholds, of the larger of the two error rates."""
        return np.min(np.maximum(1 - self.hit_rates, self.false_match_rates), axis=1, initial=1)


@dataclass(frozen=True)
class Scores:
    """The score of each probe against each gallery subject, in one fold. The fields are the keys of scores.npz.

    If the gallery is drawn several times, a probe has one row for each draw that it counts in, and rates pool all rows.
    """

    values: np.ndarray  # (probes, subjects)
    probes: np.ndarray  # (probes,) the subject of each probe
    gallery: np.ndarray  # (subjects,)
    failed: np.ndarray  # (probes,) true where the probe has no template, so that its row is undefined
    # Additional probes, whose subjects have no gallery photo.
    unmated_values: np.ndarray = field(default_factory=partial(np.empty, (0, 0)))
    unmated: np.ndarray = field(default_factory=partial(np.empty, 0, str))
    groups: np.ndarray = field(default_factory=partial(np.empty, (0, 0), str))  # (attributes, probes)
    modalities: np.ndarray = field(default_factory=partial(np.empty, 0, str))  # (probes,); empty if not recorded
    # (probes,) the index of each row's image among the fold's mated probes; empty if not recorded
    probe_indices: np.ndarray = field(default_factory=partial(np.empty, 0, int))
    # The subject of each probe that has no row, because its subject has only its source photo.
    excluded: np.ndarray = field(default_factory=partial(np.empty, 0, str))
    draws: int = 1
    excludes_sources: bool = False
    same_picture: bool = False  # whether mates may be the photos that the probes were made from

    def __post_init__(self) -> None:
        if not (is_finite(self.values) and is_finite(self.unmated_values)):
            raise HfrError("Some scores are not finite, so no rate can be computed from them.")

    @cached_property
    def subjects(self) -> np.ndarray:
        """The subjects of all probes, mated or not."""
        return np.union1d(self.probes, self.unmated)

    @cached_property
    def distinct_rows(self) -> np.ndarray:
        """The first row of each probe image."""
        return np.unique(self.probe_indices, return_index=True)[1] if self.draws > 1 else np.arange(len(self.probes))

    @property
    def tested_subjects(self) -> np.ndarray:
        """The subjects that have both a probe and a photo, including those whose probes are excluded."""
        return np.union1d(self.probes, self.excluded)

    def select_modality(self, modality: str) -> "Scores":
        """Return the rows of the mated probes of `modality`."""
        rows = self.modalities == modality
        indices = self.probe_indices[rows] if self.draws > 1 else self.probe_indices[:0]
        return Scores(
            self.values[rows],
            self.probes[rows],
            self.gallery,
            self.failed[rows],
            probe_indices=indices,
            draws=self.draws,
        )

    @cached_property
    def genuine(self) -> np.ndarray:
        """Each probe's score against its mate; minus infinity where either has no template."""
        scores = self.values[np.arange(len(self.probes)), self._mate_columns]
        return np.where((self._mate_columns >= 0) & ~self.failed, scores, -np.inf)

    def get_impostor_scores(self, row: int) -> np.ndarray:
        """Return one probe's scores against other subjects. A copy of all rows at once might not fit in memory."""
        scores, mate = self.values[row, : 0 if self.failed[row] else None], self._mate_columns[row]
        return scores if mate < 0 else np.concatenate([scores[:mate], scores[mate + 1 :]])

    @cached_property
    def impostor_pairs(self) -> np.ndarray:
        """The number of impostor scores of each probe."""
        return ~self.failed * (len(self.gallery) - (self._mate_columns >= 0))

    @cached_property
    def ranks(self) -> np.ndarray:
        """The 1-based rank of each probe's mate; infinite where either has no template."""
        ranks = [np.count_nonzero(row >= genuine) for row, genuine in zip(self.values, self.genuine, strict=True)]
        return np.where(np.isfinite(self.genuine), ranks, np.inf)

    def compute_cmc(self, ranks: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the fraction of probes whose mate is within each of `ranks`."""
        return np.searchsorted(np.sort(self.ranks), ranks, side="right") / len(self.ranks)

    def compute_threshold(self, far: float) -> float | None:
        """Return the score that a pair must exceed for a false-accept rate of at most `far`, which is below 1."""
        pair_count = int(self.impostor_pairs.sum())
        if (max_false_accepts := min(int(far * pair_count + RATE_TOLERANCE), pair_count - 1)) < self.draws:
            return None
        top_scores, threshold = np.empty(0, self.values.dtype), -np.inf
        for rows in np.array_split(range(len(self.probes)), self.values.size // SCORE_BATCH_SIZE + 1):
            candidates = (scores[scores > threshold] for scores in map(self.get_impostor_scores, rows))
            top_scores = np.concatenate([top_scores, *candidates])
            if len(top_scores) > max_false_accepts:
                top_scores = np.partition(top_scores, -1 - max_false_accepts)[-1 - max_false_accepts :]
                threshold = top_scores[0]
        return float(threshold)

    def compute_verification_curves(self, weights: np.ndarray | None = None) -> OperatingCurves:
        return self._compute_curves(self._verification_counts, weights)

    def compute_open_set_curves(self, weights: np.ndarray | None = None) -> OperatingCurves:
        """A hit is a mate accepted at rank 1, and a false match is an unmated probe with any accepted candidate."""
        return self._compute_curves(self._open_set_counts, weights)

    def compute_rates(self, settings: ReportSettings, weights: np.ndarray | None = None) -> Rates:
        """Return rates from 0 to 1, under the metric names that reports, MLflow and DVC use."""
        subject_weights = self._select_weights(self.subjects, weights)
        verification = self.compute_verification_curves(weights)

        def compute_mean(values: np.ndarray) -> np.ndarray:
            sums, counts = (np.bincount(self._probe_subjects, each, len(self.subjects)) for each in (values, None))
            return subject_weights @ sums / (subject_weights @ counts)

        rates: Rates = {f"rank_{rank}": compute_mean(self.ranks <= rank) for rank in settings.ranks}
        rates |= {f"vr_at_far_{far:g}": verification.get_hit_rate(far) for far in settings.fars}
        has_eer = min(len(self.distinct_rows), verification.impostor_trial_count) >= MIN_TRIALS
        rates["eer"] = verification.compute_eer() if has_eer else None
        if len(self.unmated):
            open_set = self.compute_open_set_curves(weights)
            for fpir in settings.fpirs:
                hit_rate = open_set.get_hit_rate(fpir)
                rates[f"fnir_at_fpir_{fpir:g}"] = None if hit_rate is None else 1 - hit_rate
        return rates | {"mrr": compute_mean(1 / self.ranks)}

    @cached_property
    def _probe_subjects(self) -> np.ndarray:
        """The index of each probe's subject in `subjects`."""
        return np.searchsorted(self.subjects, self.probes)

    @cached_property
    def _mate_columns(self) -> np.ndarray:
        """The column of each probe's subject, or -1."""
        columns = {subject: column for column, subject in enumerate(self.gallery.tolist())}
        return np.array([columns.get(subject, -1) for subject in self.probes.tolist()], int)

    @cached_property
    def _verification_counts(self) -> FalseMatchCounts:
        return FalseMatchCounts.from_scores(
            self.genuine, self.probes, lambda rows: np.concatenate(list(map(self.get_impostor_scores, rows)))
        )

    @cached_property
    def _open_set_counts(self) -> FalseMatchCounts:
        genuine = np.where(self.ranks == 1, self.genuine, -np.inf)
        return FalseMatchCounts.from_scores(genuine, self.unmated, lambda rows: self.unmated_values[rows].max(axis=1))

    def _compute_curves(self, false_matches: FalseMatchCounts, weights: np.ndarray | None) -> OperatingCurves:
        accepted_counts = self._select_weights(false_matches.subjects, weights) @ false_matches.counts
        indices = self._probe_subjects, false_matches.probe_thresholds
        shape = len(self.subjects), accepted_counts.shape[1]
        genuine_counts = csr_array((np.ones(len(self.probes)), indices), shape)  # by subject and threshold
        hit_counts = (self._select_weights(self.subjects, weights) @ genuine_counts).cumsum(axis=1)
        return OperatingCurves(
            hit_counts[:, :-1] / hit_counts[:, -1:],
            accepted_counts[:, :-1] / accepted_counts[:, -1:].clip(min=1),
            int(false_matches.counts[:, -1].sum()) // self.draws,
        )

    def _select_weights(self, subjects: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        return np.ones((1, len(subjects))) if weights is None else weights[:, np.searchsorted(self.subjects, subjects)]
