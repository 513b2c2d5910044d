"""Enrollment, search, filters and verification, on SQLite and on PostgreSQL."""

import stat
from dataclasses import replace

import numpy as np
import pytest

from hfr_core import HfrError, open_gallery
from hfr_core.datasets.manifests import read_manifest, select_photos
from hfr_core.evaluation.record import Conditions, EvaluationRecord
from hfr_core.evaluation.scoring import EvaluationCase, score_cases
from hfr_core.evaluation.thresholds import compute_calibration
from hfr_core.gallery.database.schema import update_state
from hfr_core.gallery.releases import get_release_directory, read_current_state
from hfr_core.imaging.alignment import Landmarks
from hfr_core.matching.matcher import SYNTHETIC_WARNING
from hfr_core.storage.hashing import compute_sha256
from hfr_core.storage.workspace import Workspace
from tests.support.commands import HfrCommand
from tests.support.galleries import (
    assert_matches_brute_force,
    enroll_photos,
    list_candidate_ids,
    read_audit_log,
)
from tests.support.images import format_landmarks, replace_with_blank
from tests.support.processes import wait_until


def test_replica_sees_each_change_in_next_search(gallery, workspace, matcher, fold):
    replica, probes = open_gallery(workspace), [sample.image for sample in fold.test[2:4]]
    assert_matches_brute_force(replica.search(probes), matcher, probes, select_photos(fold.test))
    enroll_photos(gallery, select_photos(fold.train))
    all_photos = select_photos(fold.test + fold.train)
    assert_matches_brute_force(replica.search(probes), matcher, probes, all_photos)
    gallery.erase(all_photos[0].subject)
    answer = replica.search(probes)
    assert_matches_brute_force(answer, matcher, probes, all_photos[2:])
    assert (answer.gallery_size, answer.warnings) == (29, [SYNTHETIC_WARNING])


def test_enrollment_is_idempotent_applies_corrections_and_lists_rejections(gallery, fold, matcher):
    first, *other_photos = select_photos(fold.test)
    probes = [fold.test[2].image]
    gallery.search(probes)
    corrected = replace(first, image=replace(first.image, landmarks=Landmarks.from_coordinates([70, 80, 125, 80])))
    new, invalid_id = fold.train[1], replace(fold.train[5], subject="a\x00b")
    result = enroll_photos(
        gallery, [corrected, new, replace(new), *other_photos, replace_with_blank(fold.train[0]), invalid_id]
    )
    assert (result.enrolled, result.already_enrolled, result.gallery_size) == (2, 24, 13)
    assert [(image.row, image.reason[:11]) for image in result.rejected] == [(2, "it is blank"), (7, "its subject")]
    assert_matches_brute_force(gallery.search(probes), matcher, probes, [corrected, new, *other_photos])
    entry_count = len(read_audit_log(gallery))
    assert enroll_photos(gallery, other_photos).enrolled == 0
    assert len(read_audit_log(gallery)) == entry_count


def test_reenrollment_keeps_landmarks_and_updates_cropped_flag(yunet, gallery, fold):
    def enroll_and_score(sample, cropped):
        gallery.enroll(sample.subject, sample.image.path, cropped=cropped)
        candidates = gallery.search(fold.test[2].image).candidates
        return next(candidate.score for candidate in candidates if candidate.subject == sample.subject)

    with_landmarks = enroll_and_score(fold.test[0], cropped=False)
    assert enroll_and_score(fold.test[0], cropped=True) == pytest.approx(with_landmarks)
    as_crop, detected = enroll_and_score(fold.train[0], cropped=True), enroll_and_score(fold.train[0], cropped=False)
    assert as_crop != pytest.approx(detected)
    assert enroll_and_score(fold.train[0], cropped=True) == pytest.approx(as_crop)


def test_killed_enrollment_keeps_committed_batches_and_resumes(gallery, workspace, fold, tmp_path):
    photo, rows = fold.train[0], [f"path,subject,modality,{','.join(Landmarks._fields)}"]
    for number in range(400):
        (tmp_path / f"{number}.png").symlink_to(photo.image.path)
        rows.append(f"{number}.png,{number:03},photo,{format_landmarks(photo)}")
    (tmp_path / "many.csv").write_text("\n".join(rows))
    with HfrCommand(workspace.root, HFR_GALLERY_URL=workspace.gallery_url or "").start(
        "enroll", tmp_path / "many.csv"
    ) as hfr:
        wait_until(lambda: read_current_state(gallery.database).gallery_size > 12)
        committed_count = read_current_state(gallery.database).gallery_size - 12
        hfr.kill()
    result = enroll_photos(gallery, read_manifest(tmp_path / "many.csv"))
    assert committed_count <= result.already_enrolled < 400
    assert (result.enrolled + result.already_enrolled, result.gallery_size) == (400, 412)
    assert sum(len(entry.details["photos"]) for entry in read_audit_log(gallery, "enroll")) == 424
    assert list_candidate_ids(gallery.search(photo.image, 3)) == ["000", "001", "002"]  # ties are ordered by id


def test_batch_search_equals_single_searches_and_keeps_rejected_row(gallery, fold):
    images = [sample.image for sample in fold.test if not sample.is_photo][:18]
    batch = gallery.search_each([*images, replace_with_blank(fold.test[2]).image], 4, modality="Thermal")
    for image, result in zip(images, batch.results, strict=False):
        single_answer = gallery.search([image], 4)
        assert (list_candidate_ids(result), result.probes) == (
            list_candidate_ids(single_answer),
            [compute_sha256(image.read_bytes())],
        )
    assert (batch.results[-1].candidates, "blank" in batch.results[-1].rejected) == ([], True)
    assert "was not trained on the modality 'Thermal', only on nir, sketch" in batch.warnings[1]
    assert gallery.search(images[0], modality=" Sketch").warnings == [SYNTHETIC_WARNING]


