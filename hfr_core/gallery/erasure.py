"""Erases a subject from the gallery, from every release's index and from the feature store, and reinstates its id."""

import time
from collections.abc import Collection
from pathlib import Path

from sqlalchemy import Connection, exists, select

from hfr_core.cache.erasure_guard import mark_erased
from hfr_core.cache.ownership import OwnerIndex
from hfr_core.cache.store import FeatureStore
from hfr_core.datasets.manifests import normalize_subject_id
from hfr_core.errors import HfrError, NotFoundError, replace_surrogates
from hfr_core.gallery.backup_registry import get_backups, remove_abandoned_copies, search_backups
from hfr_core.gallery.database.audit_log import Actor, append_audit_entries
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.database.encryption import SECRET_BYTES
from hfr_core.gallery.database.photos import read_photos_by_subject
from hfr_core.gallery.database.schema import photos, read_state, removals, secrets, subjects, update_state
from hfr_core.gallery.database.tombstones import add_tombstone, get_tombstones, remove_tombstone
from hfr_core.gallery.subject_references import find_releases_trained_on, is_held_out
from hfr_core.gallery.subjects import create_not_enrolled_error, find_similar_ids, is_storable, is_valid_id
from hfr_core.gallery.tables import GalleryResult

NOT_FOUND_MESSAGE = "Jobs that are already running will not store it, but later ones can."
UNSCRUBBED_MESSAGE = (
    "The subject is erased, but a long transaction keeps its deleted rows on disk. Erase again when that has ended."
)
TRAINED_MODELS_WARNING = (
    "These models were trained on the subject, and keep what they learned until they are replaced: {}."
)
SIMILAR_IDS_WARNING = "These ids differ only in case, and were not erased: {}."
SAME_FILE_WARNING = "These enrolled subjects have an identical file, and were not erased: {}."
SAME_TRAINING_FILE_WARNING = "These training images of other subjects are identical files, and were not erased: {}."
BACKUPS_WARNING = (
    "These backups still hold the subject: {}. Delete them, or erase again with HFR_WORKSPACE set to each."
)
UNREADABLE_BACKUPS_WARNING = (
    "{} backup(s) cannot be read at their recorded paths, such as {}. Any copy may hold the subject."
)
ORPHANS_WARNING = (
    "Stored training images whose subjects were not on record were deleted too; a later run extracts them again."
)
POSTGRESQL_WARNING = (
    "PostgreSQL's write-ahead log, standbys and backups can restore the subject until they are overwritten."
)


class Erasure(GalleryResult):
    subject: str
    photos: int
    training_images: int  # the number of images whose crops or descriptors were in the feature store
    models: list[str]  # the releases that were trained on the subject
    backups: list[str]  # the backups that still contain the subject
    related_subjects: list[str]  # not erased, although the id differs only in case or a file is identical
    gallery_size: int
    warnings: list[str]


class Reinstatement(GalleryResult):
    subject: str


