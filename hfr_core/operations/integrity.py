"""Verification of all checksummed data in a local workspace, so that no backup or restore propagates corruption."""

import sqlite3
from contextlib import closing
from pathlib import Path

from sqlalchemy import literal, select

from hfr_core.errors import HfrError
from hfr_core.evaluation.record import REPORT_FILE, load_record
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.database.encryption import decrypt_value
from hfr_core.gallery.database.schema import files, photos, secrets, templates
from hfr_core.gallery.releases import load_release, read_current_state, require_release_directory
from hfr_core.matching.calibration import load_calibration
from hfr_core.matching.matcher import load_matcher
from hfr_core.matching.serialization import MATCHER_FILE
from hfr_core.networks.generator import GENERATOR_DIRECTORY, GENERATOR_FILE, load_generator
from hfr_core.operations.history import RunHistory
from hfr_core.storage.locations import Location, is_file, list_files
from hfr_core.storage.workspace import Workspace

ROW_BATCH_SIZE = 16


def check_workspace(workspace: Workspace) -> None:
    """Verify the databases, the run history and every stored model. Raise `HfrError` for the first damaged one."""
    for path in workspace.root.glob("*/*.db"):
        _check_sqlite_file(path)
    with closing(Database(workspace)) as database:
        _check_encrypted_rows(database)
        RunHistory.load(database)
        if live_release := read_current_state(database).live:
            require_release_directory(workspace, live_release)
    for matcher_file in list_files(workspace.root / "releases", f"*/{MATCHER_FILE}"):
        _check_release(workspace, matcher_file.parent)
    for path in (workspace.root / "mlflow").rglob(MATCHER_FILE):
        load_matcher(path.parent)


def _check_release(workspace: Workspace, directory: Location) -> None:
    """Load each part of the release in `directory`; loading verifies its checksum."""
    load_release(workspace, directory.name)
    load_calibration(directory, directory.name)
    if is_file(directory / "report" / REPORT_FILE):
        load_record(directory / "report")
    if is_file(directory / GENERATOR_DIRECTORY / GENERATOR_FILE):
        load_generator(directory)


def _check_sqlite_file(path: Path) -> None:
    try:
        with closing(sqlite3.connect(path)) as connection:
            (result,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    except sqlite3.Error as error:
        result = str(error)
    if result != "ok":
        raise HfrError(f"{path} fails SQLite's integrity check: {result}")


def _check_encrypted_rows(database: Database) -> None:
    """Decrypt every encrypted value; AES-GCM authentication detects any change."""
    queries = (
        select(secrets.c.secret, literal("details"), photos.c.details).select_from(photos),
        select(secrets.c.secret, literal("file"), files.c.content).join_from(files, photos),
        select(secrets.c.secret, templates.c.release, templates.c.vector).join_from(templates, photos),
    )
    with database.begin_read() as connection:
        for query in queries:
            query = query.join(secrets, secrets.c.subject == photos.c.subject)
            for row in connection.execute(query.execution_options(yield_per=ROW_BATCH_SIZE)):
                decrypt_value(*row)
