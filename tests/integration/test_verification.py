"""Verification: decisions, withheld decisions and rejected images."""

import json
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image, ImageDraw

from hfr_core import HfrError
from hfr_core.datasets.manifests import read_manifest, select_photos
from hfr_core.datasets.synthetic import synthesize_dataset
from hfr_core.errors import ImageError
from hfr_core.evaluation.metrics import Scores
from hfr_core.evaluation.record import Conditions, EvaluationRecord, load_record
from hfr_core.evaluation.reporting.report import write_report
from hfr_core.evaluation.scoring import EvaluationCase, score_cases
from hfr_core.evaluation.thresholds import compute_calibration
from hfr_core.gallery.releases import get_release_directory, save_release_calibration
from hfr_core.imaging.faces import extract_face
from hfr_core.imaging.pixel_formats import convert_to_uint8
from hfr_core.matching import out_of_distribution
from hfr_core.matching.calibration import CALIBRATION_FILE, load_calibration
from hfr_core.storage.workspace import Workspace
from tests.support.galleries import create_gallery, enroll_photos, read_audit_log
from tests.support.images import encode_image, replace_content

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def unseen_samples(tmp_path_factory):
    """60 subjects that the matcher has not seen: 40 to calibrate on, and 20 from the same distribution."""
    samples = read_manifest(synthesize_dataset(tmp_path_factory.mktemp("unseen_samples"), 60, seed=5))
    return [replace(sample, subject=f"other-{sample.subject}") for sample in samples]


@pytest.fixture(scope="module")
def record(matcher, unseen_samples):
    return EvaluationRecord.from_outcomes(
        score_cases([EvaluationCase("1", matcher, unseen_samples[:200])]), Conditions(), {}
    )


@pytest.fixture
def calibrated_gallery(tmp_path, matcher, unseen_samples, record):
    gallery = create_gallery(Workspace(tmp_path), matcher, select_photos(unseen_samples[200:]))
    save_release_calibration(gallery.database, compute_calibration(record, matcher.id))
    return gallery


def select_modality(samples, modality):
    return [sample for sample in samples if sample.modality == modality]


def draw_text():
    page = Image.new("L", (300, 300), 250)
    ImageDraw.Draw(page).multiline_text((10, 10), "Statement of the witness, taken on the day.\n" * 18, fill=0)
    return encode_image(page)


def draw_paper():
    return encode_image((RNG.normal(235, 4, (200, 200)) - np.linspace(0, 20, 200)).clip(0, 255).astype(np.uint8))


def draw_noise():
    return encode_image(RNG.integers(256, size=(150, 150), dtype=np.uint8))


def test_in_distribution_pairs_get_decision(calibrated_gallery, unseen_samples):
    probes = [sample for sample in unseen_samples[200:] if not sample.is_photo]
    verdicts = [calibrated_gallery.verify(probe.image, subject=probe.subject) for probe in probes]
    decided = [verdict for verdict in verdicts if verdict.match is not None]
    assert len(decided) > 0.85 * len(probes)
    assert all(verdict.match == (verdict.score > verdict.threshold) for verdict in decided)


@pytest.mark.parametrize(
    ("probe", "photo", "cropped", "expected_prefix"),
    [("photo", "photo", False, "the image"), ("sketch", "sketch", False, "each photo"), ("sketch", "photo", True, "")],
)
def test_out_of_distribution_pairs_get_no_decision(
    yunet, calibrated_gallery, unseen_samples, probe, photo, cropped, expected_prefix
):
    pairs = zip(
        select_modality(unseen_samples[200:], probe)[:8], select_modality(unseen_samples[250:], photo), strict=False
    )
    for pair in pairs:
        first, second = (sample.image.path if cropped else sample.image for sample in pair)
        verdict = calibrated_gallery.verify(first, photo=second, cropped=cropped)
        assert (verdict.match, verdict.false_match_rate) == (None, None)
        assert f"{expected_prefix} differs in medium, framing or quality" in verdict.warnings[-1]


@pytest.mark.parametrize("draw", [draw_paper, draw_noise, draw_text])
def test_crop_without_face_is_rejected(yunet, calibrated_gallery, unseen_samples, draw):
    sketch = unseen_samples[202]
    for operation in (
        lambda: calibrated_gallery.verify(draw(), photo=draw(), cropped=True),
        lambda: calibrated_gallery.verify(sketch.image, photo=draw(), cropped=True),
        lambda: calibrated_gallery.search(draw(), cropped=True),
    ):
        with pytest.raises(ImageError, match="does not show one face"):
            operation()
    assert "does not show one face" in calibrated_gallery.enroll("nobody", draw(), cropped=True).rejected[0].reason
    assert (
        calibrated_gallery.verify(replace_content(sketch, draw()).image, subject=sketch.subject).match is None
    )  # landmarks


def test_face_crop_gets_same_decision_as_full_image(calibrated_gallery, unseen_samples, matcher):
    sketch = unseen_samples[202]
    crop = encode_image(convert_to_uint8(extract_face(sketch.image, matcher.settings.faces).crop))
    expected = calibrated_gallery.verify(sketch.image, subject=sketch.subject)
    assert calibrated_gallery.verify(crop, subject=sketch.subject, cropped=True).match is expected.match is not None


def test_appearance_of_cropped_probe_is_computed_once(calibrated_gallery, unseen_samples, matcher, monkeypatch):
    crop = convert_to_uint8(extract_face(unseen_samples[202].image, matcher.settings.faces).crop)
    compute_appearance = Mock(wraps=out_of_distribution.compute_appearance)
    monkeypatch.setattr(out_of_distribution, "compute_appearance", compute_appearance)
    assert not calibrated_gallery.search(crop, cropped=True).out_of_distribution
    assert compute_appearance.call_count == 1


