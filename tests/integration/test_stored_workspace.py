"""Backward compatibility: the library opens a workspace that release 0.6.0 (commit 35be8b6) wrote."""

import json
import shutil

import pytest

from hfr_core import open_gallery
from hfr_core.evaluation.record import load_record
from hfr_core.gallery.security.keys import authenticate_key
from hfr_core.gallery.subjects import read_enrolled_image
from hfr_core.operations.backup import create_backup
from hfr_core.operations.restore import restore_backup
from hfr_core.storage.hashing import compute_sha256
from hfr_core.storage.workspace import Workspace
from tests.support.backups import accept_risks, unpack_stored_workspace
from tests.support.galleries import read_audit_log


@pytest.fixture
def expected(tmp_path):
    return unpack_stored_workspace(tmp_path)


def test_gallery_and_releases_give_stored_results(expected, tmp_path):
    gallery, probe, landmarks = open_gallery(tmp_path / "workspace"), tmp_path / "probe.png", expected["landmarks"]
    assert json.loads(gallery.subjects().model_dump_json()) == expected["subjects"]
    for subject in gallery.subjects().subjects:
        for photo in subject.photos:
            image = read_enrolled_image(gallery.database, gallery.actor, photo.photo)
            assert compute_sha256(image.read_bytes()) == photo.sha256
    principals = [authenticate_key(gallery.database, expected[name]) for name in ("key", "revoked_key")]
    assert principals == [("examiner", "examiner"), None]

    candidates = gallery.search(probe, landmarks=landmarks).model_dump()["candidates"]
    assert candidates == [
        candidate | {"score": pytest.approx(candidate["score"], rel=1e-3)}
        for candidate in expected["answer"]["candidates"]
    ]
    previous_report = load_record(tmp_path / "workspace/releases" / expected["status"]["previous"] / "report")
    assert len(previous_report.scores[0].probes) == 48

    verdict = gallery.verify(probe, subject=candidates[0]["subject"], landmarks=landmarks)
    assert (verdict.score, verdict.match) == (pytest.approx(expected["verdict"]["score"], rel=1e-3), None)
    assert "hfr promote" in verdict.warnings[-1]


def test_stored_erasures_apply_and_stored_ids_resolve(expected, tmp_path):
    gallery = open_gallery(tmp_path / "workspace")
    enrollment = gallery.enroll("gone", [tmp_path / "probe.png"], landmarks=expected["landmarks"])
    assert "was erased" in enrollment.rejected[0].reason
    assert [gallery.subject(subject).subject for subject in ("X7", "X7\xa0", "X7\u200b")] == ["X7", "X7\xa0", "X7"]
    erasure = gallery.erase("X7")
    assert (erasure.photos, erasure.related_subjects, erasure.gallery_size) == (2, ["x7"], 4)


def test_restore_of_stored_workspace_preserves_audit_log(expected, tmp_path):
    workspace = Workspace(tmp_path / "workspace")
    backup = shutil.copytree(workspace.root, tmp_path / "backup")
    gallery = open_gallery(workspace)
    gallery.erase("x7")
    create_backup(workspace, tmp_path / "later")
    entries = read_audit_log(gallery)
    gallery.database.close()
    result = restore_backup(workspace, backup, None, accept_risks)
    assert (result.erased, result.gallery_size, result.warnings) == (["x7"], 5, [])
    assert read_audit_log(open_gallery(workspace))[:-1] == entries
