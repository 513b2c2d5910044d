"""Face alignment, detection and synthesis."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from hfr_core import HfrError
from hfr_core.config.schema import FaceSettings
from hfr_core.datasets.manifests import read_manifest
from hfr_core.datasets.synthetic import synthesize_dataset
from hfr_core.imaging.alignment import Landmarks, align_face
from hfr_core.imaging.detection import find_landmarks
from hfr_core.imaging.faces import extract_face
from hfr_core.imaging.sources import ImageSource
from hfr_core.imaging.yunet import detect_faces
from hfr_core.storage.pretrained import YUNET
from tests.support.images import decode_gray, encode_image


def extract_from_array(image, **options):
    return extract_face(ImageSource(Path("face.png"), content=encode_image(image), **options), FaceSettings())


def read_pixels(sample):
    return np.array(Image.open(sample.image.path))


@pytest.mark.parametrize(("scale", "rotation"), [(30, 0), (56, 0.4), (300, -0.3), (80, np.pi)])
def test_alignment_matches_lightcnn_landmark_positions(scale, rotation):
    points = complex(450, 400) + scale * np.exp(1j * rotation) * np.array([-0.5, 0.5, 1j])
    y, x = np.indices((900, 900))
    image = sum(np.exp(-(np.abs(x + 1j * y - point) ** 2) / (scale / 10) ** 2) for point in points)
    crop = align_face(
        image.astype(np.float32), Landmarks.from_coordinates(np.column_stack([points.real, points.imag]).ravel())
    )
    y, x = np.indices(crop.shape)
    for expected in np.array([40 + 40j, 88 + 40j, 64 + 88j]) * 150 / 128:
        neighborhood = crop * (np.abs(x + 1j * y - expected) < 20)
        assert abs(np.sum(neighborhood * (x + 1j * y)) / neighborhood.sum() - expected) < 0.1


def test_alignment_does_not_alias_fine_lines():
    stripes = np.tile(np.float32([0, 0, 1]), (2400, 800))
    assert align_face(stripes, Landmarks.from_coordinates([900, 900, 1500, 900])).std() < 0.05


def test_landmarks_ignore_eye_order_and_infer_mouth():
    assert (
        Landmarks.from_coordinates([60, 40, 20, 40])
        == Landmarks.from_coordinates([20, 40, 60, 40, 40, 80])
        == (20, 40, 60, 40, 40, 80)
    )


def test_out_of_bounds_landmarks_and_blank_face_fail(fold):
    assert (
        "outside"
        in extract_from_array(
            read_pixels(fold.test[0]), landmarks=Landmarks.from_coordinates([300, 40, 360, 40])
        ).reason
    )
    assert "blank" in extract_from_array(np.zeros((99, 99), np.uint8), cropped=True).reason


def test_precropped_image_is_used_unchanged(fold):
    image = read_pixels(fold.test[0])[:150, :150]
    np.testing.assert_allclose(extract_from_array(image, cropped=True).crop, image / 255, atol=1e-6)


@pytest.mark.parametrize("zoom", [0.5, 1, 9])
def test_detection_matches_synthetic_landmarks(yunet, fold, zoom):
    for sample in fold.test[:10]:
        image = cv2.resize(decode_gray(sample.image.read_bytes())[:, 20:], None, fx=zoom, fy=zoom)
        actual = np.array(find_landmarks(image).landmarks) / zoom + [20, 0] * 3
        assert np.abs(actual - sample.image.landmarks).max() < 9


@pytest.mark.parametrize(("degrees", "margin"), [(12, 30), (-30, 30), (90, 0), (180, 0), (255, 30), (0, 900)])
def test_detection_finds_rotated_and_small_faces(yunet, fold, degrees, margin):
    for sample in fold.test[:4]:
        image = decode_gray(sample.image.read_bytes())
        page = np.pad(image, margin, "edge")
        rotation = cv2.getRotationMatrix2D((len(page) / 2, len(page) / 2), degrees, 1)
        expected = cv2.transform(np.reshape(sample.image.landmarks, (1, 3, 2)) + margin, rotation).ravel()
        actual = find_landmarks(cv2.warpAffine(page, rotation, page.shape, borderMode=cv2.BORDER_REPLICATE)).landmarks
        assert np.abs(actual - expected).max() < 9


def test_detection_rejects_zero_or_two_similar_faces(yunet, fold):
    first, second = read_pixels(fold.test[0]), read_pixels(fold.test[5])
    assert "no face was found; crop" in extract_from_array(np.tile(np.arange(200, dtype=np.uint8), (200, 1))).reason
    assert "2 faces of similar size; crop it" in extract_from_array(np.hstack([first, second])).reason
    assert "2 faces" in extract_from_array(np.pad(np.hstack([first, second]), 800, constant_values=255)).reason
    assert "2 faces" in extract_from_array(np.rot90(np.hstack([first, second]))).reason


def test_detection_ignores_small_background_face(yunet, fold):
    background_face = np.pad(cv2.resize(read_pixels(fold.test[5]), (90, 90)), ((0, 110), (0, 0)), "edge")
    actual = find_landmarks(np.hstack([read_pixels(fold.test[0]), background_face]) / np.float32(255)).landmarks
    assert np.abs(np.subtract(actual, fold.test[0].image.landmarks)).max() < 9


@pytest.mark.parametrize(("side", "grid_size"), [(256, 1), (320, 2), (1088, 5)])
def test_detector_matches_opencv(yunet, fold, side, grid_size):
    faces = [cv2.resize(decode_gray(sample.image.read_bytes()), (200, 200)) for sample in fold.train[: grid_size**2]]
    sheet = np.block([faces[row * grid_size :][:grid_size] for row in range(grid_size)])
    view = cv2.convertScaleAbs(cv2.resize(sheet, (side, side)), alpha=255)
    _, expected = cv2.FaceDetectorYN.create(str(YUNET.path), "", (side, side), 0.5).detect(np.dstack([view] * 3))
    actual = [
        [*np.r_[face.center - face.extent / 2, face.extent, face.points].view(float), face.confidence]
        for face in detect_faces(view)
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert detect_faces(view * 0) == []


def test_detector_file_with_wrong_digest_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("HFR_MODELS", str(tmp_path))
    YUNET.path.write_bytes(b"something else")
    with pytest.raises(HfrError, match="SHA-256"):
        YUNET.fetch()


def test_synthesis_does_not_overwrite_foreign_manifest(tmp_path):
    (tmp_path / "manifest.csv").write_text("path,subject,modality\na.png,007,photo\n")
    with pytest.raises(HfrError, match="would be lost"):
        synthesize_dataset(tmp_path, 5, seed=0)
    assert "007" in (tmp_path / "manifest.csv").read_text()


def test_synthesis_is_deterministic_and_labeled(manifest, tmp_path):
    regenerated = read_manifest(synthesize_dataset(tmp_path, 5, seed=1))
    assert [sample.image.read_bytes() for sample in regenerated] == [
        sample.image.read_bytes() for sample in read_manifest(manifest)[:25]
    ]
    assert {sample.modality for sample in regenerated} == {"photo", "sketch", "nir"}
    assert all(
        sample.is_synthetic and "Synthetic" in Image.open(sample.image.path).info["Description"]
        for sample in regenerated
    )
