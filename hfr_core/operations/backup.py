"""Online backup of the workspace data that cannot be recomputed. A backup is itself a workspace."""

import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from hfr_core.errors import HfrError, replace_surrogates
from hfr_core.gallery.backup_registry import (
    GALLERY_FILE,
    STAGED_COPY,
    connect_read_only,
    lock_directory,
    register_backup,
    remove_abandoned_copies,
    unregister_backup,
)
from hfr_core.gallery.database.audit_log import Actor, append_audit_entries
from hfr_core.gallery.database.connection import Database
from hfr_core.operations.integrity import check_workspace
from hfr_core.operations.sqlite_files import recover_misplaced_database
from hfr_core.storage.atomic_writes import TEMP_FILE_PATTERN
from hfr_core.storage.locations import is_file
from hfr_core.storage.workspace import Workspace

MLFLOW_DATABASE = "mlflow/mlflow.db"
# In copy order. Each path precedes the paths that it references, so that the backup has no dangling reference.
BACKUP_PATHS = ("runs", GALLERY_FILE, MLFLOW_DATABASE, "releases", "mlflow/artifacts")


def create_backup(workspace: Workspace, target: Path) -> None:
    """Write a verified copy of the local `workspace`, which may be in use, to the new directory `target`."""
    validate_local_workspace(workspace)
    if not is_file(workspace.root / GALLERY_FILE):
        raise HfrError(f"{workspace.root} holds no gallery and no release. Set HFR_WORKSPACE.")
    if target.exists():
        raise HfrError(f"{target} exists. Choose a new directory for the backup.")
    if (target := target.resolve()).is_relative_to(workspace.root.resolve()):
        raise HfrError(f"{target} is inside the workspace. Choose a directory outside it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    recover_misplaced_database(workspace.root / MLFLOW_DATABASE, "model_versions")
    with closing(Database(workspace)) as database:
        with database.begin_write(increment_revision=False) as connection:
            register_backup(connection, target)  # before the copy, so that a concurrent erasure reports this backup
            details = {"path": replace_surrogates(str(target))}
            append_audit_entries(connection, Actor.from_system_user(), "backup", None, details)
        try:
            with stage_copy(workspace.root, target) as staged_workspace:
                staged_workspace.root.rename(target)
        except BaseException:
            with (
                suppress(HfrError),
                database.begin_write(increment_revision=False) as connection,
            ):  # keep the original error
                unregister_backup(connection, target)
            raise


def validate_local_workspace(workspace: Workspace) -> None:
    """Raise `HfrError` if the gallery, the store or MLflow is on a server."""
    if workspace.gallery_url or workspace.store or workspace.mlflow_url:
        raise HfrError("Parts of this workspace are on servers. Back up and restore those as docs/operations.md says.")


@contextmanager
def stage_copy(source: Path, target: Path) -> Iterator[Workspace]:
    """Yield a verified copy of the workspace `source`, in a hidden directory beside `target`.

    A watchdog deletes that directory if this process is killed. After a power failure, the next backup, restore or
    erasure deletes it.
    """
    remove_abandoned_copies(target.parent)
    with (
        tempfile.TemporaryDirectory(".part", f".{target.name}.", target.parent) as staging_directory,
        subprocess.Popen(  # the watchdog: `read` returns when this process closes the pipe or dies
            ["sh", "-c", 'read _; rm -rf -- "$0"', staging_directory], stdin=subprocess.PIPE, start_new_session=True
        ),
        lock_directory(Path(staging_directory)),
    ):
        staged_workspace = Workspace(Path(staging_directory, STAGED_COPY))
        for name in BACKUP_PATHS:
            try:
                (source / name).stat()
            except FileNotFoundError:
                continue
            staged_workspace.ensure_directory(Path(name).parts[0])
            copy_path = _copy_database if name.endswith(".db") else _copy_directory
            copy_path(source / name, staged_workspace.root / name)
        try:
            check_workspace(staged_workspace)
        except HfrError as error:
            cause = str(error).replace(str(staged_workspace.root), str(source))
            raise HfrError(f"Nothing was copied, as {source} is damaged. {cause}") from None
        yield staged_workspace


def _copy_database(source: Path, target: Path) -> None:
    """Copy a consistent snapshot. A plain file copy would miss the transactions still in the write-ahead log."""
    target.touch(0o600)
    try:
        with closing(connect_read_only(source)) as reader, closing(sqlite3.connect(target)) as writer:
            reader.backup(writer)
    except sqlite3.Error as error:
        raise HfrError(f"{source} cannot be copied: {error}.") from None


def _copy_directory(source: Path, target: Path) -> None:
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(TEMP_FILE_PATTERN), dirs_exist_ok=True)
