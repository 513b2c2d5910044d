"""Promotion and rollback, including concurrent enrollments, erasures and searches."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from sqlalchemy import select

from hfr_core import HfrError, open_gallery
from hfr_core.compute.mappers import map_serially
from hfr_core.datasets.manifests import select_photos
from hfr_core.gallery.database.photos import PendingPhoto, PhotoDetails, store_photos
from hfr_core.gallery.database.schema import templates
from hfr_core.gallery.releases import activate_release, get_previous_release, get_release_directory, read_current_state
from hfr_core.imaging.alignment import Landmarks
from tests.support.galleries import (
    activate_matcher,
    assert_matches_brute_force,
    create_gallery,
    enroll_photos,
    read_audit_log,
)


def roll_back_release(gallery):
    activate_release(gallery.database, get_previous_release(gallery.database), action="rollback")


def copy_with_seed(matcher, seed):
    """Return a matcher with a different id and the same scores."""
    return replace(matcher, settings=matcher.settings.model_copy(update={"seed": seed}))


def test_rollback_preserves_later_enrollments_and_erasures(gallery, matcher, second_matcher, fold):
    probes, (erased, _, *retained) = [fold.test[2].image], select_photos(fold.test)
    gallery.search(probes)
    activate_matcher(gallery, second_matcher)
    enroll_photos(gallery, select_photos(fold.train))
    gallery.erase(erased.subject)
    assert_matches_brute_force(gallery.search(probes), second_matcher, probes, retained + select_photos(fold.train))
    roll_back_release(gallery)
    assert_matches_brute_force(gallery.search(probes), matcher, probes, retained + select_photos(fold.train))
    with pytest.raises(HfrError, match="No earlier release"):
        roll_back_release(gallery)
    assert [entry.action for entry in read_audit_log(gallery, "promote", "rollback")] == [
        "promote",
        "promote",
        "rollback",
    ]


def test_rollback_reindexes_release_whose_templates_were_deleted(gallery, matcher, fold):
    later_releases = [copy_with_seed(matcher, seed) for seed in (1, 2)]
    for release in later_releases:
        activate_matcher(gallery, release)
    with gallery.database.begin_read() as connection:
        assert set(connection.scalars(select(templates.c.release))) == {release.id for release in later_releases}
    roll_back_release(gallery)
    roll_back_release(gallery)
    probes = [fold.test[2].image]
    assert_matches_brute_force(gallery.search(probes), matcher, probes, select_photos(fold.test))


def test_promotion_includes_writes_made_during_indexing(gallery, workspace, matcher, second_matcher, fold):
    probes, (erased, _, corrected, *retained) = [fold.test[2].image], select_photos(fold.test)
    corrected = replace(
        corrected, image=replace(corrected.image, landmarks=Landmarks.from_coordinates([70, 80, 125, 80]))
    )
    replica, photos = open_gallery(workspace), [corrected, *retained, fold.train[0]]

    def map_with_concurrent_writes(function, items, label):
        results = map_serially(function, items, label)
        yield next(results)
        replica.searcher.refresh_caches()
        enroll_photos(gallery, [corrected, fold.train[0]])
        gallery.erase(erased.subject)
        assert_matches_brute_force(replica.search(probes), matcher, probes, photos)
        yield from results

    second_matcher.save(get_release_directory(workspace, second_matcher.id))
    activate_release(gallery.database, second_matcher.id, map_with_concurrent_writes)
    assert_matches_brute_force(replica.search(probes), second_matcher, probes, photos)


def test_searches_and_enrollments_succeed_during_promotions(gallery, workspace, matcher, second_matcher, fold):
    probes, new_photos, replica = [fold.test[2].image], select_photos(fold.train), open_gallery(workspace)
    second_matcher.save(get_release_directory(workspace, second_matcher.id))
    exact_scores = {
        (release.id, photo.subject, number % 2): float(template @ release.embed_images(probes, "probe")[0])
        for release in (matcher, second_matcher)
        for number, photo in enumerate(new_photos)
        for template in release.embed_images([photo.image], "gallery")
    }

    def enroll_and_search(start):
        for number in range(start, len(new_photos), 6):
            enroll_photos(gallery, new_photos[number : number + 2])
            answer, subject = replica.search(probes), new_photos[number].subject
            scores = {candidate.subject: candidate.score for candidate in answer.candidates}
            expected = max(exact_scores[answer.release, subject, photo] for photo in (0, 1))
            assert scores[subject] == pytest.approx(expected, rel=1e-3, abs=1e-2)

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(enroll_and_search, start) for start in (0, 2, 4)]
        while not all(client.done() for client in clients):
            for release in (second_matcher, matcher):
                activate_release(gallery.database, release.id)
        assert [client.result() for client in clients] == [None] * 3
    assert_matches_brute_force(replica.search(probes), matcher, probes, select_photos(fold.test) + new_photos)


def test_concurrent_promotion_cancels_earlier_one(gallery, workspace, matcher, second_matcher):
    def map_after_second_promotion(function, items, label):
        activate_matcher(gallery, copy_with_seed(matcher, 1))
        return map_serially(function, items, label)

    second_matcher.save(get_release_directory(workspace, second_matcher.id))
    with pytest.raises(HfrError, match="another promotion"):
        activate_release(gallery.database, second_matcher.id, map_after_second_promotion)
    assert read_current_state(gallery.database).releases == [copy_with_seed(matcher, 1).id]


def test_promotion_fails_on_unusable_photo(yunet, workspace, matcher, fold):
    faces = matcher.settings.faces.model_copy(update={"cropped": True})
    cropped = replace(matcher, settings=matcher.settings.model_copy(update={"faces": faces}))
    ramp = replace(fold.test[0].image, content=b"P5 200 200 255\n" + bytes(range(200)) * 200, landmarks=None)
    gallery = create_gallery(workspace, cropped, fold.test[:1])
    with gallery.database.begin_write() as connection:  # simulates a photo whose face a later release cannot detect
        vector = cropped.embed_images([ramp], "gallery")[0]
        store_photos(
            connection, [PendingPhoto("ramp", "", PhotoDetails(name="ramp"), ramp.content, {cropped.id: vector})]
        )
    with pytest.raises(HfrError, match=r"(?s)was not activated.*no face"):
        activate_matcher(gallery, matcher)
    assert read_current_state(gallery.database).releases == [cropped.id]


def test_matcher_or_template_of_other_release_is_rejected(gallery, workspace, matcher, fold):
    reseeded_matcher = copy_with_seed(matcher, 1)
    shutil.copytree(get_release_directory(workspace, matcher.id), get_release_directory(workspace, reseeded_matcher.id))
    with pytest.raises(HfrError, match="does not match the release"):
        activate_release(gallery.database, reseeded_matcher.id)
    activate_matcher(gallery, reseeded_matcher)
    with gallery.database.begin_write() as connection:
        stale = select(templates.c.vector).where(templates.c.release == matcher.id, templates.c.photo == 1)
        connection.execute(templates.update().where(templates.c.photo == 1).values(vector=connection.scalar(stale)))
    with pytest.raises(HfrError, match="damaged"):
        gallery.search(fold.test[2].image)
