"""Error rates by an attribute of the probes, at one threshold that all groups share."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from hfr_core.config.schema import ReportSettings
from hfr_core.datasets.manifests import Sample
from hfr_core.datasets.tables import normalize_column_name
from hfr_core.errors import HfrError
from hfr_core.evaluation.metrics import MIN_TRIALS, RATE_TOLERANCE, Scores

UNKNOWN_GROUP = ""


class GroupResult(BaseModel):
    """Counts are summed over folds and draws. None marks a value that has too few trials."""

    subjects: int
    probes: int
    first: int  # rank-1 hits
    false_rejects: int | None
    impostor_pairs: int
    false_accepts: int | None
    rank_1: float | None
    frr: float | None
    far: float | None


class Breakdown(BaseModel):
    far: float  # the target over all probes
    thresholds: list[float | None]  # one per fold, since each fold has its own model
    groups: dict[str, GroupResult]


def resolve_attribute_names(names: Sequence[str], samples: Sequence[Sample]) -> list[str]:
    """Normalize `names` like manifest columns, and check that `samples` have them."""
    available = ["modality", *sorted({name for sample in samples for name in sample.attributes})]
    requested = list(dict.fromkeys(map(normalize_column_name, names)))
    if unknown := [name for name in requested if name not in available]:
        raise HfrError(f"The manifest has no attribute {unknown[0]!r} for `by=`. It has: {', '.join(available)}.")
    return requested


def assign_groups(probes: Sequence[Sample], samples: Sequence[Sample], attributes: Sequence[str]) -> np.ndarray:
    """Return (attributes, probes) values. A probe without one inherits the value that its subject's rows agree on."""
    groups = []
    for name in attributes:
        subject_values = defaultdict(set)
        for sample in samples:
            if name in sample.attributes:
                subject_values[sample.subject].add(sample.attributes[name])
        defaults = {subject: min(values) for subject, values in subject_values.items() if len(values) == 1}
        if name == "modality":
            groups.append([probe.modality for probe in probes])
        else:
            groups.append([probe.attributes.get(name, defaults.get(probe.subject, UNKNOWN_GROUP)) for probe in probes])
    return np.array(groups, str).reshape(len(attributes), len(probes))


def compute_breakdown(
    folds: Sequence[Scores], attributes: Sequence[str], settings: ReportSettings
) -> dict[str, Breakdown]:
    """Return the breakdown by each of `attributes`, which name the rows of `Scores.groups`."""
    if not attributes:
        return {}
    far = max(settings.fars, default=0.01)
    thresholds = [scores.compute_threshold(far) for scores in folds]
    probe_counts = np.vstack(list(map(_count_probe_outcomes, folds, thresholds)))
    subjects = np.concatenate([scores.probes for scores in folds])
    breakdowns, draw_count = {}, sum(scores.draws for scores in folds)
    for index, attribute in enumerate(attributes):
        group_rows = defaultdict(list)
        for row, group in enumerate(np.concatenate([scores.groups[index] for scores in folds]).tolist()):
            group_rows[group].append(row)
        groups = {
            group: _summarize_group(subjects[rows], probe_counts[rows], draw_count, None if None in thresholds else far)
            for group, rows in sorted(group_rows.items())
        }
        breakdowns[attribute] = Breakdown(far=far, thresholds=thresholds, groups=groups)
    return breakdowns


def _count_probe_outcomes(scores: Scores, threshold: float | None) -> np.ndarray:
    """Return (probes, 4) counts: rank-1 hits, false rejects, impostor pairs and false accepts."""
    threshold = np.inf if threshold is None else threshold
    false_accepts = [np.count_nonzero(scores.get_impostor_scores(row) > threshold) for row in range(len(scores.probes))]
    return np.column_stack([scores.ranks == 1, scores.genuine <= threshold, scores.impostor_pairs, false_accepts])


def _summarize_group(subjects: np.ndarray, probe_counts: np.ndarray, draw_count: int, far: float | None) -> GroupResult:
    """Folds and draws can repeat a probe, so a rate needs its minimum number of trials per draw, on average."""
    hits, false_rejects, impostor_pairs, false_accepts = probe_counts.sum(axis=0).tolist()
    has_enough_probes = len(subjects) >= MIN_TRIALS * draw_count
    return GroupResult(
        subjects=len(set(subjects)),
        probes=len(subjects),
        first=hits,
        false_rejects=false_rejects if far else None,
        impostor_pairs=impostor_pairs,
        false_accepts=false_accepts if far else None,
        rank_1=hits / len(subjects) if has_enough_probes else None,
        frr=false_rejects / len(subjects) if far and has_enough_probes else None,
        far=false_accepts / impostor_pairs if far and far * impostor_pairs + RATE_TOLERANCE >= draw_count else None,
    )
