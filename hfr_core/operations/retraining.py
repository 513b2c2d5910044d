"""The rules of retraining: when it is needed, how many images may fail, and what the challenger must beat."""

from collections.abc import Collection, Mapping, Sequence

from pydantic import BaseModel

from hfr_core.compute.mappers import Mapper
from hfr_core.config.schema import Settings
from hfr_core.datasets.manifests import FailedImage, Sample, list_failed_images
from hfr_core.datasets.protocols import Fold
from hfr_core.datasets.tables import format_csv
from hfr_core.errors import HfrError
from hfr_core.evaluation.gate import GateDecision, run_gate
from hfr_core.evaluation.record import Conditions, EvaluationRecord
from hfr_core.evaluation.scoring import EvaluationOutcome
from hfr_core.evaluation.thresholds import compute_calibration
from hfr_core.features.extraction import compute_dataset_hash
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.exclusion import ErasedSubjects
from hfr_core.gallery.releases import activate_release, get_release_directory, get_release_matcher, read_current_state
from hfr_core.matching.calibration import load_calibration
from hfr_core.matching.provenance import compute_settings_hash
from hfr_core.operations.history import RunHistory, get_runs_directory
from hfr_core.storage.atomic_writes import write_file
from hfr_core.storage.hashing import compute_content_hash
from hfr_core.storage.workspace import Workspace

SKIPPED_IMAGES_FILE = "set-aside.csv"


class SkippedImages(BaseModel):
    set_aside: list[FailedImage]
    set_aside_file: str


def cancel_interrupted_promotion(history: RunHistory) -> str | None:
    """Cancel a promotion that the previous run left unfinished when it was killed. Return the live release."""
    state, previous_runs = read_current_state(history.database), history.runs[-2:-1]
    was_interrupted = any(run.outcome == "interrupted" and run.release == state.next for run in previous_runs)
    if state.live and state.next and was_interrupted:
        activate_release(history.database, state.live)
    return state.live


def compute_input_hash(
    database: Database,
    samples: Sequence[Sample],
    preset_settings: Collection[Settings],
    promote: bool,
    live_release: str | None,
) -> str:
    """Return a hash of everything that a retraining's result depends on."""
    dataset_hash = compute_dataset_hash(samples, next(iter(preset_settings)).faces)
    input_hash = compute_content_hash(dataset_hash, list(map(compute_settings_hash, preset_settings)), promote)
    # A champion that was trained on an erased subject can lose to a challenger that it has beaten before.
    if live_release and (erased_count := _count_erased_subjects(database, live_release)):
        return compute_content_hash(input_hash, live_release, erased_count)
    return input_hash


def record_skipped_images(
    workspace: Workspace, failures: Mapping[Sample, str], fold: Fold, settings: Settings
) -> SkippedImages:
    """List `failures` in SKIPPED_IMAGES_FILE. Raise an error if they exceed `retraining.bad_share` of `fold`."""
    path, images = get_runs_directory(workspace) / SKIPPED_IMAGES_FILE, list_failed_images(failures)
    write_file(path, format_csv(list(FailedImage.model_fields), ([*dict(image).values()] for image in images)))
    image_count, max_fraction = len(fold.train) + len(fold.test), settings.retraining.bad_share
    if len(images) > max_fraction * image_count:
        raise HfrError(
            f"{len(images):,} of {image_count:,} images cannot be used, and bad_share is {max_fraction:g}. See {path}."
        )
    return SkippedImages(set_aside=images, set_aside_file=str(path))


def challenge_release(
    database: Database, challenger: EvaluationOutcome, release: str, settings: Settings, mapper: Mapper
) -> GateDecision:
    """Run the gate against the champion `release`, given its calibration and any erased training subjects."""
    assert challenger.matcher
    calibration = load_calibration(get_release_directory(database.workspace, release), release)
    champion_rates = {threshold.false_match_rate for threshold in calibration.thresholds} if calibration else set()
    record = EvaluationRecord.from_outcomes([challenger], Conditions(), {})
    lost_rates = champion_rates - compute_calibration(record, challenger.matcher.id).usable_rates
    champion, has_erased = (
        get_release_matcher(database.workspace, release),
        _count_erased_subjects(database, release) > 0,
    )
    return run_gate(challenger, champion, settings, mapper, has_erased, lost_rates)


def _count_erased_subjects(database: Database, release: str) -> int:
    return ErasedSubjects.read(database).count_in_training(get_release_matcher(database.workspace, release))
