"""The numbers of a report, as report.json stores them."""

from typing import Self

from pydantic import BaseModel

from hfr_core.datasets.manifests import FailedImage
from hfr_core.evaluation.aggregation import (
    ModalityResult,
    compute_fold_rates,
    format_caption,
    summarize_folds,
    summarize_modalities,
)
from hfr_core.evaluation.breakdown import Breakdown, compute_breakdown
from hfr_core.evaluation.external.diagnostics import diagnose_scores
from hfr_core.evaluation.intervals import Intervals, PairedComparison, compare_paired, compute_intervals
from hfr_core.evaluation.record import REPORT_FORMAT, Conditions, EvaluationRecord, FoldDescription, Miss

SAME_PICTURE_WARNING = (
    "These figures may be same-picture accuracy: a probe's mate may be the photo that it was made from, which is far "
    "easier to match than another photo of the person. To exclude such mates, list several photos of each subject, "
    "and a `source` column."
)


class FoldResult(FoldDescription):
    metrics: dict[str, float | None]  # None where a rate is not measurable


class Comparison(PairedComparison):
    names: list[str]  # of the system and of the baseline


class ReportSummary(BaseModel):
    format: int = REPORT_FORMAT.version
    name: str
    caption: str
    metrics: dict[str, float]
    deviations: dict[str, float]
    intervals: Intervals
    comparison: Comparison | None
    modalities: dict[str, ModalityResult] = {}  # empty if all probes have one modality
    breakdown: dict[str, Breakdown]
    conditions: Conditions
    synthetic: bool
    excludes_sources: bool = False
    same_picture: bool = False  # whether mates may be the photos that the probes were made from
    folds: list[FoldResult]
    failures: list[FailedImage]
    misses: list[Miss] | None
    warnings: list[str]
    files: list[str] = []  # the tables, plots and page that were written with it

    @classmethod
    def from_record(cls, record: EvaluationRecord, baseline: EvaluationRecord | None = None) -> Self:
        """`baseline` is the evaluation of another system on the same subjects."""
        conditions, settings, comparison = record.conditions, record.conditions.report, None
        if baseline:
            paired = compare_paired(record.scores, baseline.scores, settings)
            comparison = Comparison(names=[conditions.name, _name_baseline(record, baseline)], **dict(paired))
        caption = format_caption(record.scores, record.synthetic or bool(baseline and baseline.synthetic))
        same_picture = any(scores.same_picture for scores in record.scores)
        return cls(
            name=conditions.name,
            caption="; ".join(filter(None, [caption, str(conditions.distortion)])),
            **dict(summarize_folds(record.scores, settings)),
            intervals=compute_intervals(record.scores, settings),
            comparison=comparison,
            modalities=summarize_modalities(record.scores, settings),
            breakdown=compute_breakdown(record.scores, conditions.by, settings),
            conditions=conditions,
            synthetic=record.synthetic,
            excludes_sources=any(scores.excludes_sources for scores in record.scores),
            same_picture=same_picture,
            folds=[
                FoldResult(**dict(fold), metrics=compute_fold_rates(scores, settings))
                for fold, scores in zip(record.folds, record.scores, strict=True)
            ],
            failures=record.failures,
            misses=record.misses,
            warnings=([] if record.folds[0].matcher else diagnose_scores(record))
            + [SAME_PICTURE_WARNING] * same_picture,
        )

    def describe_exclusion(self) -> str:
        """Return the sentences on source photos, or an empty string if none were excluded."""
        if not self.excludes_sources:
            return ""
        count = sum(fold.excluded_probes for fold in self.folds)
        return "A probe counts only where its mate is not the photo that it was made from." + bool(count) * (
            f" {count:,} probe(s){' in all folds' * (len(self.folds) > 1)} are excluded, because their subject has no "
            "other photo."
        )

    def list_metric_names(self) -> list[str]:
        """Return the metrics that tables show: unmeasurable ones too, but no further rank that spans the gallery."""
        first, *others = max((fold.metrics for fold in self.folds), key=len)
        gallery_size = max(fold.gallery_size for fold in self.folds)
        trivial = {f"rank_{rank}" for rank in self.conditions.report.ranks if rank >= gallery_size}
        return [first, *(name for name in others if name not in trivial)]


def _name_baseline(record: EvaluationRecord, baseline: EvaluationRecord) -> str:
    """Return a name for `baseline` that differs from that of `record`."""
    name, distortion = baseline.conditions.name, baseline.conditions.distortion
    if distortion != record.conditions.distortion:
        name += f", {str(distortion) or 'undistorted'}"
    return f"{name} (other)" if name == record.conditions.name else name
