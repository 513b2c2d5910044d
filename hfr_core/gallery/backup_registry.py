"""Records the paths of a gallery's backups, so that an erasure can report the backups that contain the subject."""

import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, select

from hfr_core.datasets.manifests import normalize_subject_id
from hfr_core.gallery.database.schema import backups, subjects
from hfr_core.storage.atomic_writes import TEMP_FILE_PATTERN
from hfr_core.storage.locations import is_file

GALLERY_FILE = "gallery/gallery.db"  # relative to a workspace or a backup
STAGED_COPY = "copy"  # relative to the hidden directory in which a backup is assembled


class BackupMatches(NamedTuple):
    containing: list[Path]
    unreadable: list[Path]  # deleted, moved, offline or damaged


def register_backup(connection: Connection, path: str | Path) -> None:
    unregister_backup(connection, path)
    connection.execute(backups.insert(), {"path": os.fsencode(path)})


def unregister_backup(connection: Connection, path: str | Path) -> None:
    connection.execute(backups.delete().where(backups.c.path == os.fsencode(path)))


def get_backups(connection: Connection) -> list[Path]:
    return sorted(Path(os.fsdecode(path)) for path in connection.scalars(select(backups.c.path)))


def connect_read_only(path: Path) -> sqlite3.Connection:
    """Open `path` read-only, and as immutable on media where SQLite cannot create its write-ahead log index."""
    is_immutable = not os.access(path.parent, os.W_OK) and not is_file(Path(f"{path}-wal"))
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable={is_immutable:d}", timeout=60, uri=True)


def search_backups(paths: list[Path], subject: str) -> BackupMatches:
    """Search the backups at `paths` for the normalized id `subject`. An unfinished backup counts as unreadable."""
    matches = BackupMatches([], [])
    for path in paths:
        try:
            with closing(connect_read_only(path / GALLERY_FILE)) as database:
                # Only non-ASCII ids and those with spaces can differ from their normal form.
                query = f"SELECT id FROM {subjects.name} WHERE id = ? OR id GLOB '*[^!-~]*'"
                if any(
                    normalize_subject_id(stored_id) == subject for (stored_id,) in database.execute(query, [subject])
                ):
                    matches.containing.append(path)
        except (sqlite3.Error, OSError):
            matches.unreadable.append(path)
    return matches


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, or raise BlockingIOError. The lock is released if the process dies."""
    with ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def remove_abandoned_copies(directory: Path) -> None:
    """Delete the staged copies that a killed backup or restore left in `directory`. Running ones are locked."""
    for staged in directory.glob(f"{TEMP_FILE_PATTERN}/{STAGED_COPY}"):
        with suppress(BlockingIOError, FileNotFoundError), lock_directory(staged.parent):
            shutil.rmtree(staged.parent)
