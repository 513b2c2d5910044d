"""The raw scores of an evaluation and its conditions, from which a report is derived."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
from pydantic import BaseModel, Field, InstanceOf

from hfr_core.config.schema import ReportSettings
from hfr_core.datasets.manifests import FailedImage, Sample, list_failed_images
from hfr_core.errors import HfrError
from hfr_core.evaluation.breakdown import assign_groups
from hfr_core.evaluation.metrics import Scores
from hfr_core.evaluation.scoring import EvaluationOutcome
from hfr_core.evaluation.trials import select_mated_probes
from hfr_core.imaging.augmentation import UNDISTORTED, Distortion
from hfr_core.matching.out_of_distribution import ReferenceDistribution
from hfr_core.storage.locations import Location, is_file
from hfr_core.storage.versioned_json import StoredFormat

# Format 1 lacks the conditions and the scores of unmated probes, and format 2 lacks gallery draws.
REPORT_FORMAT = StoredFormat("report", 3, "Evaluate again.")
SCORES_FILE, REPORT_FILE = "scores.npz", "report.json"
REFERENCE_PREFIX = "reference/"  # of optional keys in SCORES_FILE


class Conditions(BaseModel, frozen=True):
    name: str = "the model"
    protocol: str = "not recorded"
    distortion: Distortion = UNDISTORTED
    by: list[str] = []  # the attributes to break the rates down by
    report: ReportSettings = ReportSettings()


class FoldDescription(BaseModel):
    """The fields that describe the matcher are None for an external system."""

    name: str
    matcher: str | None
    settings: dict[str, Any] | None
    training_subjects: int | None
    probes: int
    failed_probes: int
    unmated_probes: int
    gallery_size: int
    excluded_probes: int = 0  # whose subject has only their source photo
    draws: int = 1  # of the gallery

    @classmethod
    def from_outcome(cls, outcome: EvaluationOutcome) -> Self:
        matcher, scores = outcome.matcher, outcome.scores
        probe_count = sum(not sample.is_photo for sample in outcome.samples)
        return cls(
            name=outcome.name,
            matcher=matcher.id if matcher else None,
            settings=matcher.settings.model_dump(mode="json") if matcher else None,
            training_subjects=len(matcher.training.subjects) if matcher else None,
            probes=len(scores.distinct_rows),
            failed_probes=int(scores.failed[scores.distinct_rows].sum()),
            unmated_probes=probe_count - len(select_mated_probes(outcome.samples)),
            gallery_size=len(scores.gallery),
            excluded_probes=len(scores.excluded),
            draws=scores.draws,
        )


class Miss(BaseModel):
    """A probe whose mate did not have rank 1."""

    fold: str
    subject: str
    rank: int
    instead: str  # the highest-scoring impostor


class EvaluationRecord(BaseModel, frozen=True):
    conditions: Conditions
    synthetic: bool
    folds: list[FoldDescription]
    failures: list[FailedImage]
    misses: list[Miss] | None = None  # those on the contact sheet, if one was requested
    scores: list[InstanceOf[Scores]] = Field(exclude=True)
    reference: InstanceOf[ReferenceDistribution] | None = Field(None, exclude=True)  # only with a single fold

    @classmethod
    def from_outcomes(
        cls,
        outcomes: Sequence[EvaluationOutcome],
        conditions: Conditions,
        training_failures: Mapping[Sample, str],
        misses: list[Miss] | None = None,
    ) -> Self:
        failures = dict(training_failures)
        for outcome in outcomes:
            failures |= outcome.failures
        return cls(
            conditions=conditions,
            synthetic=any(outcome.synthetic for outcome in outcomes),
            folds=list(map(FoldDescription.from_outcome, outcomes)),
            failures=list_failed_images(failures),
            misses=misses,
            scores=[
                replace(outcome.scores, groups=assign_groups(outcome.probes, outcome.samples, conditions.by))
                for outcome in outcomes
            ],
            reference=ReferenceDistribution.fit(outcomes[0].appearances) if outcomes[0].appearances else None,
        )

    def save_scores(self, file: BinaryIO) -> None:
        arrays = {
            f"{number}/{field.name}": getattr(scores, field.name)
            for number, scores in enumerate(self.scores, start=1)
            for field in fields(Scores)
        }
        if self.reference:
            arrays |= {f"{REFERENCE_PREFIX}{key}": array for key, array in self.reference.arrays.items()}
        np.savez(file, format=REPORT_FORMAT.version, **arrays)


def load_record(directory: Location) -> EvaluationRecord:
    report_path, scores_path = directory / REPORT_FILE, directory / SCORES_FILE
    if not is_file(report_path):
        raise HfrError(f"{directory} holds no report: it has no {REPORT_FILE}. An evaluation with `out=` writes one.")
    with REPORT_FORMAT.parse(directory, report_path.read_bytes()) as document:
        if document["format"] == 1:
            document["conditions"] = {"report": _infer_report_settings(document["folds"][0]["metrics"])}
        # An S3 object is read in one request.
        with np.load(scores_path if isinstance(scores_path, Path) else io.BytesIO(scores_path.read_bytes())) as arrays:
            scores = [_build_scores(_select_arrays(arrays, f"{index + 1}/")) for index in range(len(document["folds"]))]
            reference = _select_arrays(arrays, REFERENCE_PREFIX)
        return EvaluationRecord(
            **document, scores=scores, reference=ReferenceDistribution(reference) if reference else None
        )


def _select_arrays(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def _build_scores(arrays: Mapping[str, Any]) -> Scores:
    """NumPy stores a scalar field as an array of zero dimensions."""
    return Scores(**{name: array if array.ndim else array.item() for name, array in arrays.items()})


def _infer_report_settings(metric_names: Sequence[str]) -> dict[str, list[str]]:
    return {
        key: [name.removeprefix(prefix) for name in metric_names if name.startswith(prefix)]
        for key, prefix in {"ranks": "rank_", "fars": "vr_at_far_"}.items()
    }
