"""Restoration of a backup into a workspace, without undoing the erasures and key revocations made since."""

import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel
from sqlalchemy import URL, NullPool, create_engine
from sqlalchemy.exc import SQLAlchemyError

from hfr_core.errors import HfrError, replace_surrogates
from hfr_core.gallery.backup_registry import GALLERY_FILE, register_backup
from hfr_core.gallery.database.audit_log import Actor, append_audit_entries, read_audit_entries
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.database.schema import read_state, update_state
from hfr_core.gallery.exclusion import ErasedSubjects
from hfr_core.gallery.releases import load_release, read_current_state
from hfr_core.gallery.security.audit import export_audit_log, read_audit_export
from hfr_core.operations.audit_replay import AuditReplay
from hfr_core.operations.backup import stage_copy, validate_local_workspace
from hfr_core.operations.platform_lock import acquire_platform_lock
from hfr_core.storage.locations import is_file
from hfr_core.storage.workspace import Workspace

BUSY_TIMEOUT_SECONDS = 5

OVERWRITE_MESSAGE = (
    "This replaces the gallery, releases, runs and MLflow of {}. Later enrolments, models and keys are lost."
)
NO_LATER_LOG_MESSAGE = (
    "No later audit log is available, so any subject erased since comes back, and any key revoked since works "
    "again. Give an export of the log with `audit_export=`."
)
EXPORT_END_MESSAGE = "The export of the audit log ends at {}. Repeat any later erasure or revocation."
DIVERGED_LOG_MESSAGE = "The workspace's audit log does not continue the backup's. It is kept as gallery/{}."
IN_USE_MESSAGE = "{} is in use. Stop `hfr serve`, `hfr schedule` and any other program that has it open, then restore."


class Restoration(BaseModel):
    """The result of `restore_backup`."""

    workspace: str
    release: str | None
    gallery_size: int
    erased: list[str]  # ids of the backup's subjects that were erased again
    revoked: list[str]  # names of the backup's keys that were revoked again
    warnings: list[str]


def restore_backup(
    workspace: Workspace, backup: Path, audit_export: Path | None, confirm: Callable[[list[str]], None]
) -> Restoration:
    """Replace the local `workspace` with the directory `backup`, and replay later erasures and revocations.

    These are read from the workspace's current audit log and from `audit_export`, an exported log for a workspace that
    is lost or damaged. If the restore has risks, `confirm` is called with their descriptions before anything changes;
    it raises an exception to cancel.
    """
    validate_local_workspace(workspace)
    backup, root = backup.resolve(), workspace.root.resolve()
    if not is_file(backup / GALLERY_FILE):
        raise HfrError(f"{backup} is not a backup: it has no {GALLERY_FILE}.")
    if backup.is_relative_to(root) or root.is_relative_to(backup):
        raise HfrError(f"The backup {backup} overlaps the workspace {root}. Set HFR_WORKSPACE to another directory.")
    has_gallery = is_file(root / GALLERY_FILE)
    with (
        acquire_platform_lock(workspace),
        stage_copy(backup, root / "restored") as staged_workspace,
        _lock_gallery(workspace),
    ):
        staged_database = Database(staged_workspace)
        with staged_database.begin_write() as connection:
            replay = AuditReplay(connection)
            has_current_log, warnings = (
                _merge_current_log(root, replay, staged_workspace) if has_gallery else (False, [])
            )
            if audit_export and not (export_end_time := replay.merge_log(read_audit_export(audit_export))):
                raise HfrError(f"{audit_export} is not the audit log of the gallery in {backup}.")
            if not (has_current_log or audit_export):
                warnings.append(NO_LATER_LOG_MESSAGE)
            risks = [OVERWRITE_MESSAGE.format(root), *warnings] if has_gallery else warnings.copy()
            if audit_export and not has_current_log:
                warnings.append(EXPORT_END_MESSAGE.format(export_end_time))
            erased_subjects, revoked_keys = replay.apply_entries()
            # No scrub is pending: `close` below overwrites the erased secrets before the file is in use.
            update_state(connection, scrubbed=read_state(connection).revision)
            register_backup(connection, backup)
            details = {"path": replace_surrogates(str(backup)), "erased": erased_subjects, "revoked": revoked_keys}
            append_audit_entries(connection, Actor.from_system_user(), "restore", None, details)
        if risks:
            confirm(risks)
        state = read_current_state(staged_database)
        if state.live:
            warnings += ErasedSubjects.read(staged_database).get_warnings(load_release(staged_workspace, state.live))
        staged_database.close()  # its checkpoint overwrites the erased secrets
        _replace_workspace_files(staged_workspace, workspace)
    return Restoration(
        workspace=str(root),
        release=state.live,
        gallery_size=state.gallery_size,
        erased=erased_subjects,
        revoked=revoked_keys,
        warnings=warnings,
    )


@contextmanager
def _lock_gallery(workspace: Workspace) -> Iterator[None]:
    """Raise if another process has the gallery open, and block any from opening it: it would use the replaced file."""
    with FileLock(workspace.ensure_directory("gallery") / "open.lock"):
        if is_file(path := workspace.root / GALLERY_FILE):
            try:
                with closing(sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS)) as connection:
                    connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
            except sqlite3.Error as error:  # any other error means a damaged gallery, which may be replaced
                if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                    raise HfrError(IN_USE_MESSAGE.format(path)) from None
        yield


def _merge_current_log(root: Path, replay: AuditReplay, staged_workspace: Workspace) -> tuple[bool, list[str]]:
    """Merge the audit log of the gallery in `root` into `replay`. A diverged log is exported to `staged_workspace`.

    Return whether the log is readable and belongs to the same gallery as the backup, and any warnings.
    """
    engine = create_engine(URL.create("sqlite", database=str(root / GALLERY_FILE)), poolclass=NullPool)
    try:
        with engine.connect() as connection:
            is_same_gallery = bool(replay.merge_log(read_audit_entries(connection)))
            if not replay.has_diverged:
                return is_same_gallery, []
            file_name = f"audit-{datetime.now(UTC):%Y%m%dT%H%M%S}.jsonl"
            export_audit_log(read_audit_entries(connection), staged_workspace.ensure_directory("gallery") / file_name)
            return is_same_gallery, [DIVERGED_LOG_MESSAGE.format(file_name)]
    except (SQLAlchemyError, HfrError):
        return False, [f"The audit log in {root / GALLERY_FILE} is damaged."]


def _replace_workspace_files(staged_workspace: Workspace, workspace: Workspace) -> None:
    """Move the staged files into `workspace`. The gallery is replaced last, so an interrupted restore keeps its log."""
    for name in ("runs", "releases", "mlflow"):
        shutil.rmtree(workspace.ensure_directory(name))
        staged_workspace.ensure_directory(name).rename(workspace.root / name)
    for export_path in staged_workspace.ensure_directory("gallery").glob("audit-*.jsonl"):
        export_path.rename(workspace.root / "gallery" / export_path.name)
    for suffix in ("-wal", "-shm"):
        (workspace.root / f"{GALLERY_FILE}{suffix}").unlink(missing_ok=True)
    (staged_workspace.root / GALLERY_FILE).replace(workspace.root / GALLERY_FILE)
