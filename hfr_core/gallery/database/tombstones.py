"""Stores the ids of erased subjects, which enrollment and training skip until they are reinstated."""

from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, select

from hfr_core.datasets.manifests import normalize_subject_id
from hfr_core.gallery.database.schema import tombstones


def get_tombstones(
    connection: Connection, ids: Collection[str] | None = None, started_at: float | None = None
) -> set[str]:
    """Return the erased ids, restricted to the normalized `ids` if given.

    A tombstone with a cutoff is included only if the job's Unix time `started_at` is not after the cutoff.
    """
    condition: ColumnElement[bool] = tombstones.c.cutoff.is_(None)
    if started_at:
        condition |= tombstones.c.cutoff >= started_at
    query = select(tombstones.c.id).where(condition)
    return set(connection.scalars(query if ids is None else query.where(tombstones.c.id.in_(ids))))


def add_tombstone(connection: Connection, subject: str, cutoff: float | None = None) -> None:
    remove_tombstone(connection, subject)
    connection.execute(tombstones.insert(), {"id": normalize_subject_id(subject), "cutoff": cutoff})


def remove_tombstone(connection: Connection, subject: str) -> bool:
    """Return whether `subject` had a tombstone."""
    return bool(
        connection.execute(tombstones.delete().where(tombstones.c.id == normalize_subject_id(subject))).rowcount
    )
