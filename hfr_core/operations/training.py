"""Training one matcher from a manifest, and saving it with its card, calibration and generator."""

import logging
from collections.abc import Sequence

from pydantic import BaseModel

from hfr_core.cache.store import FeatureStore
from hfr_core.cache.stored_faces import ExtractionSummary
from hfr_core.compute.mappers import Mapper
from hfr_core.config.schema import Settings
from hfr_core.datasets.manifests import TEST, Sample
from hfr_core.datasets.protocols import select_training_samples
from hfr_core.datasets.tables import TableSource, format_table_name
from hfr_core.errors import HfrError
from hfr_core.evaluation.generator_quality import ExportedGenerator, export_generator
from hfr_core.evaluation.record import Conditions, EvaluationRecord
from hfr_core.evaluation.reporting.model_card import CARD_FILE, ModelMetadata, render_card
from hfr_core.evaluation.reporting.report import Report
from hfr_core.evaluation.scoring import score_matcher
from hfr_core.features.extraction import extract_features
from hfr_core.features.fit_context import FitContext
from hfr_core.gallery.exclusion import read_training_manifest
from hfr_core.matching.matcher import Matcher
from hfr_core.matching.validation import validate_training_data
from hfr_core.storage.atomic_writes import write_file
from hfr_core.storage.locations import Location
from hfr_core.storage.workspace import Workspace
from hfr_core.training.trainer import Trainer

log = logging.getLogger(__name__)


class TrainingSummary(BaseModel):
    model: str | None  # the output directory
    release: str  # the matcher's id
    subjects: int
    extraction: ExtractionSummary
    generator: ExportedGenerator | None
    erased_count: int  # erased subjects, which were skipped


def run_training_job(
    manifest: TableSource,
    settings: Settings,
    output_directory: Location | None,
    workspace: Workspace,
    mapper: Mapper,
    trainer: Trainer,
) -> tuple[Matcher, TrainingSummary]:
    """Implement `hfr_core.train_matcher`."""
    samples, erased_count = read_training_manifest(manifest, workspace)
    training_samples, dataset_name = select_training_samples(samples), format_table_name(manifest)
    validate_training_data(training_samples, settings)
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)  # so that a bad path fails before training
    faces = extract_features(training_samples, settings, FeatureStore.from_workspace(workspace), mapper)
    matcher, generator = Matcher.fit(settings, faces, trainer), None
    if output_directory:
        matcher.save(output_directory)
        write_file(output_directory / CARD_FILE, render_card(matcher, dataset_name))
        generator = export_generator(FitContext(settings, faces, trainer), output_directory)
        test_samples = [sample for sample in samples if sample.split == TEST]
        if test_samples and (report := _test_matcher(matcher, test_samples, dataset_name, settings, mapper)):
            ModelMetadata.from_report(matcher, dataset_name, report).save(output_directory)
    return matcher, TrainingSummary(
        model=str(output_directory) if output_directory else None,
        release=matcher.id,
        subjects=len(matcher.training.subjects),
        extraction=faces.summarize(),
        generator=generator,
        erased_count=erased_count,
    )


def _test_matcher(
    matcher: Matcher, samples: Sequence[Sample], dataset_name: str, settings: Settings, mapper: Mapper
) -> Report | None:
    """Return None if `samples` cannot be tested, which must not fail the training."""
    try:
        outcome = score_matcher(matcher, samples, mapper, settings.protocol.one_photo)
    except HfrError as error:
        log.warning("The model's card has no accuracy. %s", error)
        return None
    protocol = f"the rows of {dataset_name} that are marked test"
    conditions = Conditions(name=matcher.id, protocol=protocol, report=settings.report)
    return Report.from_record(EvaluationRecord.from_outcomes([outcome], conditions, {}))
