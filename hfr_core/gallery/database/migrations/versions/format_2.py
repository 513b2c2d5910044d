"""Format 2 (hfr 0.4.0): prefixed tables, encryption with a secret per subject, and the audit log."""

import json
from datetime import UTC, datetime
from typing import Any

from alembic.operations import Operations
from pydantic_core import to_json
from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    Connection,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Row,
    Table,
    Text,
    UniqueConstraint,
    select,
)

from hfr_core.gallery.database.audit_log import Actor, compute_chained_hash
from hfr_core.gallery.database.encryption import encrypt_value, generate_secret
from hfr_core.gallery.database.migrations.versions import format_1

revision = "2"
down_revision = "1"

metadata = MetaData()


def _create_key_column(name: str, *foreign_keys: ForeignKey) -> Column[int]:
    return Column(name, Integer, *foreign_keys, primary_key=True, autoincrement=False)


state = Table(
    "hfr_state",
    metadata,
    Column("format", Integer, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("live", Text),
    Column("next", Text),
    Column("earlier", JSON, nullable=False),
    *(
        Column(name, BigInteger, nullable=False)
        for name in ("scrubbed", "gallery_size", "last_subject", "last_photo", "last_entry")
    ),
    Column("last_hash", Text, nullable=False),
)
subjects = Table(
    "hfr_subjects", metadata, _create_key_column("number"), Column("id", Text, nullable=False, unique=True)
)
secrets = Table("hfr_secrets", metadata, _create_key_column("subject"), Column("secret", LargeBinary, nullable=False))
photos = Table(
    "hfr_photos",
    metadata,
    _create_key_column("number"),
    Column("subject", ForeignKey(subjects.c.number, ondelete="CASCADE"), nullable=False),
    Column("sha256", Text, nullable=False),
    Column("revision", BigInteger, nullable=False, index=True),
    Column("details", LargeBinary, nullable=False),
    UniqueConstraint("subject", "sha256"),
)
files = Table(
    "hfr_files",
    metadata,
    _create_key_column("photo", ForeignKey(photos.c.number, ondelete="CASCADE")),
    Column("content", LargeBinary, nullable=False),
)
templates = Table(
    "hfr_templates",
    metadata,
    _create_key_column("photo", ForeignKey(photos.c.number, ondelete="CASCADE")),
    Column("release", Text, primary_key=True),
    Column("revision", BigInteger, nullable=False),
    Column("vector", LargeBinary, nullable=False),
    Index("ix_hfr_templates_release", "release", "revision"),
)
removals = Table(
    "hfr_removals", metadata, _create_key_column("photo"), Column("revision", BigInteger, nullable=False, index=True)
)
keys = Table(
    "hfr_keys",
    metadata,
    Column("name", Text, primary_key=True),
    Column("role", Text, nullable=False),
    Column("sha256", Text, nullable=False, unique=True),
)
audit = Table(
    "hfr_audit",
    metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    Column("entry", Text, nullable=False),
    Column("hash", Text, nullable=False),
)


def upgrade(operations: Operations) -> None:
    connection = operations.get_bind()
    metadata.create_all(connection)
    subject_count, photo_count = _copy_photos(connection)
    connection.execute(keys.insert().from_select(format_1.keys.c.keys(), select(format_1.keys)))
    live_release = connection.execute(select(format_1.live.c.release)).scalar_one()
    connection.execute(
        state.insert().values(
            format=2,
            revision=1,
            live=live_release,
            earlier=[],
            scrubbed=0,
            gallery_size=subject_count,
            last_subject=subject_count,
            last_photo=photo_count,
            last_entry=1,
            last_hash=_start_audit_log(connection, live_release),
        )
    )
    for table in (format_1.templates, format_1.files, format_1.photos, format_1.live, format_1.keys):
        operations.drop_table(table.name)


def _copy_photos(connection: Connection) -> tuple[int, int]:
    """Encrypt and renumber the photos of format 1, one at a time. Return the numbers of subjects and of photos."""
    query = select(format_1.photos, format_1.files.c.content).where(format_1.files.c.photo == format_1.photos.c.id)
    subject_rows: dict[str, tuple[int, bytes]] = {}  # number and secret, by id
    photo_number = 0
    for photo_number, row in enumerate(connection.execute(query.order_by(format_1.photos.c.id)), start=1):
        if row.subject not in subject_rows:
            subject_number, secret = subject_rows[row.subject] = len(subject_rows) + 1, generate_secret()
            connection.execute(subjects.insert(), {"number": subject_number, "id": row.subject})
            connection.execute(secrets.insert(), {"subject": subject_number, "secret": secret})
        _copy_photo(connection, row, photo_number, *subject_rows[row.subject])
    return len(subject_rows), photo_number


def _copy_photo(connection: Connection, row: Row[Any], number: int, subject_number: int, secret: bytes) -> None:
    details = {
        "name": row.name,
        "landmarks": json.loads(row.landmarks or "null"),
        "cropped": bool(row.cropped),
        "found": None,
        "attributes": json.loads(row.attributes),
    }
    values = {"number": number, "subject": subject_number, "sha256": row.sha256, "revision": 1}
    connection.execute(photos.insert(), values | {"details": encrypt_value(secret, "details", to_json(details))})
    connection.execute(files.insert(), {"photo": number, "content": encrypt_value(secret, "file", row.content)})
    for _, release, vector in connection.execute(select(format_1.templates).filter_by(photo=row.id)).all():
        values = {"photo": number, "release": release, "revision": 1}
        connection.execute(templates.insert(), values | {"vector": encrypt_value(secret, release, vector)})


def _start_audit_log(connection: Connection, live_release: str | None) -> str:
    """Record the migration as the first audit entry, and return the entry's hash."""
    entry = json.dumps(
        {
            "number": 1,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "who": Actor.from_system_user().who,
            "case": None,
            "request": None,
            "action": "migrate",
            "release": live_release,
            "details": {"from_format": 1},
        }
    )
    entry_hash = compute_chained_hash("", entry)
    connection.execute(audit.insert(), {"number": 1, "entry": entry, "hash": entry_hash})
    return entry_hash
