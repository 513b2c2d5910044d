"""Format 3: tombstones, the backup registry, case-folded ids and the calibration counter.

This revision adds no audit entry, so the log of a migrated backup remains a prefix of its workspace's log.
"""

import json
from contextlib import suppress
from itertools import batched

from alembic.operations import Operations
from sqlalchemy import BigInteger, Column, Connection, Double, LargeBinary, Text, bindparam, column, select, table, text

from hfr_core.datasets.manifests import fold_subject_id, normalize_subject_id

revision = "3"
down_revision = "2"

UPDATE_BATCH_SIZE = 10_000

subjects = table("hfr_subjects", column("id", Text), column("folded_id", Text))
audit = table("hfr_audit", column("entry", Text))


def upgrade(operations: Operations) -> None:
    connection = operations.get_bind()
    operations.add_column("hfr_state", Column("calibrations", BigInteger, nullable=False, server_default=text("0")))
    operations.add_column("hfr_subjects", Column("folded_id", Text, nullable=False, server_default=""))
    _fill_folded_ids(connection)
    operations.create_index("ix_hfr_subjects_folded_id", "hfr_subjects", ["folded_id"], if_not_exists=True)
    operations.create_index("ix_hfr_photos_sha256", "hfr_photos", ["sha256"], if_not_exists=True)
    operations.create_table("hfr_backups", Column("path", LargeBinary, primary_key=True))
    tombstones = operations.create_table(
        "hfr_tombstones", Column("id", Text, primary_key=True), Column("cutoff", Double)
    )
    operations.bulk_insert(tombstones, [{"id": subject} for subject in sorted(_read_erased_ids(connection))])


def _fill_folded_ids(connection: Connection) -> None:
    update = subjects.update().where(subjects.c.id == bindparam("stored_id"))
    for ids in batched(connection.scalars(select(subjects.c.id)).all(), UPDATE_BATCH_SIZE):
        connection.execute(update, [{"stored_id": subject, "folded_id": fold_subject_id(subject)} for subject in ids])


def _read_erased_ids(connection: Connection) -> set[str]:
    """Return the normalized ids in the audit log's `erase` entries."""
    erased_ids = set()
    for entry in connection.scalars(select(audit.c.entry).where(audit.c.entry.contains('"action": "erase"'))).all():
        with suppress(ValueError, LookupError):  # a tampered entry must not prevent the gallery from opening
            erased_ids.add(normalize_subject_id(json.loads(entry)["details"]["subject"]))
    return erased_ids
