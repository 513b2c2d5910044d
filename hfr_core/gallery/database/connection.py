"""Opens the gallery's database, and provides its transactions and named locks."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from sqlalchemy import Connection, bindparam

from hfr_core.errors import HfrError
from hfr_core.gallery.database.backend import Backend, wait_until
from hfr_core.gallery.database.migrations import migrate_database, read_format
from hfr_core.gallery.database.postgresql import PostgresqlBackend
from hfr_core.gallery.database.schema import GALLERY_FORMAT, state
from hfr_core.gallery.database.sqlite import SqliteBackend
from hfr_core.storage.workspace import Workspace

log = logging.getLogger(__name__)

_LOCK_STATE_ROW = state.update().values(revision=state.c.revision + bindparam("increment")).returning(state.c.format)


class Database:
    """A SQLite file in `workspace`, or PostgreSQL at its `gallery_url`. Opening creates or migrates the tables."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.backend: Backend = (
            PostgresqlBackend(workspace.gallery_url)
            if workspace.gallery_url
            else SqliteBackend(workspace.ensure_directory("gallery"))
        )
        self.engine, self.name = self.backend.engine, self.backend.name
        with self.backend.translate_errors(), self.backend.prepare_database():
            self._ensure_current_format()

    def close(self) -> None:
        """Close the idle connections. SQLite checkpoints when its last connection closes."""
        self.engine.dispose()

    @contextmanager
    def begin_read(self) -> Iterator[Connection]:
        """Yield a connection that reads one consistent snapshot."""
        with self.backend.translate_errors(), self.backend.read_engine.connect() as connection:
            yield connection

    @contextmanager
    def begin_write(self, increment_revision: bool = True) -> Iterator[Connection]:
        """Yield a transaction that excludes all other writers, and is durable when the block completes.

        `increment_revision` makes replicas refresh their caches. Pass False for a write
        that cannot affect a search.
        """
        with self.backend.write_lock, self.backend.translate_errors(), self.backend.begin_transaction() as connection:
            self._validate_format(
                connection.execute(_LOCK_STATE_ROW, {"increment": int(increment_revision)}).scalar_one()
            )
            yield connection

    @contextmanager
    def acquire_lock(self, name: str, timeout_seconds: float = 0) -> Iterator[bool]:
        """Yield whether the lock `name` was acquired.

        The lock is exclusive among all processes that share the gallery, and is released if its process dies.
        """
        with ExitStack() as exit_stack:
            yield wait_until(lambda: self.backend.try_acquire_lock(name, exit_stack), timeout_seconds)

    def check_lock_held(self, name: str) -> None:
        """Raise HfrError if the lock `name` was lost since `acquire_lock`."""
        self.backend.check_lock_held(name)

    def _ensure_current_format(self) -> None:
        with self.engine.connect() as connection:
            self._validate_format(stored_format := read_format(connection))
        if stored_format == GALLERY_FORMAT:
            return
        if stored_format:
            log.warning("Migrating the gallery from format %d to %d.", stored_format, GALLERY_FORMAT)
        has_plaintext = stored_format == 1
        if has_plaintext and isinstance(self.backend, SqliteBackend):
            self.backend.remove_free_pages()  # they contain deleted, unencrypted rows
        with self.backend.begin_transaction() as connection:
            migrate_database(connection)
        if has_plaintext and not self.backend.scrub_secrets():
            log.warning("Another program is reading the gallery, so its old, unencrypted pages stay on disk for now.")

    def _validate_format(self, stored_format: int) -> None:
        if stored_format > GALLERY_FORMAT:
            raise HfrError(f"The gallery {self.name} has format {stored_format}; upgrade hfr to read it.")

    def __reduce__(self) -> Any:
        return _get_worker_database, (self.workspace,)


@cache
def _get_worker_database(workspace: Workspace) -> Database:
    """Unpickle a Database. The cache makes a worker process connect once for all its batches."""
    return Database(workspace)
