"""Workspaces to back up and restore."""

import json
import shutil
from typing import NamedTuple

from hfr_core.gallery.security.audit import export_audit_log
from hfr_core.gallery.security.keys import add_key, revoke_key
from hfr_core.operations.backup import create_backup
from tests.support.galleries import read_audit_log
from tests.support.paths import ROOT


class ChangesSinceBackup(NamedTuple):
    erased_subjects: list[str]  # the second one was reinstated
    keys: list[str]  # the secrets of the keys named "revoked" and "kept"
    anchor: str  # of the last audit entry


def create_outdated_backup(gallery, fold, directory):
    """Back up to `directory / "backup"`, then erase two subjects, reinstate one, revoke a key and close `gallery`.

    The final audit log is exported to `log.jsonl` and `log.csv` in `directory`.
    """
    keys = [add_key(gallery.database, name, "admin") for name in ("revoked", "kept")]
    create_backup(gallery.database.workspace, directory / "backup")
    erased_subjects = [fold.test[0].subject, fold.test[5].subject]
    assert [gallery.erase(subject).backups for subject in erased_subjects] == [[str(directory / "backup")]] * 2
    gallery.reinstate(erased_subjects[1])
    gallery.search(fold.test[2].image, case="=é")
    revoke_key(gallery.database, "revoked")
    entries = read_audit_log(gallery)
    for name in ("log.jsonl", "log.csv"):
        export_audit_log(entries, directory / name)
    gallery.database.close()
    return ChangesSinceBackup(erased_subjects, keys, f"{entries[-1].number}:{entries[-1].hash}")


def accept_risks(risks):
    """A `confirm` argument of `restore_backup` that never cancels."""


def unpack_stored_workspace(directory):
    """Unpack `workspace/` and `probe.png` of release 0.6.0 into `directory`, and return that release's results."""
    shutil.unpack_archive(ROOT / "tests/stored/workspace-0.6.0.tar.xz", directory, filter="data")
    return json.loads((directory / "expected.json").read_text())
