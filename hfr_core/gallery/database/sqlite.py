"""The SQLite backend: one database file in the workspace, with file locks beside it."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from sqlalchemy import URL, Connection, Engine, create_engine, event

from hfr_core.gallery.database.backend import LOCK_TIMEOUT_SECONDS, Backend, wait_until

CHECKPOINT_TIMEOUT_MILLISECONDS = 200  # short, because writers are blocked while a checkpoint waits for readers
_CONNECTION_PRAGMAS = ("foreign_keys = ON", "secure_delete = ON", "synchronous = FULL", "journal_size_limit = 8388608")


class SqliteBackend(Backend):
    def __init__(self, directory: Path) -> None:
        self._directory, path = directory, directory / "gallery.db"
        engine = _create_engine(path)
        super().__init__(str(path), engine, engine)

    @contextmanager
    def prepare_database(self) -> Iterator[None]:
        """Serialize concurrent openers, and enable the write-ahead log."""
        with self._create_file_lock("open"):
            self._execute_without_transaction("PRAGMA journal_mode = WAL")
            yield

    def begin_transaction(self) -> AbstractContextManager[Connection]:
        return self.engine.begin()

    def try_acquire_lock(self, name: str, exit_stack: ExitStack) -> bool:
        try:
            exit_stack.enter_context(self._create_file_lock(name).acquire(blocking=False))
        except Timeout:
            return False
        return True

    def check_lock_held(self, name: str) -> None:
        """A process cannot lose a file lock."""

    def scrub_secrets(self) -> bool:
        return wait_until(self._truncate_write_ahead_log)

    def remove_free_pages(self) -> None:
        self._execute_without_transaction("VACUUM")

    def _truncate_write_ahead_log(self) -> bool:
        """Return False if a reader still uses the log."""
        with self.write_lock, self.translate_errors():
            _, (is_busy, *_), _ = self._execute_without_transaction(
                f"PRAGMA busy_timeout = {CHECKPOINT_TIMEOUT_MILLISECONDS}",
                "PRAGMA wal_checkpoint(TRUNCATE)",
                f"PRAGMA busy_timeout = {1000 * LOCK_TIMEOUT_SECONDS}",
            )
        return not is_busy

    def _execute_without_transaction(self, *statements: str) -> list[Any]:
        """Return the first result row of each statement."""
        with self.engine.connect() as connection:
            return [connection.connection.cursor().execute(statement).fetchone() for statement in statements]

    def _create_file_lock(self, name: str) -> FileLock:
        return FileLock(self._directory / f"{name}.lock")


def _create_engine(path: Path) -> Engine:
    if not path.exists():  # closing a descriptor of a file that SQLite has open would release its POSIX locks
        path.touch(0o600)
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"timeout": LOCK_TIMEOUT_SECONDS, "isolation_level": None},
        hide_parameters=True,
        pool_use_lifo=True,
    )

    @event.listens_for(engine, "connect")
    def configure_connection(connection: sqlite3.Connection, _: object) -> None:
        for pragma in _CONNECTION_PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")

    # An explicit BEGIN also makes reads and DDL transactional.
    event.listen(engine, "begin", lambda connection: connection.connection.driver_connection.execute("BEGIN"))
    return engine
