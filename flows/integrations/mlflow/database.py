"""The workspace's MLflow database: creation, schema migration, and relocation of its absolute paths."""

import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import sqlalchemy
from alembic.util import CommandError

from flows.integrations.mlflow.private_api import (
    create_schema,
    get_latest_schema_revision,
    get_schema_revision,
    upgrade_schema,
)
from flows.terminal import print_status
from hfr_core.errors import HfrError
from hfr_core.operations.sqlite_files import format_sqlite_url, prepare_database
from hfr_core.storage.locks import create_file_lock
from hfr_core.storage.workspace import Workspace

PATH_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def open_local_database(workspace: Workspace) -> tuple[str, str]:
    """Create or migrate the workspace's database. Return its URI and that of the artifact directory."""
    directory = workspace.ensure_directory("mlflow")
    database, artifact_uri = directory / "mlflow.db", (directory / "artifacts").as_uri()
    with create_file_lock(directory / "open.lock"):
        prepare_database(database, required_table="model_versions")
        _migrate_schema(database)
        _relocate_artifacts(database, artifact_uri)
    return format_sqlite_url(database), artifact_uri


def _migrate_schema(database: Path) -> None:
    """MLflow's migrations are not transactional, so they run on a copy, which then replaces `database`."""
    revision = database.exists() and get_schema_revision(_create_engine(database))
    if revision == get_latest_schema_revision():
        return
    with tempfile.TemporaryDirectory(".part", ".migration.", database.parent) as temporary_directory:
        engine = _create_engine(migrated := Path(temporary_directory, database.name))
        if not revision:
            create_schema(engine)
        else:
            shutil.copy(database, migrated)
            try:
                upgrade_schema(engine)
            except CommandError:
                raise HfrError(f"{database} has the schema {revision} of a newer MLflow. Upgrade mlflow.") from None
            backup = shutil.copy(database, database.with_stem(f"mlflow-{revision}"))
            print_status(f"Migrated the database of an older MLflow. The original is kept as {backup}.", style="yellow")
        migrated.replace(database)


def _create_engine(database: Path) -> sqlalchemy.Engine:
    return sqlalchemy.create_engine(format_sqlite_url(database), poolclass=sqlalchemy.NullPool)


def _relocate_artifacts(database: Path, artifact_uri: str) -> None:
    """Rewrite the stored paths of a workspace that was moved or restored."""
    query = "SELECT artifact_location FROM experiments WHERE artifact_location LIKE 'file:%/mlflow/artifacts'"
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        for old_uri in {uri for (uri,) in connection.execute(query)} - {artifact_uri}:
            for table, column in PATH_COLUMNS.items():
                connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old_uri, artifact_uri))
