"""`hfr backup` and `hfr restore`: options, confirmation, and cleanup after a kill."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from hfr_core import open_gallery
from hfr_core.storage.workspace import Workspace
from tests.support.backups import create_outdated_backup
from tests.support.commands import HfrCommand
from tests.support.galleries import create_gallery, read_audit_log
from tests.support.processes import wait_until


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "workspace")


@pytest.fixture
def changes(gallery, fold, tmp_path):
    return create_outdated_backup(gallery, fold, tmp_path)


def test_restore_replays_workspace_log_or_exported_log(changes, workspace, tmp_path):
    results = [
        HfrCommand(workspace.root).run_json("restore", tmp_path / "backup", "--yes"),
        HfrCommand(tmp_path / "empty").run_json("restore", tmp_path / "backup", "--audit", tmp_path / "log.jsonl"),
    ]
    for result in results:
        assert (result["erased"], result["revoked"]) == (changes.erased_subjects, ["revoked"])
        assert result["gallery_size"] == 10


def test_restore_changes_nothing_if_unconfirmed_or_gallery_is_open(changes, workspace, tmp_path):
    stderr = HfrCommand(tmp_path / "empty")("restore", tmp_path / "backup", status=1).stderr
    assert "No later audit log is available" in stderr
    assert "--audit" in stderr
    assert not (tmp_path / "empty/gallery/gallery.db").exists()

    gallery_in_use = open_gallery(workspace)
    expected_entries = read_audit_log(gallery_in_use)
    assert "is in use" in HfrCommand(workspace.root)("restore", tmp_path / "backup", "--yes", status=1).stderr
    assert read_audit_log(gallery_in_use) == expected_entries


def test_staged_copy_is_deleted_after_kill_or_power_failure(workspace, tmp_path, matcher, fold):
    gallery = create_gallery(workspace, matcher, fold.test[:1])
    backups_directory, snapshot = tmp_path / "backups", tmp_path / "snapshot"
    with closing(sqlite3.connect(workspace.ensure_directory("mlflow") / "mlflow.db")) as connection:
        connection.execute("BEGIN EXCLUSIVE")  # blocks the backup after it has copied the gallery
        with HfrCommand(workspace.root).start("backup", backups_directory / "monday") as process:
            wait_until(lambda: list(backups_directory.glob(".*/copy/mlflow/mlflow.db")), 60)
            (staging_directory,) = backups_directory.iterdir()
            shutil.copytree(staging_directory, snapshot)
            process.kill()
    wait_until(lambda: not staging_directory.exists(), 30)

    snapshot.rename(staging_directory)  # the state after a power failure, which also stops the watchdog
    gallery.erase(fold.test[0].subject)
    assert not staging_directory.exists()