def test_audit_entry_has_threshold_only_with_decision(calibrated_gallery, unseen_samples):
    sketch, base_keys = unseen_samples[202], ["probes", "subject", "photos", "refused", "score", "match"]
    for modality in ("thermal", None):
        calibrated_gallery.verify(sketch.image, subject=sketch.subject, modality=modality)
    undecided, decided = (list(entry.details) for entry in read_audit_log(calibrated_gallery, "verify"))
    assert (undecided, decided) == (base_keys, [*base_keys, "threshold", "false_match_rate", "false_non_match_rate"])


def test_search_warns_of_out_of_distribution_probes(calibrated_gallery, unseen_samples):
    photo, sketch = unseen_samples[200], unseen_samples[202]
    assert not any("differs" in warning for warning in calibrated_gallery.search(sketch.image).warnings)
    (warning,) = [
        text for text in calibrated_gallery.search_each([sketch.image, photo.image]).warnings if "differs" in text
    ]
    assert (photo.image.path.name in warning, sketch.image.path.name in warning) == (True, False)


def test_subject_score_ignores_out_of_distribution_photo(calibrated_gallery, unseen_samples):
    sketch = unseen_samples[202]
    expected = calibrated_gallery.verify(sketch.image, subject=sketch.subject)
    enroll_photos(calibrated_gallery, [sketch])  # it would score far above any photo
    verdict = calibrated_gallery.verify(sketch.image, subject=sketch.subject)
    assert (verdict.score, verdict.false_match_rate) == (pytest.approx(expected.score), expected.false_match_rate)
    assert verdict.warnings[-1].startswith("1 photo(s) are left out")


def test_probe_failing_cohort_check_gets_no_decision(calibrated_gallery, unseen_samples):
    photo, sketch = next(
        (photo, sketch)
        for photo, sketch in zip(unseen_samples[200::5], unseen_samples[202::5], strict=True)
        if calibrated_gallery.verify(sketch.image, photo=photo.image, false_match_rate=0.01).match
    )
    enroll_photos(calibrated_gallery, [replace(photo, subject=f"duplicate-{number}") for number in range(8)])
    verdict = calibrated_gallery.verify(sketch.image, photo=photo.image, false_match_rate=0.01)
    assert (verdict.match, "of 28 enrolled subjects" in verdict.warnings[-1]) == (None, True)


def test_decision_never_exceeds_max_false_match_rate(calibrated_gallery, unseen_samples, record, matcher):
    photo, sketch = unseen_samples[200], unseen_samples[202]
    enroll_photos(
        calibrated_gallery, [replace_content(photo, photo.image.read_bytes() + bytes(size)) for size in range(1, 12)]
    )
    assert (
        calibrated_gallery.verify(sketch.image, subject=sketch.subject, false_match_rate=0.5).false_match_rate == 0.013
    )
    calibration = compute_calibration(record, matcher.id)
    save_release_calibration(
        calibrated_gallery.database, calibration.model_copy(update={"thresholds": calibration.thresholds[:1]})
    )
    for rate in (None, 0.5):
        verdict = calibrated_gallery.verify(sketch.image, subject=sketch.subject, false_match_rate=rate)
        assert (verdict.match, "is 0.13, which is above 0.1" in verdict.warnings[-1]) == (None, True)


def test_rare_modality_stays_within_twice_the_false_match_rate(record):
    subjects, modalities = np.arange(300).astype(str), np.repeat(["sketch", "thermal"], [285, 15])
    values = RNG.normal(size=(300, 300)) + 2 * (modalities == "thermal")[:, None]
    scores = Scores(values, subjects, np.sort(subjects), np.zeros(300, bool), modalities=modalities)
    for threshold in compute_calibration(
        record.model_copy(update={"scores": [scores]}), record.folds[0].matcher
    ).thresholds:
        impostors = values[285:][subjects[285:, None] != scores.gallery]
        assert np.mean(impostors > threshold.score) <= 2 * threshold.false_match_rate


def test_stored_report_gives_same_calibration(record, matcher, tmp_path):
    write_report(tmp_path / "report", record)
    for name, source in (("direct", record), ("stored", load_record(tmp_path / "report"))):
        compute_calibration(source, matcher.id).save(tmp_path / name)
    assert (tmp_path / "stored" / CALIBRATION_FILE).read_bytes() == (
        tmp_path / "direct" / CALIBRATION_FILE
    ).read_bytes()
    assert load_calibration(tmp_path / "stored", matcher.id).usable_rates == {0.01, 0.001}


@pytest.mark.parametrize(
    "edit",
    [
        lambda document: document["thresholds"][0].update(score=-1e9),
        lambda document: document.pop("checksum"),
        lambda document: document.update(format=1, checksum=None),
    ],
)
def test_edited_calibration_is_rejected(calibrated_gallery, unseen_samples, matcher, edit):
    path = get_release_directory(calibrated_gallery.database.workspace, matcher.id) / CALIBRATION_FILE
    edit(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))
    with pytest.raises(HfrError, match="damaged or edited"):
        calibrated_gallery.verify(unseen_samples[202].image, subject=unseen_samples[202].subject)
    for answer in (calibrated_gallery.search(unseen_samples[202].image), calibrated_gallery.status()):
        assert "damaged or edited" in answer.warnings[-1]
