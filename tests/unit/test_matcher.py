"""Training, scoring, saving and loading a matcher."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from hfr_core import HfrError, load_matcher
from hfr_core.cache.store import FeatureStore
from hfr_core.datasets.manifests import select_photos
from hfr_core.features.extraction import extract_features
from hfr_core.imaging.faces import CROP_VERSION, Face
from hfr_core.matching.inputs import prepare_images
from hfr_core.matching.matcher import OUTDATED_CROPS_WARNING, Matcher
from tests.support.paths import ROOT


def test_saved_matcher_scores_image_files(yunet, matcher, fold, tmp_path):
    matcher.save(tmp_path)
    loaded = load_matcher(str(tmp_path))
    probes, gallery = ([str(sample.image.path) for sample in fold.test[offset::5]] for offset in (4, 0))
    scores = loaded.score(probes, gallery)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".json", ".safetensors"]
    assert loaded.id == matcher.id
    np.testing.assert_array_equal(scores, matcher.score(probes, gallery))
    assert np.mean(scores.argmax(axis=1) == np.arange(12)) > 4 / 12  # chance is 1 in 12
    assert loaded.score([], gallery).shape == (0, 12)


def test_score_names_the_image_without_a_face(yunet, matcher, fold, tmp_path):
    Image.new("L", (80, 80)).save(tmp_path / "night.png")
    with pytest.raises(HfrError, match=r"night\.png: no face"):
        matcher.score([tmp_path / "night.png"], [fold.test[0].image.path])


def test_fit_depends_on_the_seed_but_not_on_row_order_or_store(matcher, fold, settings, faces, tmp_path):
    assert Matcher.fit(settings, extract_features(fold.train[::-1], settings, FeatureStore(tmp_path))).id == matcher.id
    other = Matcher.fit(settings.apply_overrides({"seed": 1}), faces)
    assert (other.channels["bovw"].feature.words != matcher.channels["bovw"].feature.words).any()


def test_score_is_the_weighted_sum_of_channels(matcher, settings, faces, tmp_path):
    def compute_self_scores(matcher):
        return matcher.embed_stored(faces, "probe") @ matcher.embed_stored(faces, "gallery").T

    second = settings.apply_overrides({"scorer.kind": "kissme", "layout": "scales"})
    channels = {"a": settings.channels["bovw"], "b": second.apply_overrides({"weight": 3}).channels["bovw"]}
    Matcher.fit(settings.model_copy(update={"channels": channels}), faces).save(tmp_path)
    expected = compute_self_scores(matcher) + 3 * compute_self_scores(Matcher.fit(second, faces))
    np.testing.assert_allclose(compute_self_scores(load_matcher(tmp_path)), expected, rtol=1e-4, atol=0.01)


def test_save_replaces_only_the_previous_matcher(matcher, settings, faces, tmp_path):
    (tmp_path / "notes.txt").touch()
    Matcher.fit(settings.apply_overrides({"pca": 3}), faces).save(tmp_path)
    matcher.save(tmp_path)
    assert load_matcher(tmp_path).id == matcher.id
    assert len(list(tmp_path.iterdir())) == 3


def test_load_rejects_missing_damaged_and_newer_matchers(matcher, tmp_path):
    with pytest.raises(HfrError, match="holds no matcher"):
        load_matcher(tmp_path)
    matcher.save(tmp_path)
    (weights,) = tmp_path.glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x55")
    with pytest.raises(HfrError, match="damaged"):
        load_matcher(tmp_path)
    (tmp_path / "matcher.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(HfrError, match="upgrade"):
        load_matcher(tmp_path)


def test_older_crop_version_warns_and_newer_is_rejected(matcher, tmp_path):
    assert OUTDATED_CROPS_WARNING in load_matcher(ROOT / "tests/stored/matcher-0.3.0").warnings
    assert OUTDATED_CROPS_WARNING not in matcher.warnings
    replace(matcher, training=matcher.training.model_copy(update={"crop_version": CROP_VERSION + 1})).save(tmp_path)
    with pytest.raises(HfrError, match=f"crop_version {CROP_VERSION + 1}, and this hfr has {CROP_VERSION}; upgrade"):
        load_matcher(tmp_path)


def test_saved_matcher_contains_no_subject_id(matcher, tmp_path):
    matcher.save(tmp_path)
    assert matcher.training.synthetic
    assert "synthetic-0" not in (tmp_path / "matcher.json").read_text()


def test_fit_requires_both_sides_and_accepts_an_unpaired_subject(settings, fold, store, faces, caplog):
    with pytest.raises(HfrError, match="both a photo and a probe"):
        Matcher.fit(settings, faces.select_subset(select_photos(fold.train)))
    samples = [replace(fold.train[0], subject="unpaired"), *fold.train[1:]]
    assert len(Matcher.fit(settings, extract_features(samples, settings, store)).training.subjects) == 19
    assert "1 training subject(s), such as 'unpaired'" in caplog.text


def test_release_0_1_0_matcher_keeps_its_id_and_templates():
    stored = load_matcher(ROOT / "tests/stored/matcher-0.1.0")  # trained on synthetic faces
    noise = Face(np.random.default_rng(0).random((150, 150), np.float32))
    assert stored.id == "ec450f02c98c"
    expected = [[-14.526094, 2.689068, -0.437660, -54.607513, 1]]
    np.testing.assert_allclose(stored.embed_faces([noise], "probe"), expected, atol=1e-3)


def test_release_0_3_0_dense_matcher_keeps_its_id_and_templates():
    stored = load_matcher(ROOT / "tests/stored/matcher-0.3.0")  # trained on synthetic faces
    y, x = np.indices((144, 144))
    waves = np.dstack([127 + 120 * np.sin(x * x / 400 + y / 7) * np.cos(y * y / 900)] * 3).astype(np.uint8)
    assert stored.id == "dc6b266730cb"
    expected = [[0.715297, 0.213343, 0.665459, -1.442373]]
    np.testing.assert_allclose(stored.embed_faces([Face.from_portrait(waves)], "gallery"), expected, atol=2e-3)


def test_embed_images_accepts_every_image_form(matcher, fold):
    path, landmarks = fold.test[0].image.path, fold.test[0].image.landmarks
    with Image.open(path) as image:
        images = [path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes()), image, np.asarray(image)]
        templates = matcher.embed_images(images, "probe", landmarks=[landmarks] * 6)
    assert (templates.shape, templates.dtype) == ((6, matcher.template_length), np.float32)
    np.testing.assert_allclose(
        templates, matcher.embed_images(fold.test[0].image, "probe").repeat(6, axis=0), atol=1e-4
    )


def test_score_equals_the_inner_product_of_templates(matcher, fold):
    images = [sample.image for sample in fold.test[:3]]
    expected = matcher.embed_images(images, "probe") @ matcher.embed_images(images[:2], "gallery").T
    np.testing.assert_array_equal(matcher.score(images, images[:2]), expected)
    with pytest.raises(HfrError, match="not 'photo'"):
        matcher.embed_images(images, "photo")


@pytest.mark.parametrize("entry", ["10,20,30,20", [10, 20, 30, 20], np.array([10, 20, 30, 20])])
def test_prepare_images_accepts_landmarks_as_text_or_numbers(entry):
    assert prepare_images("a.png", entry)[0].landmarks[:4] == (10, 20, 30, 20)
    sources = prepare_images(["a.png"] * 4, [entry, "", None, ()], cropped=True)
    assert [source.landmarks is None for source in sources] == [False, True, True, True]
    assert all(source.cropped for source in sources)
    with pytest.raises(HfrError, match="each of the 2"):
        prepare_images(["a.png", "b.png"], entry)


def test_repr_is_a_short_summary():
    expected = "Matcher(id='ec450f02c98c', channels={'bovw': 'bovw/lda'}, template_length=5)"
    assert repr(load_matcher(ROOT / "tests/stored/matcher-0.1.0")) == expected
