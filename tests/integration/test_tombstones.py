"""Tombstones exclude an erased subject from enrollment and training, under every spelling of its id."""

import shutil
from dataclasses import replace

import pytest

from hfr_core import HfrError, load_matcher
from hfr_core.cache.store import FeatureStore
from hfr_core.compute.mappers import map_serially
from hfr_core.datasets.manifests import normalize_subject_id, select_photos
from hfr_core.evaluation.record import SCORES_FILE, Conditions, EvaluationRecord
from hfr_core.evaluation.scoring import EvaluationCase, score_cases
from hfr_core.features.extraction import extract_features
from hfr_core.gallery import enrollment
from hfr_core.gallery.database.photos import PendingPhoto, PhotoDetails, store_photos
from hfr_core.gallery.releases import get_release_directory
from hfr_core.storage.atomic_writes import write_file, write_json
from hfr_core.storage.hashing import compute_content_hash
from hfr_core.storage.workspace import HELD_OUT_FILE, Workspace
from tests.support.commands import HfrCommand
from tests.support.galleries import create_gallery, enroll_photos, read_audit_log
from tests.support.settings import SMALL_BOVW_FLAGS


def list_ids(gallery):
    return [subject.subject for subject in gallery.subjects().subjects]


@pytest.mark.parametrize(
    "spelling", ["X 7", " X 7 ", "X\xa07\xa0", "X  7", "X 7\u200b", "\ufeffX 7", "X \u200e 7", "X\u202f7\ufe0f\xad"]
)
def test_visually_identical_ids_normalize_equally(spelling):
    assert normalize_subject_id(spelling) == "X 7"


def test_enrollment_skips_erased_subject_until_reinstated(gallery, fold):
    photos = select_photos(fold.test)
    subject = photos[0].subject
    gallery.erase(f"{subject}\u200b")
    result = enroll_photos(gallery, photos)
    assert (result.gallery_size, [image.row for image in result.rejected]) == (11, [photos[0].row, photos[1].row])
    assert "hfr reinstate" in gallery.enroll(f" {subject}", photos[0].image).rejected[0].reason

    gallery.reinstate(subject, case="appeal")
    assert (read_audit_log(gallery)[-1].action, read_audit_log(gallery)[-1].case) == ("reinstate", "appeal")
    assert (subject in list_ids(gallery), enroll_photos(gallery, photos).enrolled) == (False, 2)
    with pytest.raises(HfrError, match="is erased"):
        gallery.reinstate(subject)


def test_running_enrollment_skips_subject_erased_meanwhile(gallery, fold, monkeypatch):
    subject, embed = fold.test[0].subject, enrollment.embed_screened

    def erase_then_embed(*arguments):
        monkeypatch.undo()
        gallery.erase(subject)
        return embed(*arguments)

    monkeypatch.setattr(enrollment, "embed_screened", erase_then_embed)
    samples = [replace(photo, subject=subject) for photo in select_photos(fold.train)[:20]]
    assert len(enrollment.enroll_samples(gallery.database, gallery.actor, samples, map_serially).rejected) == 20
    assert subject not in list_ids(gallery)


def test_erasing_unknown_id_blocks_only_running_enrollments_unless_held_out(gallery, workspace, fold, matcher):
    queued, held_out = (replace(fold.train[0], subject=subject) for subject in ("queued", "held out"))
    with pytest.raises(HfrError, match="No subject"):
        gallery.erase("queued")
    assert (enroll_photos(gallery, [queued]).enrolled, gallery.enroll("queued", queued.image).enrolled) == (0, 1)
    write_json(
        workspace.ensure_directory("runs") / HELD_OUT_FILE,
        {"format": 1, "subjects": [compute_content_hash("held out")]},
    )
    assert (gallery.erase("held out").photos, gallery.enroll("held out", held_out.image).enrolled) == (0, 0)
    tested = [replace(sample, subject=f"{sample.subject} tested") for sample in fold.test[:10]]
    record = EvaluationRecord.from_outcomes(score_cases([EvaluationCase("1", matcher, tested)]), Conditions(), {})
    write_file(get_release_directory(workspace, matcher.id) / "report" / SCORES_FILE, record.save_scores)
    assert gallery.erase(tested[0].subject).subject == tested[0].subject


def test_erasure_deletes_all_spellings_and_reports_related_ids(gallery, workspace, fold, settings):
    photo, initial_ids = fold.train[0], list_ids(gallery)
    with gallery.database.begin_write() as connection:  # as format 2 stored them
        store_photos(
            connection,
            [
                PendingPhoto(subject, subject, PhotoDetails(name=""), b"", {})
                for subject in ("X7\xa0", "X7\u200b", "x7")
            ],
        )
    enroll_photos(gallery, [replace(photo, subject=subject) for subject in ("X7", "alias")])
    assert list_ids(gallery) == [*initial_ids, "X7\xa0", "X7\u200b", "x7", "alias"]
    extract_features(fold.train[:10], settings, FeatureStore.from_workspace(workspace))

    result = gallery.erase("X7")
    assert (result.photos, result.gallery_size, list_ids(gallery)) == (3, 14, [*initial_ids, "x7", "alias"])
    assert result.related_subjects == sorted(["x7", "alias", photo.subject])
    assert str(photo.image.path) in " ".join(result.warnings)


def test_training_and_evaluation_skip_an_erased_subject(tmp_path, matcher, manifest, fold):
    gallery = create_gallery(Workspace(tmp_path / "workspace"), matcher, select_photos(fold.test))
    hfr = HfrCommand(tmp_path / "workspace")
    trained, tested = fold.train[0].subject, fold.test[0].subject
    assert gallery.erase(trained).models == [matcher.id]  # it is neither enrolled nor in the store
    gallery.erase(tested)
    assert "trained on 1 erased subject(s)" in gallery.status().warnings[-1]

    assert trained in hfr("train", manifest, "--out", tmp_path / "model", *SMALL_BOVW_FLAGS).stderr
    assert set(matcher.training.subjects) - set(load_matcher(tmp_path / "model").training.subjects) == {
        compute_content_hash(trained)
    }
    (summary,) = hfr.run_json("evaluate", manifest, "--out", tmp_path / "report", *SMALL_BOVW_FLAGS)["folds"]
    assert (summary["training_subjects"], summary["gallery_size"]) == (17, 11)
    assert hfr.run_json("reinstate", trained) == {"subject": trained}


def test_erasure_fails_on_unreadable_feature_store(tmp_path, matcher, fold, settings):
    gallery = create_gallery(workspace := Workspace(tmp_path), matcher, fold.train[:1])
    extract_features(fold.train[:10], settings, store := FeatureStore.from_workspace(workspace))
    shutil.rmtree(store.directory / "descriptors")
    (store.directory / "descriptors").symlink_to("descriptors")  # listing it raises, also for root
    with pytest.raises(OSError, match="descriptors"):
        gallery.erase(fold.train[0].subject)