def erase_subject(database: Database, actor: Actor, subject: str) -> Erasure:
    """Erase `subject`, or raise NotFoundError. A second call completes an interrupted erasure.

    The order is: commit the tombstone, write the feature store's erasure marker, search the store. A concurrent job
    therefore skips the subject, or detects the marker, or has its files deleted.
    """
    if not is_storable(subject):
        raise create_not_enrolled_error(subject)
    spellings = {subject, normalize_subject_id(subject)}
    workspace, subject = database.workspace, normalize_subject_id(subject)
    with database.begin_read() as connection:
        spellings.update(_find_spellings(connection, subject))
    store, models = FeatureStore.from_workspace(workspace), find_releases_trained_on(workspace, spellings)
    owner_index, is_referenced = OwnerIndex.load(store, spellings), bool(models) or is_held_out(workspace, spellings)

    with database.begin_write() as connection:
        photo_digests = remove_subject(connection, subject)
        counts = {"photos": len(photo_digests), "training_images": len(owner_index.keys)}
        state, was_erased = read_state(connection), bool(get_tombstones(connection, [subject]))
        if is_found := bool(photo_digests or owner_index.keys or (is_referenced and not was_erased)):
            add_tombstone(connection, subject)
            details = {"subject": subject, **counts, "models": models}
            append_audit_entries(connection, actor, "erase", state.live, details)
        elif not was_erased and is_valid_id(subject):  # a running enrollment may not have reached this id yet
            add_tombstone(connection, subject, cutoff=time.time())
        needs_scrub = connection.scalar(select(exists().where(removals.c.revision > state.scrubbed)))
        digests, backup_paths = owner_index.digests.union(photo_digests), get_backups(connection)
        similar_ids, same_file_ids = find_similar_ids(connection, [subject]), _find_file_owners(connection, digests)

    mark_erased(store, subject)
    owner_index = OwnerIndex.load(store, spellings)
    same_file_images = owner_index.find_other_owners(digests)
    had_orphans = owner_index.delete_images(with_orphans=is_found or was_erased)
    if needs_scrub:
        _scrub_database(database, state.revision)
    for directory in {workspace.root, *(path.parent for path in backup_paths)}:
        remove_abandoned_copies(directory)
    backups = search_backups(backup_paths, subject)

    names_by_warning = {
        TRAINED_MODELS_WARNING: models,
        SIMILAR_IDS_WARNING: list(map(repr, similar_ids)),
        SAME_FILE_WARNING: list(map(repr, same_file_ids)),
        SAME_TRAINING_FILE_WARNING: [f"{image.path} ({image.id!r})" for image in same_file_images],
        BACKUPS_WARNING: _format_paths(backups.containing),
    }
    warnings = [warning.format(", ".join(names)) for warning, names in names_by_warning.items() if names]
    if not is_found:
        messages = [
            str(create_not_enrolled_error(subject)),
            "It was erased before." if was_erased else NOT_FOUND_MESSAGE,
        ]
        if needs_scrub:
            messages.append("An interrupted erasure is now finished.")
        raise NotFoundError(" ".join(messages + warnings))
    if backups.unreadable:
        warnings.append(
            UNREADABLE_BACKUPS_WARNING.format(len(backups.unreadable), _format_paths(backups.unreadable)[-1])
        )
    if had_orphans:
        warnings.append(ORPHANS_WARNING)
    if workspace.gallery_url:
        warnings.append(POSTGRESQL_WARNING)
    return Erasure(
        subject=subject,
        models=models,
        backups=_format_paths(backups.containing),
        related_subjects=sorted({*similar_ids, *same_file_ids, *(image.id for image in same_file_images)}),
        gallery_size=state.gallery_size,
        warnings=warnings,
        **counts,
    )


def reinstate_subject(database: Database, actor: Actor, subject: str) -> Reinstatement:
    """Allow an erased id to be enrolled and trained on again. The erased data is not restored."""
    with database.begin_write(increment_revision=False) as connection:
        if not (is_storable(subject) and remove_tombstone(connection, subject)):
            raise NotFoundError(f"No subject {subject!r} is erased.")
        append_audit_entries(connection, actor, "reinstate", None, {"subject": normalize_subject_id(subject)})
    return Reinstatement(subject=normalize_subject_id(subject))


def remove_subject(connection: Connection, subject: str) -> list[str]:
    """Delete the rows of every stored spelling of `subject`, and return the SHA-256 of each photo."""
    spellings = _find_spellings(connection, subject)
    if subject_photos := read_photos_by_subject(connection, spellings).values():
        state, numbers = read_state(connection), select(subjects.c.number).where(subjects.c.id.in_(spellings))
        connection.execute(secrets.update().where(secrets.c.subject.in_(numbers)), {"secret": bytes(SECRET_BYTES)})
        connection.execute(subjects.delete().where(subjects.c.id.in_(spellings)))  # cascades to photos and templates
        connection.execute(
            removals.insert(), [{"photo": photo.number, "revision": state.revision} for photo in subject_photos]
        )
        update_state(connection, gallery_size=state.gallery_size - len(spellings))
    return [photo.sha256 for photo in subject_photos]


def _find_spellings(connection: Connection, subject: str) -> list[str]:
    """Return the enrolled ids that have the same normalized form as `subject`."""
    normalized_id, similar_ids = normalize_subject_id(subject), find_similar_ids(connection, [subject])
    return [stored_id for stored_id in similar_ids if normalize_subject_id(stored_id) == normalized_id]


def _find_file_owners(connection: Connection, digests: Collection[str]) -> list[str]:
    query = select(subjects.c.id).join(photos).where(photos.c.sha256.in_(digests))
    return sorted(set(connection.scalars(query)))


def _scrub_database(database: Database, revision: int) -> None:
    """Remove the overwritten secrets from disk, and record that this is done up to `revision`."""
    if not database.backend.scrub_secrets():
        raise HfrError(UNSCRUBBED_MESSAGE)
    with database.begin_write(increment_revision=False) as connection:
        update_state(connection, scrubbed=revision)


def _format_paths(paths: list[Path]) -> list[str]:
    return [replace_surrogates(str(path)) for path in paths]
