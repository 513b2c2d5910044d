"""Loads, indexes and activates releases. A release is a matcher, its report and its templates; one is live."""

import json
import threading
import time
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from itertools import chain
from typing import Literal

from sqlalchemy import ColumnElement, Connection, exists, func, select

from hfr_core.compute.mappers import Mapper, map_in_threads
from hfr_core.errors import HfrError, format_list
from hfr_core.gallery.database.audit_log import Actor, append_audit_entries, read_audit_entries
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.database.photos import PendingTemplate, read_photo_image, read_photos_by_number, store_templates
from hfr_core.gallery.database.schema import GalleryState, photos, read_state, templates, update_state
from hfr_core.imaging.faces import ImageFailure, prefetch_detector
from hfr_core.matching.calibration import Calibration
from hfr_core.matching.matcher import Matcher, load_matcher
from hfr_core.matching.serialization import MATCHER_FILE, compute_matcher_id
from hfr_core.storage.locations import Location, is_file
from hfr_core.storage.workspace import Workspace

NO_RELEASE_MESSAGE = "No model is live in {}. Use `hfr run MANIFEST` or `hfr promote VERSION`, or set HFR_WORKSPACE."
REFRESH_INTERVAL_SECONDS = 0.5  # between an idle replica's polls for changes
DELETE_BATCH_SIZE = 1000  # templates per transaction; a search's audit entry waits for the current one
TEMPLATE_LOAD_SECONDS = {"sqlite": 20e-6, "postgresql": 50e-6}  # a busy replica's time to load one template


def get_release_directory(workspace: Workspace, release: str) -> Location:
    return workspace.get_shared_location("releases") / release


def require_release_directory(workspace: Workspace, release: str) -> Location:
    """Return the directory of `release`, or raise HfrError if it contains no matcher."""
    if not is_file((directory := get_release_directory(workspace, release)) / MATCHER_FILE):
        raise HfrError(f"The release {release} is not in {directory.parent}. Check HFR_STORE_URL, or restore it.")
    return directory


def read_current_state(database: Database) -> GalleryState:
    with database.begin_read() as connection:
        return read_state(connection)


def get_live_release(database: Database) -> str:
    return read_live_state(database)[0]


def read_live_state(database: Database) -> tuple[str, GalleryState]:
    """Return the live release and the gallery's state from one read, or raise HfrError if no release is live."""
    if (state := read_current_state(database)).live is None:
        raise HfrError(NO_RELEASE_MESSAGE.format(database.workspace.root))
    return state.live, state


def get_previous_release(database: Database) -> str:
    """Return the release that a rollback would activate."""
    if not (earlier_releases := read_current_state(database).earlier):
        raise HfrError("No earlier release is on record. `hfr promote VERSION` makes any registered model live.")
    return earlier_releases[-1]


def was_rolled_back(database: Database, release: str) -> bool:
    """Return whether a rollback has ever replaced `release`."""
    with database.begin_read() as connection:
        return any(entry.details["replaced"] == release for entry in read_audit_entries(connection, action="rollback"))


def load_release(workspace: Workspace, release: str) -> Matcher:
    """Load the matcher of `release` without caching, and verify that its id is `release`."""
    directory = require_release_directory(workspace, release)
    matcher = load_matcher(directory)
    if compute_matcher_id(json.loads((directory / MATCHER_FILE).read_bytes())) != release:
        raise HfrError(f"{directory} does not match the release {release}. Restore the original files.")
    return matcher


_load_release_cached = lru_cache(maxsize=3)(load_release)


@cache
def _get_load_lock(release: str) -> threading.Lock:
    return threading.Lock()


def get_release_matcher(workspace: Workspace, release: str) -> Matcher:
    """Return the cached matcher of `release`. Concurrent callers load it only once."""
    with _get_load_lock(release):
        return _load_release_cached(workspace, release)


def save_release_calibration(database: Database, calibration: Calibration) -> None:
    """Store `calibration` with its release, record it in the audit log, and make the replicas reload it."""
    with database.begin_write(increment_revision=False) as connection:
        append_audit_entries(
            connection, Actor.from_system_user(), "calibrate", calibration.matcher, calibration.model_dump()
        )
        update_state(connection, calibrations=read_state(connection).calibrations + 1)
        calibration.save(get_release_directory(database.workspace, calibration.matcher))


