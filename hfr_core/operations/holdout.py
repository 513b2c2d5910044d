"""The holdout policy of retraining: a subject that was held out once is never trained on."""

from collections.abc import Collection, Sequence

from hfr_core.config.schema import Settings
from hfr_core.datasets.manifests import Sample
from hfr_core.datasets.protocols import Fold, split_holdout_by_hash
from hfr_core.evaluation.model_selection import validate_run
from hfr_core.evaluation.record import REPORT_FILE, load_record
from hfr_core.gallery.releases import require_release_directory
from hfr_core.operations.history import get_runs_directory
from hfr_core.storage.atomic_writes import write_json
from hfr_core.storage.hashing import compute_content_hash
from hfr_core.storage.locations import Location, is_file
from hfr_core.storage.versioned_json import StoredFormat
from hfr_core.storage.workspace import HELD_OUT_FILE, Workspace

HELD_OUT_FORMAT = StoredFormat("held-out", 1, "Restore it from a backup, or delete it.")


def split_persistent_holdout(
    workspace: Workspace, samples: Sequence[Sample], preset_settings: Collection[Settings], live_release: str | None
) -> Fold:
    """Split and validate `samples`, and add the test subjects to the workspace's record of held-out subjects.

    An empty record starts from the subjects that `live_release` was tested on.
    """
    path = get_runs_directory(workspace) / HELD_OUT_FILE
    subject_hashes = _read_subject_hashes(path)
    report = live_release and require_release_directory(workspace, live_release) / "report"
    if report and not subject_hashes and is_file(report / REPORT_FILE):  # a model from `train_matcher` has no report
        subject_hashes = set(map(compute_content_hash, load_record(report).scores[0].tested_subjects.tolist()))
    fold = split_holdout_by_hash(samples, next(iter(preset_settings)).protocol.holdout, subject_hashes)
    validate_run(fold, preset_settings)
    subject_hashes |= {compute_content_hash(sample.subject) for sample in fold.test}
    write_json(path, {"format": HELD_OUT_FORMAT.version, "subjects": sorted(subject_hashes)})
    return fold


def _read_subject_hashes(path: Location) -> set[str]:
    if not is_file(path):
        return set()
    with HELD_OUT_FORMAT.parse(path, path.read_bytes()) as document:
        return set(map(str, document["subjects"]))
