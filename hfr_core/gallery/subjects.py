"""Validates and resolves subject ids, and reads enrolled subjects. Every view is recorded in the audit log."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

from pydantic import BaseModel
from sqlalchemy import Connection, select

from hfr_core.datasets.manifests import fold_subject_id, normalize_subject_id
from hfr_core.errors import NotFoundError
from hfr_core.gallery.database.audit_log import Actor, append_audit_entries
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.database.photos import Photo, read_photo_image, read_photos_by_number, read_photos_by_subject
from hfr_core.gallery.database.schema import read_state, subjects
from hfr_core.gallery.tables import GalleryResult, Record, flatten_attributes
from hfr_core.imaging.alignment import Landmarks
from hfr_core.imaging.sources import ImageSource

MAX_ID_LENGTH = 500
INVALID_ID_MESSAGE = (
    f"its subject's id must be 1 to {MAX_ID_LENGTH} characters of UTF-8 text, without control characters"
)
PHOTO_COLUMNS = ("subject", "photo", "name", "sha256", "landmarks")
_UNSTORABLE_CHARACTER = re.compile(r"[\x00\ud800-\udfff]")
_CONTROL_CHARACTER = re.compile(r"[\x01-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


class SubjectPhoto(BaseModel):
    photo: int
    name: str
    sha256: str
    landmarks: Landmarks | None
    attributes: dict[str, str]


class Subject(GalleryResult):
    _leading_columns = PHOTO_COLUMNS

    subject: str
    photos: list[SubjectPhoto]

    def _list_records(self) -> list[Record]:
        return [{"subject": self.subject, **flatten_attributes(photo)} for photo in self.photos]


class SubjectPage(GalleryResult):
    _leading_columns = PHOTO_COLUMNS

    subjects: list[Subject]
    gallery_size: int
    next: int | None  # the `after` argument for the next page; None on the last page

    def _list_records(self) -> list[Record]:
        return [record for subject in self.subjects for record in subject._list_records()]

    def _list_notes(self) -> list[str]:
        return [] if self.next is None else [f"More subjects follow. Pass after={self.next} for the next page."]


def is_storable(text: str) -> bool:
    """Return False if `text` contains a NUL or a surrogate, which the databases reject."""
    return not _UNSTORABLE_CHARACTER.search(text)


def is_valid_id(text: str) -> bool:
    has_valid_length = bool(text.strip()) and len(text) <= MAX_ID_LENGTH
    return has_valid_length and is_storable(text) and not _CONTROL_CHARACTER.search(text)


def read_subject_photos(connection: Connection, subject: str) -> list[Photo]:
    """Return the photos of `subject`, or raise NotFoundError if it is not enrolled."""
    if not (photos := read_photos_by_subject(connection, resolve_ids(connection, [subject]).values())):
        raise create_not_enrolled_error(subject)
    return list(photos.values())


def find_similar_ids(connection: Connection, ids: Iterable[str]) -> list[str]:
    """Return the enrolled ids that equal one of `ids` after normalization and case folding, oldest first."""
    folded_ids = {fold_subject_id(subject) for subject in ids if is_storable(subject)}
    query = select(subjects.c.id).where(subjects.c.folded_id.in_(folded_ids)).order_by(subjects.c.number)
    return list(connection.scalars(query))


def resolve_ids(connection: Connection, ids: Collection[str]) -> dict[str, str]:
    """Map each of `ids` that is enrolled to its stored spelling. Format 2 stored ids without normalizing them."""
    stored_ids = find_similar_ids(connection, ids)
    spellings = {normalize_subject_id(stored_id): stored_id for stored_id in reversed(stored_ids)}  # the oldest wins
    spellings |= {stored_id: stored_id for stored_id in stored_ids}  # unless there is an exact match
    return {
        subject: spelling
        for subject in ids
        if (spelling := spellings.get(subject) or spellings.get(normalize_subject_id(subject)))
    }


def create_not_enrolled_error(subject: str) -> NotFoundError:
    return NotFoundError(f"No subject {subject!r} is enrolled.")


def list_subject_page(database: Database, actor: Actor, after: int, limit: int) -> SubjectPage:
    """Return up to `limit` subjects that are numbered above `after`, in order of enrollment."""
    with database.begin_read() as connection:
        query = select(subjects.c.id, subjects.c.number).where(subjects.c.number > after).order_by(subjects.c.number)
        rows = connection.execute(query.limit(limit + 1)).all()
        numbers, gallery_size = dict(rows[:limit]), read_state(connection).gallery_size
        photos = sorted(read_photos_by_subject(connection, numbers).values(), key=lambda photo: numbers[photo.subject])
    _record_view(database, actor, {"subjects": list(numbers)})
    return SubjectPage(
        subjects=[_build_subject(list(group)) for _, group in groupby(photos, lambda photo: photo.subject)],
        gallery_size=gallery_size,
        next=rows[limit - 1].number if rows[limit:] else None,
    )


def read_subject(database: Database, actor: Actor, subject: str) -> Subject:
    with database.begin_read() as connection:
        photos = read_subject_photos(connection, subject)
    _record_view(database, actor, {"subjects": [photos[0].subject]})
    return _build_subject(photos)


def read_enrolled_image(database: Database, actor: Actor, photo_number: int) -> ImageSource:
    with database.begin_read() as connection:
        if not (photo := read_photos_by_number(connection, [photo_number]).get(photo_number)):
            raise NotFoundError(f"There is no photo {photo_number}.")
        image = read_photo_image(connection, photo)
    _record_view(database, actor, {"subjects": [photo.subject], "sha256": photo.sha256})
    return image


def _record_view(database: Database, actor: Actor, details: dict[str, object]) -> None:
    with database.begin_write(increment_revision=False) as connection:
        append_audit_entries(connection, actor, "view", None, details)


def _build_subject(photos: Sequence[Photo]) -> Subject:
    subject_photos = [
        SubjectPhoto(
            photo=photo.number,
            name=photo.details.name,
            sha256=photo.sha256,
            landmarks=photo.details.landmarks or photo.details.found or photo.details.approximate,
            attributes=photo.details.attributes,
        )
        for photo in photos
    ]
    return Subject(subject=photos[0].subject, photos=subject_photos)
