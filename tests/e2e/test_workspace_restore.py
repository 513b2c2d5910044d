"""Backup and restore of a workspace that has run history, MLflow model versions and an erased subject."""

import shutil

from hfr_core import open_gallery
from tests.support.commands import HfrCommand
from tests.support.images import format_landmarks


def test_backup_of_an_open_workspace_restores_at_another_path(trained_hfr, second_matcher, manifest, fold, tmp_path):
    hfr, sketch, backup = trained_hfr, fold.test[2], tmp_path / "backup"
    second_matcher.save(tmp_path / "model")
    assert hfr.run_json("promote", tmp_path / "model")["version"] == 2
    hfr("erase", fold.train[0].subject)
    gallery = open_gallery(hfr.workspace)  # an open connection keeps SQLite from checkpointing its write-ahead log
    assert hfr.run_json("enroll", manifest, status=1)["gallery_size"] == 29  # the erased subject is rejected
    search = ["search", sketch.image.path, "--landmarks", format_landmarks(sketch)]
    expected_result, expected_runs = hfr.run_json(*search), hfr.run_json("status")["runs"]
    hfr("backup", backup)
    assert "exists" in hfr("backup", backup, status=1).stderr
    assert backup.stat().st_mode & 0o077 == 0
    gallery.database.close()
    shutil.rmtree(hfr.workspace)

    restored = HfrCommand(tmp_path / "restored")
    restored("restore", backup, "--yes")

    assert restored.run_json(*search) == expected_result
    assert restored.run_json("status")["runs"] == expected_runs != []
    assert restored.run_json("audit")["intact"]
    assert restored.run_json("promote", 1)["live"]  # downloads the model from MLflow
    assert restored.run_json("rollback")["release"] == expected_result["release"]
    assert not hfr.workspace.exists()