def activate_release(
    database: Database,
    release: str,
    mapper: Mapper = map_in_threads,
    action: Literal["promote", "rollback"] = "promote",
) -> None:
    """Embed the photos that have no template in `release`, then make it live atomically.

    Until then it is the state's `next` release: enrollments also compute its templates, and replicas preload them.
    """
    get_release_matcher(database.workspace, release)  # fail before any write if it cannot be loaded
    with database.begin_write() as connection:
        state = read_state(connection)
        is_live = state.live == release
        earliest_switch_time = time.monotonic() + _estimate_preload_seconds(database, state.last_photo)
        update_state(connection, next=None if is_live else release)
    try:
        while not is_live:
            _index_missing_photos(database, release, mapper)
            time.sleep(max(0, earliest_switch_time - time.monotonic()))
            with database.begin_write() as connection:
                is_live = _try_switch_release(connection, release, action)
    except BaseException:
        with database.begin_write() as connection:
            if read_state(connection).next == release:
                update_state(connection, next=None)
        raise
    _delete_unused_templates(database)


def _estimate_preload_seconds(database: Database, photo_count: int) -> float:
    """Return how long a release must remain `next`, even if it is fully indexed, so that no search has to load it."""
    seconds = photo_count * TEMPLATE_LOAD_SECONDS[database.engine.name]
    return seconds + 2 * REFRESH_INTERVAL_SECONDS if seconds > REFRESH_INTERVAL_SECONDS else 0


def _try_switch_release(connection: Connection, release: str, action: str) -> bool:
    """Make `release` live and return True, or return False if a photo still has no template in it."""
    state = read_state(connection)
    if state.live == release:
        return True
    if state.next != release:
        raise HfrError(f"Release {release} was not activated, as another promotion began meanwhile.")
    count_query = select(func.count())
    template_count = connection.scalar(count_query.where(templates.c.release == release))
    if template_count != connection.scalar(count_query.select_from(photos)):
        return False
    earlier_releases = state.earlier[:-1] if action == "rollback" else [*state.earlier, *filter(None, [state.live])]
    update_state(connection, live=release, next=None, earlier=earlier_releases)
    append_audit_entries(connection, Actor.from_system_user(), action, release, {"replaced": state.live})
    return True


def _index_missing_photos(database: Database, release: str, mapper: Mapper) -> None:
    with database.begin_read() as connection:
        query = select(photos.c.number).where(_has_no_template(release)).order_by(photos.c.number)
        photo_numbers = connection.scalars(query).all()
    batches = mapper(partial(_index_batch, database, release), photo_numbers, "Indexing")
    if failures := list(chain.from_iterable(batches)):
        remedy = "Enrol them again with landmarks, or erase their subjects"
        raise HfrError(
            format_list(f"Release {release} was not activated, as it cannot use these photos. {remedy}", failures)
        )


def _index_batch(database: Database, release: str, photo_numbers: Sequence[int]) -> list[str]:
    """Store the templates of `photo_numbers`, and return a message for each photo that cannot be embedded."""
    with database.begin_read() as connection:
        batch = list(read_photos_by_number(connection, photo_numbers).values())
        images = [read_photo_image(connection, photo) for photo in batch]
    matcher = get_release_matcher(database.workspace, release)
    prefetch_detector(images, matcher.settings.faces, matcher.portrait_views)
    results, failures, pending_templates = matcher.embed_batch("gallery", images), [], []
    with database.begin_write() as connection:
        query = select(photos.c.number, photos.c.revision).where(photos.c.number.in_(photo_numbers))
        revisions = dict(connection.execute(query.where(_has_no_template(release))).all())
        for photo, result in zip(batch, results, strict=True):
            if revisions.get(photo.number) != photo.revision:  # erased, updated or indexed during the embedding
                continue
            if isinstance(result, ImageFailure):
                failures.append(f"{photo.subject}, {photo.details.name}: {result.reason}")
            else:
                pending_templates.append(PendingTemplate(photo.number, photo.secret, release, result))
        store_templates(connection, pending_templates)
    return failures


def _has_no_template(release: str) -> ColumnElement[bool]:
    return ~exists().where(templates.c.photo == photos.c.number, templates.c.release == release)


def _delete_unused_templates(database: Database) -> None:
    """Keep the templates of the live and next releases, and of the previous one, so that a rollback is fast."""
    with database.begin_read() as connection:
        releases = connection.scalars(select(templates.c.release).distinct()).all()
    for release in releases:
        is_in_release = templates.c.release == release
        batch = select(templates.c.photo).where(is_in_release).limit(DELETE_BATCH_SIZE)
        delete_batch = templates.delete().where(is_in_release, templates.c.photo.in_(batch))
        while True:
            with database.begin_write(increment_revision=False) as connection:
                state = read_state(connection)
                if release in (*state.releases, *state.earlier[-1:]) or not connection.execute(delete_batch).rowcount:
                    break
