"""The PostgreSQL backend.

Settings and advisory locks are scoped to one transaction, because a pooler such as PgBouncer shares sessions.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from sqlalchemy import Connection, Engine, create_engine, make_url, text
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from hfr_core.errors import HfrError, require_package
from hfr_core.gallery.database.backend import LOCK_TIMEOUT_SECONDS, Backend, wait_until
from hfr_core.gallery.database.schema import secrets

_TRY_ADVISORY_LOCK = text("SELECT pg_try_advisory_xact_lock(hashtext(:name))")
_OWNS_SECRETS_TABLE = text(
    f"SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = '{secrets.name}'::regclass"
)
# Whether VACUUM would retain a row version that was overwritten before the transaction `transaction_id`.
_RETAINS_OLD_ROWS = text("""
    WITH horizon AS (SELECT CAST(:transaction_id AS xid8) AS id)
    SELECT pg_snapshot_xmin(pg_current_snapshot()) <= id OR age(CAST(id AS xid)) <= ANY (
        SELECT age(backend_xmin) FROM pg_stat_activity
        WHERE coalesce(datname, current_database()) = current_database() AND pid <> pg_backend_pid()
            AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
        UNION SELECT age(xmin) FROM pg_replication_slots
    ) IS TRUE FROM horizon
""")


class PostgresqlBackend(Backend):
    def __init__(self, gallery_url: str) -> None:
        engine = _create_engine(gallery_url)
        read_engine = engine.execution_options(isolation_level="REPEATABLE READ")
        super().__init__(f"{engine.url.database!r} on PostgreSQL", engine, read_engine)
        self._lock_connections: dict[str, Connection] = {}  # by lock name

    def prepare_database(self) -> AbstractContextManager[None]:
        """No lock is needed here: a migration acquires an advisory lock in its own transaction."""
        return nullcontext()

    @contextmanager
    def begin_transaction(self) -> Iterator[Connection]:
        with self.engine.begin() as connection:
            connection.execute(text(f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'"))
            yield connection

    def try_acquire_lock(self, name: str, exit_stack: ExitStack) -> bool:
        with self.translate_errors(), ExitStack() as cleanup:
            connection = cleanup.enter_context(self.engine.connect())
            if is_acquired := bool(connection.scalar(_TRY_ADVISORY_LOCK, {"name": f"hfr_{name}"})):
                # This statement also releases the previous statement's snapshot, which would block an erasure.
                connection.execute(text("SET LOCAL idle_in_transaction_session_timeout = 0"))
                self._lock_connections[name] = connection
                exit_stack.callback(self._release_lock, name)
                cleanup.pop_all()
        return is_acquired

    def check_lock_held(self, name: str) -> None:
        """An advisory lock is lost with its connection, for example when the server restarts."""
        try:
            if connection := self._lock_connections.get(name):
                connection.scalar(text("SELECT 1"))
        except SQLAlchemyError:
            raise HfrError(
                f"The connection to the gallery {self.name} was lost, which released its lock. Run again."
            ) from None

    def scrub_secrets(self) -> bool:
        """Rewrite the table of secrets as soon as no snapshot needs its old row versions."""
        with (
            self.translate_errors(),
            self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection,
        ):
            if not connection.scalar(_OWNS_SECRETS_TABLE):  # VACUUM would only emit a warning
                raise HfrError(f"Deleted rows remain on disk. Erase again as the owner of the table {secrets.name}.")
            parameters = {"transaction_id": connection.scalar(text("SELECT pg_current_xact_id()"))}
            if can_vacuum := wait_until(lambda: not connection.scalar(_RETAINS_OLD_ROWS, parameters)):
                # SET LOCAL is not possible, since VACUUM cannot run in a transaction.
                connection.execute(text(f"SET lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'"))
                connection.execute(text(f"VACUUM FULL {secrets.name}"))
        return can_vacuum

    def _release_lock(self, name: str) -> None:
        """Discard the lock's connection without a rollback, which would raise if the connection is broken."""
        connection = self._lock_connections.pop(name)
        connection.invalidate()
        connection.close()


def _create_engine(gallery_url: str) -> Engine:
    require_package("psycopg", "postgresql", "A gallery on PostgreSQL")
    try:
        url = make_url(gallery_url)
    except (ArgumentError, ValueError):
        url = None
    if not url or not url.drivername.startswith("postgres"):
        raise HfrError("HFR_GALLERY_URL must look like postgresql://USER@HOST/DATABASE. Unset it for SQLite.")
    default_timeouts = {"connect_timeout": "10", "keepalives_idle": "60"}
    return create_engine(
        url.set(drivername="postgresql+psycopg", query=default_timeouts | dict(url.query)),
        connect_args={"prepare_threshold": None},  # a prepared statement belongs to a session
        isolation_level="READ COMMITTED",
        pool_pre_ping=True,
        hide_parameters=True,
    )
