"""Creates the gallery's tables, or upgrades them through the Alembic revisions in `versions/`, in one transaction.

A revision's id is the format that it produces. `hfr_state.format` is the only stored version, so there is no
`alembic_version` table to collide with those of MLflow and Prefect in a shared database. There is no `env.py` either:
`alembic.context` and `alembic.op` are process-wide, and another thread may be using them for another database. Each
revision's `upgrade` receives its `Operations` as an argument instead.

To change the tables, edit `schema.py`, increment GALLERY_FORMAT, and add `versions/format_N.py`. A revision defines
the tables that it uses, and never imports `schema.py`, which describes only the latest format.
"""

from pathlib import Path

from sqlalchemy import Connection, inspect, select, text

from hfr_core.gallery.database import schema
from hfr_core.gallery.database.schema import GALLERY_FORMAT, GalleryState, update_state


def read_format(connection: Connection) -> int:
    """Return the stored format, or 0 for an empty database. Format 1 is recorded only in SQLite's `user_version`."""
    if inspect(connection).has_table(schema.state.name):
        return connection.execute(select(schema.state.c.format)).scalar_one()
    return connection.execute(text("PRAGMA user_version")).scalar_one() if connection.dialect.name == "sqlite" else 0


def migrate_database(connection: Connection) -> None:
    """Bring the database to GALLERY_FORMAT within the transaction of `connection`."""
    is_postgresql = connection.dialect.name == "postgresql"
    if is_postgresql:
        connection.execute(text("SELECT pg_advisory_xact_lock(hashtext('hfr_state'))"))
    if (stored_format := read_format(connection)) >= GALLERY_FORMAT:  # a concurrent opener has migrated it
        return
    if stored_format:
        _apply_revisions(connection, stored_format)
        update_state(connection, format=GALLERY_FORMAT)
    else:
        schema.metadata.create_all(connection)
        connection.execute(schema.state.insert(), GalleryState(revision=1)._asdict())
    if is_postgresql:  # otherwise ANALYZE would copy secrets into the planner's statistics
        connection.execute(text(f"ALTER TABLE {schema.secrets.name} ALTER secret SET STATISTICS 0"))
    else:  # the versions of hfr that wrote format 1 read this, and reject a higher value
        connection.execute(text(f"PRAGMA user_version = {GALLERY_FORMAT}"))


def _apply_revisions(connection: Connection, stored_format: int) -> None:
    # Imported here, so that opening a current gallery does not load Alembic.
    from alembic.migration import MigrationContext
    from alembic.operations import Operations
    from alembic.script import ScriptDirectory

    operations = Operations(MigrationContext.configure(connection))
    revisions = ScriptDirectory(Path(__file__).parent).iterate_revisions(str(GALLERY_FORMAT), str(stored_format))
    for revision in reversed(list(revisions)):
        revision.module.upgrade(operations)
