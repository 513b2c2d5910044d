"""ArcFace's portrait: its geometry, its landmarks, and the `onnx` feature against OpenCV's face recognizer."""

import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from hfr_core import load_matcher
from hfr_core.cache.store import FeatureStore
from hfr_core.config.overrides import load_settings
from hfr_core.config.schema import ARCFACE_PORTRAIT, DEFAULT_PORTRAIT, FaceSettings, Settings
from hfr_core.features.extraction import extract_features
from hfr_core.gallery.database.photos import SELECT_TEMPLATES, decrypt_templates
from hfr_core.gallery.releases import activate_release, get_release_directory
from hfr_core.imaging.alignment import Landmarks
from hfr_core.imaging.arcface import align_arcface, reduce_to_three_points
from hfr_core.imaging.decoding import ImageDecoder
from hfr_core.imaging.detection import detection_counts
from hfr_core.imaging.faces import Face, detect_landmarks, extract_face
from hfr_core.imaging.sources import ImageSource, to_image_source
from hfr_core.matching.matcher import Matcher
from hfr_core.storage.hashing import compute_content_hash
from hfr_core.storage.workspace import Workspace
from tests.support.galleries import create_gallery

SFACE_FILE = "face_recognition_sface_2021dec.onnx"
SFACE_SETTINGS = {"file": SFACE_FILE, "mean": 0, "scale": 1}


@pytest.fixture(scope="module")
def recognizer(pretrained_models):
    return cv2.FaceRecognizerSF.create(str(pretrained_models / SFACE_FILE), "")


@pytest.fixture(scope="module")
def onnx_matcher(pretrained_models, yunet, fold, store):
    settings = load_settings("onnx", overrides=SFACE_SETTINGS)
    return Matcher.fit(settings, extract_features(select_pairs(fold), settings, store))


@pytest.fixture
def photo(yunet, fold):
    return ImageSource(fold.test[0].image.path)


def select_pairs(fold):
    """Return one photo and one probe image of each of two subjects."""
    pairs = {(sample.subject, sample.is_photo): sample for sample in fold.train}
    return [pairs[key] for key in sorted(pairs)[:4]]


def align_with_opencv(recognizer, image, points):
    return recognizer.alignCrop(image, np.r_[np.zeros(4), points.view(float), 1].astype(np.float32))


def extract_portrait(image, **options):
    return extract_face(image, FaceSettings(), ARCFACE_PORTRAIT, **options).portraits[ARCFACE_PORTRAIT]


def draw_markers(landmarks, side):
    """Return a black image with a blob at each of the three landmarks, each in its own channel."""
    y, x = np.indices((side, side))
    blobs = [255 * np.exp(-(abs(x + 1j * y - point) ** 2) / 8) for point in landmarks.points]
    return np.dstack(blobs).round().astype(np.uint8)


def assert_markers_at_template(portrait, tolerance=0.3):
    y, x = np.indices((128, 128)) - 8
    centroids = [np.average(x + 1j * y, weights=plane) for plane in portrait.transpose(2, 0, 1)]
    np.testing.assert_allclose(centroids, [38.29 + 51.70j, 73.53 + 51.50j, 56.14 + 92.28j], atol=tolerance)


def test_five_point_crop_matches_opencv(recognizer):
    random = np.random.default_rng(0)
    image = cv2.resize(random.integers(0, 256, (30, 30, 3), np.uint8), (240, 240), interpolation=cv2.INTER_CUBIC)
    points = 120 + 120j + np.array([-15 - 20j, 12 - 12j, 9 + 3j, -18 + 12j, 3 + 19j])  # tilted and in profile
    portrait = align_arcface(image, points)
    np.testing.assert_allclose(portrait[8:-8, 8:-8], align_with_opencv(recognizer, image, points), atol=2)


def test_landmarks_without_a_detection_are_fitted_to_the_template(yunet):
    points = 40 + 5j + (1.2 + 0.3j) * np.array([38.29 + 51.70j, 73.53 + 51.50j, 56.14 + 92.28j])
    landmarks = Landmarks(*points.view(float))
    assert_markers_at_template(
        extract_portrait(replace(to_image_source(draw_markers(landmarks, 200)), landmarks=landmarks))
    )


def test_faces_without_an_original_image_have_an_arcface_portrait():
    half_distance = 48 * (73.53 - 38.29) / (92.28 - 51.60) / 2  # ArcFace's proportions in LightCNN's crop
    crop = draw_markers(Landmarks(64 - half_distance, 40, 64 + half_distance, 40, 64, 88), 128)
    portraits = [
        Face.from_crop(crop).portraits[ARCFACE_PORTRAIT],
        Face.from_portrait(np.pad(crop, [(8, 8), (8, 8), (0, 0)])).portraits[ARCFACE_PORTRAIT],
        extract_portrait(replace(to_image_source(crop), cropped=True)),
    ]
    for portrait in portraits:
        assert_markers_at_template(portrait, 1.3)  # the fixed similarity assumes a typical, wider eye distance


