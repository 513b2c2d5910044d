"""URLs, validation and recovery of the SQLite databases that MLflow and Prefect open through SQLAlchemy."""

import logging
import os
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote, unquote

from hfr_core.errors import HfrError

log = logging.getLogger(__name__)

BUSY_TIMEOUT_SECONDS = 60


def format_sqlite_url(database: Path, scheme: str = "sqlite") -> str:
    """Return the SQLAlchemy URL of `database`, with the characters escaped that are special in a URL."""
    return f"{scheme}:///{re.sub(r'[%?#]', lambda match: quote(match[0]), str(database))}"


def prepare_database(database: Path, required_table: str) -> None:
    """Recover a misplaced `database`, and reject a corrupt one, which MLflow and Prefect would retry for minutes."""
    if not database.exists():
        return
    try:
        recover_misplaced_database(database, required_table)
        with closing(sqlite3.connect(database, timeout=BUSY_TIMEOUT_SECONDS)) as connection:
            connection.execute("PRAGMA schema_version")
    except sqlite3.DatabaseError as error:
        raise HfrError(f"{database} cannot be used: {error}. If it is damaged, restore or delete it.") from None


def recover_misplaced_database(database: Path, required_table: str) -> None:
    """Move the data that hfr 0.6 wrote to the wrong file into `database`, if that file has `required_table`.

    hfr 0.6 did not escape the URL: it left `database` empty, and wrote to the path that SQLAlchemy parsed.
    """
    source = Path(unquote(str(database).partition("?")[0]))
    if source == database or not (source.is_file() and database.is_file()) or database.stat().st_size:
        return
    with closing(sqlite3.connect(source, timeout=BUSY_TIMEOUT_SECONDS)) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (required_table,)).fetchone():
            return
        with closing(sqlite3.connect(database, timeout=BUSY_TIMEOUT_SECONDS)) as target:
            connection.backup(target)
    # A truncated path may be shared by several workspaces, and a decoded one may be inside another workspace.
    if source.name != database.name or source.with_name(".gitignore").exists():
        log.warning("Copied %s to %s. Delete the original unless another workspace uses it.", source, database)
        return
    source.unlink()
    with suppress(OSError):
        os.removedirs(source.parent)
    log.warning("Moved %s to %s.", source, database)