def test_filters_apply_before_top_k_and_keep_unknown_values(gallery, fold):
    probe, photos = fold.test[2].image, {sample.subject: sample for sample in select_photos(fold.test)}
    order = list_candidate_ids(gallery.search(probe))
    attribute_values = [
        ("Male", "41"),
        ("male", "25"),
        ("female", "30-45"),
        ("unknown", "50"),
        ("", "adult"),
        ("FEMALE", "19,5"),
    ]
    for subject, (sex, age) in zip(order, attribute_values, strict=False):
        gallery.enroll(subject, photos[subject].image, {"Sex": sex, "age": age})

    def search_with_filters(*filters):
        answer = gallery.search(probe, 3, filters=filters)
        return [order.index(subject) for subject in list_candidate_ids(answer)], answer.excluded

    assert search_with_filters("sex=female") == ([2, 3, 4], 2)
    assert search_with_filters("sex=female", "SEX=male") == ([0, 1, 2], 0)
    assert search_with_filters("age=20..35") == search_with_filters("age=20-35") == ([1, 2, 4], 3)
    assert search_with_filters("age=..20", "sex=female") == ([4, 5, 6], 4)
    assert search_with_filters("age=41.0") == ([0, 2, 4], 3)
    gallery.enroll(order[0], fold.train[0].image, {"sex": "female"})  # one matching photo is sufficient
    gallery.enroll(order[1], photos[order[1]].image, {"sex": ""})
    assert search_with_filters("sex=female")[1] == 0
    mistyped = gallery.search(probe.read_bytes(), filters=["sex=femal", "sex=male"])
    assert mistyped.warnings[-1] == "No subject is known to fit sex=femal. Its values: female, male."
    gallery.enroll(order[4], photos[order[4]].image, {"age": 60})
    assert gallery.search(probe, filters=["synthetic=no"]).candidates == []
    for text, cause in {
        "hair=red": "attributes: age, sex",
        "sex": "NAME=VALUE",
        "age=9..1": "low",
        "age=>9": "LOW",
    }.items():
        with pytest.raises(HfrError, match=cause):
            search_with_filters(text)


def test_pagination_lists_each_subject_once(gallery, fold):
    first = gallery.subjects(limit=7)
    second = gallery.subjects(first.next, limit=5)
    ids = [subject.subject for subject in first.subjects + second.subjects]
    assert sorted(ids) == sorted({sample.subject for sample in fold.test})
    assert (second.next, first.subjects[3]) == (None, gallery.subject(first.subjects[3].subject))


def test_verify_decides_only_at_calibrated_threshold(gallery, workspace, matcher, fold):
    probes = [sample for sample in fold.test if not sample.is_photo]
    undecided = gallery.verify(probes[0].image, subject=probes[0].subject)
    assert (undecided.match, undecided.threshold, "no decision" in undecided.warnings[-1]) == (None, None, True)

    record = EvaluationRecord.from_outcomes(score_cases([EvaluationCase("1", matcher, fold.test)]), Conditions(), {})
    compute_calibration(record, matcher.id).save(get_release_directory(workspace, matcher.id))
    (scores,) = record.scores
    impostors = np.where(scores.probes[:, None] != scores.gallery, scores.values, -np.inf)
    for rank, is_match in ((1, True), (3, True), (5, False)):  # 1% of 396 pairs allows three false matches
        probe, subject = np.unravel_index(np.argsort(-impostors, axis=None)[rank - 1], impostors.shape)
        verdict = gallery.verify(probes[probe].image, subject=str(scores.gallery[subject]))
        assert (verdict.match, verdict.false_match_rate) == (is_match, 0.02)  # for two photos
        assert verdict.threshold == np.sort(impostors, axis=None)[-4]
    assert verdict.false_non_match_rate == np.mean(scores.genuine <= verdict.threshold)

    pair = {"image": probes[0].image, "photo": fold.test[0].image}
    assert gallery.verify(**pair).false_match_rate == 0.01
    assert gallery.verify(**pair, modality="thermal").match is None
    with pytest.raises(HfrError, match=r"lowest false-match rate .* is 0\.01"):
        gallery.verify(**pair, false_match_rate=0.001)
    with pytest.raises(HfrError, match="must be an undistorted test"):
        compute_calibration(record, "another")


def test_workspace_is_private_and_newer_format_is_rejected(gallery, workspace):
    workspace.ensure_directory("releases").chmod(0o755)
    with gallery.database.begin_write() as connection:
        update_state(connection, format=99)
    for operation in (lambda: open_gallery(workspace), lambda: gallery.erase("anyone")):
        with pytest.raises(HfrError, match="upgrade"):
            operation()
    paths = [workspace.root, *workspace.root.iterdir(), *workspace.root.glob("gallery/gallery.db*")]
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths} == {0}


@pytest.mark.parametrize(
    ("url", "cause"),
    [("mysql://a:sesame@b/c", "must look like"), ("postgres://a:sesame@/c?host=/absent", "'c' on PostgreSQL cannot")],
)
def test_invalid_url_error_omits_password(url, cause, tmp_path):
    with pytest.raises(HfrError, match=cause) as raised:
        open_gallery(Workspace(tmp_path, url))
    assert "sesame" not in str(raised.value)
