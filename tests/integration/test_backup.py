"""Backup and restore: integrity checks, the backups that an erasure reports, and the replay of later audit entries."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from hfr_core import HfrError, open_gallery
from hfr_core.datasets.manifests import select_photos
from hfr_core.gallery.backup_registry import get_backups
from hfr_core.gallery.security.audit import verify_audit_log
from hfr_core.gallery.security.keys import authenticate_key
from hfr_core.operations.backup import create_backup
from hfr_core.operations.restore import NO_LATER_LOG_MESSAGE, restore_backup
from hfr_core.storage.workspace import Workspace
from tests.support.backups import accept_risks, create_outdated_backup
from tests.support.galleries import enroll_photos


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "workspace")


@pytest.fixture
def changes(gallery, fold, tmp_path):
    return create_outdated_backup(gallery, fold, tmp_path)


@pytest.mark.parametrize(
    ("workspace_state", "export_name"),
    [("intact", None), ("deleted", "log.jsonl"), ("deleted", "log.csv"), ("damaged", "log.jsonl")],
)
def test_restore_replays_later_erasures_and_revocations(
    changes, workspace, fold, tmp_path, workspace_state, export_name
):
    if workspace_state == "deleted":
        shutil.rmtree(workspace.root)
    elif workspace_state == "damaged":
        (workspace.root / "gallery/gallery.db").write_bytes(bytes(range(256)) * 64)
    risks = []
    result = restore_backup(workspace, tmp_path / "backup", export_name and tmp_path / export_name, risks.extend)

    assert len(risks) == {"deleted": 0, "intact": 1, "damaged": 2}[workspace_state]
    assert (result.erased, result.revoked, result.gallery_size) == (changes.erased_subjects, ["revoked"], 10)
    restored = open_gallery(workspace)
    assert [authenticate_key(restored.database, key) for key in changes.keys] == [None, ("kept", "admin")]
    assert len(restored.search(fold.test[2].image).candidates) == 10
    enrollment = enroll_photos(restored, select_photos(fold.test))
    assert (enrollment.enrolled, len(enrollment.rejected)) == (2, 2)
    with restored.database.begin_read() as connection:
        assert verify_audit_log(connection, None if export_name == "log.csv" else changes.anchor).intact
    with closing(sqlite3.connect(tmp_path / "backup/gallery/gallery.db")) as connection:
        query = "SELECT secret FROM hfr_secrets JOIN hfr_subjects ON subject = number WHERE id = ?"
        (erased_secret,) = connection.execute(query, changes.erased_subjects[:1]).fetchone()
    restored.database.close()
    assert not any(erased_secret in path.read_bytes() for path in workspace.root.rglob("*") if path.is_file())


def test_restore_rejects_incomplete_export_and_warns_without_one(changes, tmp_path):
    backup, empty_workspace = tmp_path / "backup", Workspace(tmp_path / "empty")
    lines = (tmp_path / "log.jsonl").read_text().splitlines()
    (tmp_path / "gap.jsonl").write_text("\n".join(line for line in lines if '"erase"' not in line))
    with pytest.raises(HfrError, match="missing or was changed"):
        restore_backup(empty_workspace, backup, tmp_path / "gap.jsonl", accept_risks)
    risks = []
    assert NO_LATER_LOG_MESSAGE in restore_backup(empty_workspace, backup, None, risks.extend).warnings
    assert risks == [NO_LATER_LOG_MESSAGE]


def test_erasure_inside_backup_clears_report_and_diverged_log_restores(changes, gallery, workspace, fold, tmp_path):
    subject, backup_gallery = changes.erased_subjects[0], open_gallery(tmp_path / "backup")
    with pytest.raises(HfrError, match="backups still hold"):
        gallery.erase(subject)
    backup_gallery.erase(subject)
    with pytest.raises(HfrError, match=r"erased before\.$"):
        gallery.erase(subject)
    gallery.database.close()
    backup_gallery.database.close()

    first = restore_backup(workspace, tmp_path / "backup", None, accept_risks)  # the two audit logs have diverged
    assert first.gallery_size == 10
    assert NO_LATER_LOG_MESSAGE not in first.warnings
    assert len(list(workspace.root.glob("gallery/audit-*.jsonl"))) == 1
    second = restore_backup(workspace, tmp_path / "backup", None, accept_risks)
    for result in (first, second):
        assert (result.erased, result.revoked) == (changes.erased_subjects[1:], ["revoked"])
    (tmp_path / "backup").rename(tmp_path / "moved")
    assert "1 backup(s) cannot be read" in open_gallery(workspace).erase(fold.test[10].subject).warnings[-1]


@pytest.mark.parametrize("pattern", ["releases/*/*.safetensors", "releases/*/matcher.json", "gallery/gallery.db"])
def test_backup_of_damaged_workspace_fails_without_leftovers(gallery, workspace, tmp_path, pattern):
    gallery.database.close()
    (path,) = workspace.root.glob(pattern)
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(64))
    with pytest.raises(HfrError, match="is damaged"):
        create_backup(workspace, tmp_path / "backups/monday")
    assert list((tmp_path / "backups").iterdir()) == []
    with gallery.database.begin_read() as connection:
        assert get_backups(connection) == []
