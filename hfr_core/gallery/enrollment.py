"""Enrolls photos: embeds them without intermediate storage, and writes each batch in one transaction."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from itertools import chain
from typing import NamedTuple

from sqlalchemy import Connection

from hfr_core.compute.mappers import Mapper, map_in_threads
from hfr_core.datasets.manifests import FailedImage, Sample, list_failed_images, normalize_subject_id
from hfr_core.errors import HfrError, ImageError, replace_surrogates
from hfr_core.gallery.database.audit_log import Actor, append_audit_entries
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.database.photos import (
    PendingPhoto,
    Photo,
    PhotoDetails,
    PhotoKey,
    read_photos_by_subject,
    store_photos,
)
from hfr_core.gallery.database.schema import read_state
from hfr_core.gallery.database.tombstones import get_tombstones
from hfr_core.gallery.releases import get_live_release, get_release_matcher, read_current_state
from hfr_core.gallery.screening import Embedding, embed_screened, get_reference
from hfr_core.gallery.subjects import INVALID_ID_MESSAGE, is_valid_id, resolve_ids
from hfr_core.gallery.tables import GalleryResult, Record
from hfr_core.imaging.faces import ImageFailure, prefetch_detector
from hfr_core.storage.hashing import compute_sha256
from hfr_core.storage.workspace import Workspace

ERASED_MESSAGE = "its subject was erased, and is skipped until `hfr reinstate`"
MAX_DISPLAYED_REJECTIONS = 20

_PhotoUpdates = dict[PhotoKey, PendingPhoto | ImageFailure]


class Rejection(FailedImage, frozen=True):  # the name of FailedImage in the OpenAPI document
    pass


class Enrolment(GalleryResult):
    release: str
    enrolled: int
    already_enrolled: int
    rejected: list[Rejection]
    gallery_size: int

    def _list_records(self) -> list[Record]:
        return [dict(self) | {"rejected": len(self.rejected)}]

    def _list_notes(self) -> list[str]:
        notes = [f"Rejected {image.path}: {image.reason}" for image in self.rejected[:MAX_DISPLAYED_REJECTIONS]]
        if len(self.rejected) > len(notes):
            notes.append(f"`rejected` lists all {len(self.rejected):,} rejected images.")
        return notes


class _Outcome(Enum):
    ENROLLED = auto()
    ALREADY_ENROLLED = auto()


class _Snapshot(NamedTuple):
    """The database state on which the updates of a batch depend."""

    releases: list[str]  # each needs a template of every photo
    stored_photos: dict[PhotoKey, Photo]  # the batch's photos that are already enrolled
    erased_ids: set[str]  # the batch's subjects that are erased


def enroll_samples(
    database: Database, actor: Actor, samples: Sequence[Sample], mapper: Mapper = map_in_threads
) -> Enrolment:
    """Copy the `samples` that have a usable face into the gallery, and list the others as rejected.

    A photo that is enrolled again for the same subject keeps its landmarks and attributes, unless new ones are given.
    """
    if not samples:
        raise HfrError("There are no photos to enrol. In a manifest, they have the modality `photo` or `vis`.")
    matcher = get_release_matcher(database.workspace, get_live_release(database))
    prefetch_detector((sample.image for sample in samples), matcher.settings.faces, matcher.portrait_views)
    outcomes = list(chain.from_iterable(mapper(partial(_enroll_batch, database, actor), samples, "Enrolling")))
    counts, state = Counter(outcomes), read_current_state(database)
    failures = {
        sample: outcome.reason
        for sample, outcome in zip(samples, outcomes, strict=True)
        if isinstance(outcome, ImageFailure)
    }
    return Enrolment(
        release=state.live,
        enrolled=counts[_Outcome.ENROLLED],
        already_enrolled=counts[_Outcome.ALREADY_ENROLLED],
        rejected=[Rejection(**dict(image)) for image in list_failed_images(failures)],
        gallery_size=state.gallery_size,
    )


def _enroll_batch(database: Database, actor: Actor, samples: Sequence[Sample]) -> list[_Outcome | ImageFailure]:
    """Enroll with optimistic concurrency: embed without a lock, and retry if the snapshot changed meanwhile."""
    with database.begin_read() as connection:
        spellings = resolve_ids(connection, {sample.subject for sample in samples})
        calibration_count = read_state(connection).calibrations
    started_at = min(sample.listed_at for sample in samples)
    loaded = [_load_photo(replace(sample, subject=spellings.get(sample.subject, sample.subject))) for sample in samples]
    photos = [photo for photo in loaded if isinstance(photo, PendingPhoto)]
    while True:
        with database.begin_read() as connection:
            snapshot = _read_snapshot(connection, photos, started_at)
        updates = _merge_details(photos, snapshot.stored_photos)
        for photo in photos:
            if normalize_subject_id(photo.subject) in snapshot.erased_ids:
                updates[photo.key] = ImageFailure(ERASED_MESSAGE)
        for release in snapshot.releases:
            updates |= _embed_updates(updates, snapshot.stored_photos, database.workspace, release, calibration_count)
        changed_photos = [
            photo
            for key, photo in updates.items()
            if isinstance(photo, PendingPhoto)
            and (photo.templates or photo.details != snapshot.stored_photos[key].details)
        ]
        if not changed_photos:
            break
        with database.begin_write() as connection:
            if _read_snapshot(connection, photos, started_at) == snapshot:
                store_photos(connection, changed_photos)
                details = {"photos": [{"subject": photo.subject, "sha256": photo.sha256} for photo in changed_photos]}
                append_audit_entries(connection, actor, "enroll", snapshot.releases[0], details)
                break
    return _list_outcomes([updates[photo.key] if isinstance(photo, PendingPhoto) else photo for photo in loaded])


def _list_outcomes(updates: Sequence[PendingPhoto | ImageFailure]) -> list[_Outcome | ImageFailure]:
    """Count a photo as enrolled if it got new templates, and only once if several samples are the same file."""
    outcomes: list[_Outcome | ImageFailure] = []
    counted_keys: set[PhotoKey] = set()
    for update in updates:
        if isinstance(update, ImageFailure):
            outcomes.append(update)
        elif update.templates and update.key not in counted_keys:
            counted_keys.add(update.key)
            outcomes.append(_Outcome.ENROLLED)
        else:
            outcomes.append(_Outcome.ALREADY_ENROLLED)
    return outcomes


def _load_photo(sample: Sample) -> PendingPhoto | ImageFailure:
    if not is_valid_id(sample.subject):
        return ImageFailure(INVALID_ID_MESSAGE)
    try:
        content = sample.image.read_bytes()
    except ImageError as error:
        return ImageFailure(str(error))
    details = PhotoDetails(
        name=replace_surrogates(sample.image.path.name),
        landmarks=sample.image.landmarks,
        cropped=sample.image.cropped,
        attributes=sample.attributes,
    )
    return PendingPhoto(sample.subject, compute_sha256(content), details, content, {})


def _read_snapshot(connection: Connection, photos: Sequence[PendingPhoto], started_at: float) -> _Snapshot:
    ids = {photo.subject for photo in photos}
    subject_photos = read_photos_by_subject(connection, ids)
    return _Snapshot(
        read_state(connection).releases,
        {photo.key: subject_photos[photo.key] for photo in photos if photo.key in subject_photos},
        get_tombstones(connection, set(map(normalize_subject_id, ids)), started_at),
    )


def _merge_details(photos: Sequence[PendingPhoto], stored_photos: Mapping[PhotoKey, Photo]) -> _PhotoUpdates:
    """Merge the details of `photos`, in order, into the stored details. An empty value deletes an attribute."""
    merged = {key: photo.details for key, photo in stored_photos.items()}
    for photo in photos:
        new, previous = photo.details, merged.get(photo.key, photo.details)
        attributes = {name: value for name, value in (previous.attributes | new.attributes).items() if value}
        changes = {"landmarks": new.landmarks or previous.landmarks, "cropped": new.cropped, "attributes": attributes}
        merged[photo.key] = previous.model_copy(
            update=changes | ({"found": None, "approximate": None} if new.cropped else {})
        )
    return {photo.key: photo._replace(details=merged[photo.key]) for photo in photos}


def _embed_updates(
    updates: _PhotoUpdates,
    stored_photos: Mapping[PhotoKey, Photo],
    workspace: Workspace,
    release: str,
    calibration_count: int,
) -> _PhotoUpdates:
    """Return the `updates` that are new or have new crop parameters, each with its template in `release` added."""
    photos = [
        photo
        for key, photo in updates.items()
        if isinstance(photo, PendingPhoto)
        and (key not in stored_photos or photo.details.crop_parameters != stored_photos[key].details.crop_parameters)
    ]
    matcher = get_release_matcher(workspace, release)
    images = [photo.details.to_image_source(photo.content) for photo in photos]
    has_crops = any(image.is_precropped(matcher.settings.faces) for image in images)
    reference = get_reference(workspace, release, calibration_count) if has_crops else None
    approximate = matcher.uses_only_five_points
    results = embed_screened(matcher, reference, "gallery", images, approximate)
    pairs = zip(photos, results, strict=True)
    return {photo.key: _add_template(photo, release, result, approximate) for photo, result in pairs}


def _add_template(
    photo: PendingPhoto, release: str, result: Embedding | ImageFailure, approximate: bool
) -> PendingPhoto | ImageFailure:
    if isinstance(result, ImageFailure):
        # The live release is embedded first, so a photo that has a template failed in the next release.
        prefix = f"for release {release}, which is being promoted, " if photo.templates else ""
        return ImageFailure(prefix + result.reason)
    detected = None if photo.details.landmarks else result.face.landmarks
    details = photo.details.model_copy(update={"approximate" if approximate else "found": detected})
    return photo._replace(details=details, templates={**photo.templates, release: result.template})
