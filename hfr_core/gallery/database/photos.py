"""Reads and writes the encrypted rows of photos and templates."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel
from pydantic_core import from_json
from sqlalchemy import BindParameter, Connection, bindparam, select

from hfr_core.datasets.manifests import fold_subject_id
from hfr_core.gallery.database.encryption import decrypt_value, encrypt_value, generate_secret
from hfr_core.gallery.database.schema import (
    SelectQuery,
    files,
    photos,
    read_state,
    secrets,
    subjects,
    templates,
    update_state,
)
from hfr_core.imaging.alignment import Landmarks
from hfr_core.imaging.sources import ImageSource

MAX_QUERY_PARAMETERS = 10_000
PhotoKey = tuple[str, str]  # the subject's id and the file's SHA-256

_KEYS: BindParameter[Any] = bindparam("keys", expanding=True)  # bound by `_select_in_batches`
_SELECT_PHOTOS = (
    select(photos.c.number, subjects.c.id, photos.c.sha256, photos.c.revision, photos.c.details)
    .add_columns(secrets.c.secret)
    .join_from(photos, subjects)
    .join(secrets, secrets.c.subject == photos.c.subject)
)
_SELECT_PHOTOS_BY_NUMBER = _SELECT_PHOTOS.where(photos.c.number.in_(_KEYS))
_SELECT_PHOTOS_BY_SUBJECT = _SELECT_PHOTOS.where(subjects.c.id.in_(_KEYS)).order_by(photos.c.number)
SELECT_TEMPLATES = (
    select(templates.c.photo, photos.c.subject, secrets.c.secret, templates.c.vector)
    .join_from(templates, photos)
    .join(secrets, secrets.c.subject == photos.c.subject)
    .where(templates.c.release == bindparam("release"))
)
_SELECT_TEMPLATES_BY_PHOTO = SELECT_TEMPLATES.where(templates.c.photo.in_(_KEYS))


class PhotoDetails(BaseModel, frozen=True):
    """The content of the column `details`. The field names are stored JSON keys."""

    name: str  # the file name
    landmarks: Landmarks | None = None  # supplied at enrollment
    cropped: bool = False
    found: Landmarks | None = None  # detected at enrollment, so that a later release need not run the detector
    approximate: Landmarks | None = None  # like `found`, but unrefined and only for display
    attributes: dict[str, str] = {}

    @property
    def crop_parameters(self) -> tuple[Landmarks | None, bool]:
        return self.landmarks, self.cropped

    def to_image_source(self, content: bytes | None) -> ImageSource:
        return ImageSource(Path(self.name), self.landmarks or self.found, self.cropped, content)


class Photo(NamedTuple):
    number: int
    subject: str
    sha256: str
    revision: int
    details: PhotoDetails
    secret: bytes


class PhotoLabel(NamedTuple):
    """The fields of a photo that a candidate list shows."""

    subject: str
    attributes: dict[str, str]


class PendingPhoto(NamedTuple):
    """A new photo, or an update of a stored one. Non-empty `templates` replace the stored ones of all releases."""

    subject: str
    sha256: str
    details: PhotoDetails
    content: bytes
    templates: Mapping[str, np.ndarray]  # by release

    @property
    def key(self) -> PhotoKey:
        return self.subject, self.sha256


class PendingTemplate(NamedTuple):
    photo: int
    secret: bytes  # of the photo's subject
    release: str
    vector: np.ndarray


def read_photos_by_number(connection: Connection, numbers: Sequence[int]) -> dict[int, Photo]:
    rows = _select_in_batches(connection, _SELECT_PHOTOS_BY_NUMBER, numbers)
    return {row.number: _decrypt_photo(row) for row in rows}


def read_photo_labels(connection: Connection, numbers: Sequence[int]) -> dict[int, PhotoLabel]:
    rows = _select_in_batches(connection, _SELECT_PHOTOS_BY_NUMBER, numbers)
    return {
        number: PhotoLabel(subject, decrypt_attributes(secret, details))
        for number, subject, _, _, details, secret in rows
    }


def read_photos_by_subject(connection: Connection, ids: Collection[str]) -> dict[PhotoKey, Photo]:
    rows = _select_in_batches(connection, _SELECT_PHOTOS_BY_SUBJECT, sorted(ids))
    return {(row.id, row.sha256): _decrypt_photo(row) for row in rows}


def read_photo_image(connection: Connection, photo: Photo) -> ImageSource:
    ciphertext = connection.execute(select(files.c.content).where(files.c.photo == photo.number)).scalar_one()
    return photo.details.to_image_source(decrypt_value(photo.secret, "file", ciphertext))


def decrypt_attributes(secret: bytes, encrypted_details: bytes) -> dict[str, str]:
    """Return only the attributes, which takes half the time of validating a PhotoDetails."""
    return from_json(decrypt_value(secret, "details", encrypted_details))["attributes"]


def decrypt_templates(rows: Sequence[Any], release: str) -> np.ndarray:
    """Return a (row_count, template_length) float32 array from `rows` of SELECT_TEMPLATES."""
    content = b"".join([decrypt_value(secret, release, ciphertext) for _, _, secret, ciphertext in rows])
    return np.frombuffer(content, np.float32).reshape(len(rows), -1)


def score_photos(connection: Connection, release: str, numbers: Sequence[int], probe: np.ndarray) -> dict[int, float]:
    """Return the exact score of the template `probe` for each photo in `numbers` that has a template in `release`.

    The sums are in float64, so that equal templates get equal scores at any position in the batch.
    """
    if not (rows := list(_select_in_batches(connection, _SELECT_TEMPLATES_BY_PHOTO, numbers, release=release))):
        return {}
    scores = np.einsum("ij,j->i", decrypt_templates(rows, release), probe, dtype=np.float64)
    return dict(zip([row[0] for row in rows], scores.astype(np.float32).tolist(), strict=True))


def store_photos(connection: Connection, pending_photos: Sequence[PendingPhoto]) -> None:
    """Insert or update `pending_photos`, whose keys must be distinct."""
    subject_rows = _get_or_create_subjects(connection, [pending.subject for pending in pending_photos])
    stored_photos, state = read_photos_by_subject(connection, subject_rows), read_state(connection)
    photo_rows: list[dict[str, Any]] = []
    file_rows, pending_templates = [], []
    for pending in pending_photos:
        subject_number, secret = subject_rows[pending.subject]
        values = {
            "revision": state.revision,
            "details": encrypt_value(secret, "details", pending.details.model_dump_json().encode()),
        }
        if photo := stored_photos.get(pending.key):
            number = photo.number
            connection.execute(photos.update().where(photos.c.number == number), values)
            if pending.templates:
                connection.execute(templates.delete().where(templates.c.photo == number))
        else:
            number = state.last_photo + len(photo_rows) + 1
            photo_rows.append({"number": number, "subject": subject_number, "sha256": pending.sha256, **values})
            file_rows.append({"photo": number, "content": encrypt_value(secret, "file", pending.content)})
        pending_templates += [
            PendingTemplate(number, secret, release, vector) for release, vector in pending.templates.items()
        ]
    if photo_rows:
        connection.execute(photos.insert(), photo_rows)
        connection.execute(files.insert(), file_rows)
        update_state(connection, last_photo=photo_rows[-1]["number"])
    store_templates(connection, pending_templates)


def store_templates(connection: Connection, pending_templates: Sequence[PendingTemplate]) -> None:
    revision = read_state(connection).revision
    rows = [
        {
            "photo": photo,
            "release": release,
            "revision": revision,
            "vector": encrypt_value(secret, release, vector.tobytes()),
        }
        for photo, secret, release, vector in pending_templates
    ]
    if rows:
        connection.execute(templates.insert(), rows)


def _get_or_create_subjects(connection: Connection, ids: Sequence[str]) -> dict[str, tuple[int, bytes]]:
    """Return the number and the secret of each subject in `ids`, after inserting the new subjects."""
    query = select(subjects.c.id, subjects.c.number, secrets.c.secret)
    query = query.join(secrets, secrets.c.subject == subjects.c.number).where(subjects.c.id.in_(ids))
    subject_rows = {subject: (number, secret) for subject, number, secret in connection.execute(query)}
    if new_ids := [subject for subject in dict.fromkeys(ids) if subject not in subject_rows]:
        state = read_state(connection)
        numbered_ids = list(enumerate(new_ids, state.last_subject + 1))
        new_rows = {subject: (number, generate_secret()) for number, subject in numbered_ids}
        connection.execute(
            subjects.insert(),
            [
                {"number": number, "id": subject, "folded_id": fold_subject_id(subject)}
                for number, subject in numbered_ids
            ],
        )
        connection.execute(
            secrets.insert(), [{"subject": number, "secret": secret} for number, secret in new_rows.values()]
        )
        update_state(
            connection, last_subject=state.last_subject + len(new_ids), gallery_size=state.gallery_size + len(new_ids)
        )
        subject_rows |= new_rows
    return subject_rows


def _select_in_batches(
    connection: Connection, query: SelectQuery, keys: Sequence[Any], **parameters: str
) -> Iterator[Any]:
    """Yield the rows of `query`, binding at most MAX_QUERY_PARAMETERS of `keys` per execution."""
    for batch in batched(keys, MAX_QUERY_PARAMETERS):
        yield from connection.execute(query, {"keys": batch, **parameters}).all()


def _decrypt_photo(row: Any) -> Photo:
    number, subject, sha256, revision, encrypted_details, secret = row
    details = PhotoDetails.model_validate_json(decrypt_value(secret, "details", encrypted_details))
    return Photo(number, subject, sha256, revision, details, secret)
