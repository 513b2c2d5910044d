"""The tables of the current gallery format. A photo belongs to no release; a template belongs to exactly one.

Row numbers come from the counters in `state`, so a number is never reused. A `revision` column identifies the write
that last changed the row, so that a replica reads only the changed rows.
"""

from typing import Any, NamedTuple

from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    Connection,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Select,
    Table,
    Text,
    UniqueConstraint,
)

GALLERY_FORMAT = 3
SelectQuery = Select[*tuple[Any, ...]]

metadata = MetaData()


def _create_key_column(name: str, *foreign_keys: ForeignKey) -> Column[int]:
    return Column(name, Integer, *foreign_keys, primary_key=True, autoincrement=False)


class GalleryState(NamedTuple):
    """The single row of the table `state`. The field names are its column names."""

    format: int = GALLERY_FORMAT
    revision: int = 0  # incremented by each write that can affect a search
    live: str | None = None  # the release that serves searches
    next: str | None = None  # the release that a promotion is indexing
    earlier: tuple[str, ...] = ()  # the previously live releases, oldest first
    scrubbed: int = 0  # the revision up to which erased secrets have been removed from disk
    gallery_size: int = 0  # the number of subjects
    last_subject: int = 0
    last_photo: int = 0
    last_entry: int = 0  # the number of the last audit entry
    last_hash: str = ""
    calibrations: int = 0  # incremented when a calibration is saved, so that replicas reload it

    @property
    def releases(self) -> list[str]:
        """The releases in which a new photo needs a template."""
        return [release for release in (self.live, self.next) if release]


# One row. Every write begins by updating it, which serializes the writes of all processes.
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
    Column("calibrations", BigInteger, nullable=False),
)
subjects = Table(
    "hfr_subjects",
    metadata,
    _create_key_column("number"),
    Column("id", Text, nullable=False, unique=True),
    Column("folded_id", Text, nullable=False, index=True),  # normalized and case-folded
)
# Rows are only appended or overwritten in place, so SQLite never moves one, which would leave a stale copy.
secrets = Table("hfr_secrets", metadata, _create_key_column("subject"), Column("secret", LargeBinary, nullable=False))
photos = Table(
    "hfr_photos",
    metadata,
    _create_key_column("number"),
    Column("subject", ForeignKey(subjects.c.number, ondelete="CASCADE"), nullable=False),
    Column("sha256", Text, nullable=False, index=True),
    Column("revision", BigInteger, nullable=False, index=True),
    Column("details", LargeBinary, nullable=False),  # encrypted
    UniqueConstraint("subject", "sha256"),
)
files = Table(
    "hfr_files",
    metadata,
    _create_key_column("photo", ForeignKey(photos.c.number, ondelete="CASCADE")),
    Column("content", LargeBinary, nullable=False),  # encrypted
)
templates = Table(
    "hfr_templates",
    metadata,
    _create_key_column("photo", ForeignKey(photos.c.number, ondelete="CASCADE")),
    Column("release", Text, primary_key=True),
    Column("revision", BigInteger, nullable=False),
    Column("vector", LargeBinary, nullable=False),  # encrypted float32
    Index("ix_hfr_templates_release", "release", "revision"),
)
removals = Table(
    "hfr_removals", metadata, _create_key_column("photo"), Column("revision", BigInteger, nullable=False, index=True)
)
# The normalized ids of erased subjects. The audit log holds the same ids, but cannot be searched quickly.
tombstones = Table(
    "hfr_tombstones",
    metadata,
    Column("id", Text, primary_key=True),
    Column("cutoff", Double),  # for an id that was not found: only enrollments that started before this time skip it
)
backups = Table("hfr_backups", metadata, Column("path", LargeBinary, primary_key=True))  # os.fsencode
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
    Column("entry", Text, nullable=False),  # JSON
    Column("hash", Text, nullable=False),
)

_READ_STATE, _WRITE_STATE = state.select(), state.update()


def read_state(connection: Connection) -> GalleryState:
    return GalleryState(*connection.execute(_READ_STATE).one())


def update_state(connection: Connection, **values: object) -> None:
    connection.execute(_WRITE_STATE, values)