def test_detected_landmarks_reproduce_the_portrait_when_given(photo):
    """The page sends them with a search, and the gallery stores them for later releases."""
    face = extract_face(photo, FaceSettings(), ARCFACE_PORTRAIT)
    landmarks = Landmarks.parse(",".join(map(str, face.landmarks)))
    np.testing.assert_array_equal(
        extract_portrait(replace(photo, landmarks=landmarks)), face.portraits[ARCFACE_PORTRAIT]
    )


@pytest.mark.parametrize(("shift", "point_count"), [(3, 5), (30, 3)])
def test_given_landmarks_take_precedence_over_the_detection(photo, shift, point_count):
    decoder = ImageDecoder(photo.read_bytes())
    detected = detect_landmarks(decoder)
    points, marks = detected.points + shift, np.array(detected.landmarks.points) + shift
    expected = align_arcface(decoder.decode().gray * 255, points if point_count == 5 else marks)
    actual = extract_portrait(replace(photo, landmarks=Landmarks(*marks.view(float))))
    np.testing.assert_allclose(actual.mean(axis=2), expected, atol=1.5)


@pytest.mark.parametrize("degrees", [0, 30, 90, 180])
def test_portrait_is_upright_and_equal_with_approximate_landmarks(real_data, degrees):
    image = cv2.imread(str(real_data / "london/neutral_front/001_03.jpg"))
    rotated = to_image_source(cv2.warpAffine(image, cv2.getRotationMatrix2D((160, 160), degrees, 1), (320, 320)))
    portrait = extract_portrait(rotated)
    np.testing.assert_array_equal(extract_portrait(rotated, approximate=True), portrait)
    assert np.corrcoef(portrait.ravel(), extract_portrait(to_image_source(image)).ravel())[0, 1] > 0.85


def test_points_of_an_upright_profile_are_not_tilted(real_data):
    content = (real_data / "london-views/profile/001_neutral_left_profile.jpg").read_bytes()
    left, right, mouth = reduce_to_three_points(detect_landmarks(ImageDecoder(content)).points)
    assert np.angle(mouth - (left + right) / 2, deg=True) == pytest.approx(90, abs=5)


def test_enrolled_templates_equal_those_of_a_later_promotion(onnx_matcher, matcher, fold, photo, tmp_path):
    """The landmarks that one release stores at enrollment do not change the templates of another."""
    samples = [replace(fold.test[0], image=photo)]
    for first, second in [(onnx_matcher, matcher), (matcher, onnx_matcher)]:
        gallery = create_gallery(Workspace(tmp_path / first.id), first, samples)
        second.save(get_release_directory(gallery.database.workspace, second.id))
        activate_release(gallery.database, second.id)
        with gallery.database.begin_read() as connection:
            rows = connection.execute(SELECT_TEMPLATES, {"release": second.id}).all()
        np.testing.assert_array_equal(decrypt_templates(rows, second.id), second.embed_images(photo, "gallery"))
        assert gallery.subject(samples[0].subject).photos[0].landmarks
        gallery.database.close()


def test_extraction_detects_once_for_all_views(yunet, fold, tmp_path):
    channels = {kind: {"feature": {"kind": kind}} for kind in ("dense", "onnx")}
    samples = [replace(sample, image=ImageSource(sample.image.path)) for sample in select_pairs(fold)]
    store, initial_count = FeatureStore(tmp_path), detection_counts.total()
    extract_features(samples[:1], load_settings("dense"), store)  # this sample then lacks only one view
    faces = extract_features(samples, Settings(channels=channels), store)
    assert detection_counts.total() - initial_count == 1 + len(samples)
    for view in (DEFAULT_PORTRAIT, ARCFACE_PORTRAIT):
        for sample, entry in zip(faces.samples, faces.entries[view], strict=True):
            np.testing.assert_array_equal(
                entry.read_array(), extract_face(sample.image, FaceSettings(), view).portraits[view]
            )


def test_onnx_feature_matches_opencv_recognizer(onnx_matcher, recognizer, photo):
    points = detect_landmarks(ImageDecoder(photo.read_bytes())).points
    expected = recognizer.feature(align_with_opencv(recognizer, cv2.imread(str(photo.path)), points))[0]
    (actual,) = onnx_matcher.embed_images(photo, "gallery")
    assert actual @ expected / np.linalg.norm(expected) > 0.98


def test_onnx_model_stored_without_five_points_keeps_its_id_and_view(onnx_matcher, tmp_path):
    onnx_matcher.save(tmp_path)
    assert load_matcher(tmp_path).portrait_views == [ARCFACE_PORTRAIT]
    description = json.loads((path := Path(tmp_path, "matcher.json")).read_text())
    del description["settings"]["channels"]["onnx"]["feature"]["five_points"]
    path.write_text(json.dumps(description))
    loaded = load_matcher(tmp_path)
    assert (loaded.id, loaded.portrait_views) == (compute_content_hash(description)[:12], [DEFAULT_PORTRAIT])
