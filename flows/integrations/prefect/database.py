"""Creation and migration of a workspace's Prefect database.

Prefect creates a database by replaying every migration, which takes about 6 s of CPU time. The empty result is
therefore kept in the user's cache directory as a template, one per Prefect version, and later workspaces copy it.
"""

import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

from flows.environment import get_user_cache_directory
from hfr_core.storage.atomic_writes import write_file
from hfr_core.storage.hashing import CHECKSUM_PLACEHOLDER, fill_checksum, read_verified
from hfr_core.storage.locks import create_file_lock


def get_template_path() -> Path:
    """Return the path of the template: a line with a checksum, followed by the bytes of the empty database."""
    return get_user_cache_directory() / "hfr" / f"prefect-{version('prefect')}.template"


async def initialize_database(database: Path, run_migrations: Callable[[], Awaitable[None]]) -> None:
    """Bring `database` to the current schema. An unusable template or cache directory only costs time."""
    with create_file_lock(database.with_name("migration.lock")):
        needs_template = not database.exists() and not _copy_template(database)
        await run_migrations()
        if needs_template:  # no server has written to `database` yet, because each takes the lock first
            _save_template(database)


def _copy_template(database: Path) -> bool:
    """Create `database` from the template, and return whether that succeeded."""
    with suppress(OSError):
        if content := read_verified(get_template_path()):
            for suffix in ("-wal", "-shm", "-journal"):  # SQLite would apply a deleted database's log to the copy
                database.with_name(database.name + suffix).unlink(missing_ok=True)
            write_file(database, content.partition(b"\n")[2])
            return True
    return False


def _save_template(database: Path) -> None:
    with suppress(OSError, sqlite3.Error), closing(sqlite3.connect(database)) as connection:
        write_file(get_template_path(), fill_checksum(f"{CHECKSUM_PLACEHOLDER}\n".encode() + connection.serialize()))
