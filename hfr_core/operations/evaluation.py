"""The steps that the evaluation functions of `hfr_core.api` share."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfr_core.config.schema import Settings
from hfr_core.datasets.manifests import Sample
from hfr_core.datasets.tables import TableInput, parse_table_source
from hfr_core.evaluation.intervals import UnpairedError
from hfr_core.evaluation.plan import EvaluationOptions, EvaluationPlan, build_plan
from hfr_core.evaluation.record import EvaluationRecord
from hfr_core.evaluation.reporting.contact_sheets import render_contact_sheets
from hfr_core.evaluation.reporting.files import check_report_directory
from hfr_core.evaluation.reporting.report import Report, resolve_record
from hfr_core.evaluation.scoring import EvaluationOutcome
from hfr_core.gallery.exclusion import ErasedSubjects
from hfr_core.storage.workspace import WorkspaceInput, resolve_workspace

if TYPE_CHECKING:
    from hfr_core.evaluation.external.embeddings import EmbeddingTable
    from hfr_core.evaluation.external.paths import ImageIndex
    from hfr_core.evaluation.external.scores import ScoreTable

log = logging.getLogger(__name__)


def parse_options(options: dict[str, Any]) -> EvaluationOptions:
    baseline = options.get("against")
    return EvaluationOptions.from_keywords(
        **options | {"against": None if baseline is None else resolve_record(baseline)}
    )


def prepare_plan(plan: EvaluationPlan, options: EvaluationOptions, workspace: WorkspaceInput) -> EvaluationPlan:
    """Remove erased subjects from `plan`, and check the output directory before any slow work."""
    erased = ErasedSubjects.load(resolve_workspace(workspace))
    if options.out:
        check_report_directory(options.out, plan.conditions.by)
        options.out.mkdir(parents=True, exist_ok=True)
    return replace(plan, folds=erased.filter_folds(plan.folds), distractors=erased.filter_samples(plan.distractors))


def evaluate_external(
    load_system: "Callable[[ImageIndex, list[str]], ScoreTable | EmbeddingTable]",
    source: object,
    description: str,
    manifest: TableInput,
    settings: Settings,
    workspace: WorkspaceInput,
    options: dict[str, Any],
) -> Report:
    """Evaluate the system that `load_system` reads from `source`, which names it if it is a path."""
    from hfr_core.evaluation.external.paths import ImageIndex

    parsed, table = parse_options(options), parse_table_source(manifest)
    parsed.reject_options(("train", "landmark_error", "warp", "cropped"), "hfr does not run an external system")
    name = Path(source).stem if isinstance(source, str | Path) else "external system"
    # A baseline with several folds can only be paired with the same folds.
    use_protocol_folds = bool(parsed.splits or (parsed.against and len(parsed.against.folds) > 1))
    plan = build_plan(
        table, settings, parsed, name, description, use_protocol_folds=use_protocol_folds, needs_images=parsed.faces
    )
    system = load_system(ImageIndex([table, *parsed.distractors]), [fold.name for fold in plan.folds])
    plan = prepare_plan(plan, parsed, workspace)
    outcomes = [system.score_fold(fold, plan.distractors, settings.protocol.one_photo) for fold in plan.folds]
    return build_report(outcomes, plan, parsed)


def build_report(
    outcomes: Sequence[EvaluationOutcome],
    plan: EvaluationPlan,
    options: EvaluationOptions,
    training_failures: Mapping[Sample, str] = {},
) -> Report:
    """Return the report of `outcomes`, and save it if `options.out` is set."""
    sheets, misses = render_contact_sheets(outcomes) if options.faces else ({}, None)
    record = EvaluationRecord.from_outcomes(outcomes, plan.conditions, training_failures, misses)
    try:
        report = Report.from_record(record, options.against, sheets)
    except UnpairedError as error:
        if not options.out:
            raise
        Report.from_record(record, None, sheets).save(options.out)  # the scores may have taken hours
        raise UnpairedError(f"{error} The report in {options.out} is written without it.") from None
    for warning in report.warnings:
        log.warning("%s", warning)
    if options.out:
        report.save(options.out)
    return report
