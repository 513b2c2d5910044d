"""The preset `person` on a few synthetic subjects, with the published SFace and dlib."""

import pickle
import shutil

import numpy as np
import pytest

from hfr_core import load_matcher
from hfr_core.cache.store import FeatureStore
from hfr_core.config.overrides import load_settings
from hfr_core.config.schema import FaceSettings
from hfr_core.features.extraction import extract_features
from hfr_core.gallery.probes import get_modality_warnings
from hfr_core.imaging.faces import extract_face
from hfr_core.matching.encoding import DecodedBatch
from hfr_core.matching.matcher import Matcher
from hfr_core.matching.scorer_examples import _sample_subjects
from tests.support.manifests import ROWS_PER_SUBJECT
from tests.support.settings import SMALL_PERSON_OVERRIDES


@pytest.fixture(scope="module")
def person_settings(yunet, dlib_file, pretrained_models):
    return load_settings("person", (), SMALL_PERSON_OVERRIDES)


@pytest.fixture(scope="module")
def person_faces(person_settings, fold, tmp_path_factory):
    store = FeatureStore(tmp_path_factory.mktemp("person"))
    return extract_features(fold.train[: 3 * ROWS_PER_SUBJECT], person_settings, store)


@pytest.fixture(scope="module")
def person_matcher(person_settings, person_faces):
    return Matcher.fit(person_settings, person_faces)


def decode_face(matcher, samples, is_photo):
    sample = next(sample for sample in samples if sample.is_photo == is_photo)
    return extract_face(sample.image, FaceSettings(), *matcher.portrait_views)


def split_channels(matcher, template):
    ends = np.cumsum([channel.scorer.template_length for channel in matcher.channels.values()])
    return dict(zip(matcher.channels, np.split(template, ends[:-1]), strict=True))


@pytest.mark.parametrize("preset", ["person", "person-edgeface"])
def test_template_length_is_within_1024_for_every_trial(preset):
    settings = load_settings(preset)
    sizes = {key: max(values) for key, values in settings.sweep.space.items() if key.endswith("pca")}
    scorers = [channel.scorer for channel in settings.apply_overrides(sizes).channels.values()]
    assert sum(128 if scorer.kind == "cosine" else scorer.pca + 1 for scorer in scorers) <= 1024


def test_default_uses_only_weights_for_commercial_use(person_matcher):
    assert {origin["licence"] for origin in person_matcher.training.pretrained.values()} == {
        "Apache 2.0",
        "public domain",
    }


def test_photo_probe_is_scored_by_the_cosine_of_the_untuned_network(person_matcher, fold):
    first, second = (decode_face(person_matcher, samples, True) for samples in (fold.test, fold.test[::-1]))
    u, v = person_matcher.channels["photo"].feature.encode_faces([first, second])
    probe = split_channels(person_matcher, person_matcher.embed_faces([first], "probe")[0])
    gallery = split_channels(person_matcher, person_matcher.embed_faces([second], "gallery")[0])
    probability = 1 - probe["sface"][-1]  # that channel has the weight 1
    assert probability > 0.6  # the classifier has only 15 examples
    cosine = u @ v / np.linalg.norm(u) / np.linalg.norm(v)
    assert probe["photo"] @ gallery["photo"] == pytest.approx(probability * cosine, abs=1e-5)


def test_sketch_probe_is_scored_by_the_other_channels_and_equals_its_mirror_image(person_matcher, fold):
    face = decode_face(person_matcher, fold.test, False)
    parts, mirrored = (
        split_channels(person_matcher, t)
        for t in person_matcher.embed_faces([face, face.mirror_horizontally()], "probe")
    )
    assert np.linalg.norm(parts.pop("photo")) < 0.1
    for name, part in parts.items():  # the last value is the channel's weight times the probability of "not a photo"
        assert part[-1] == pytest.approx(person_matcher.settings.channels[name].weight, rel=0.1)
        np.testing.assert_allclose(part / part[-1], mirrored[name] / mirrored[name][-1], atol=1e-4)


def test_gallery_photo_runs_each_frozen_network_once_and_no_tuned_one(person_matcher, fold):
    batch = DecodedBatch([decode_face(person_matcher, fold.test, True)])
    for channel in person_matcher.channels.values():
        batch.encode(channel.feature)
    assert len(batch.faces[0].shared_outputs) == 2  # SFace and dlib
    batch.encode(person_matcher.channels["adapted"].feature.get_probe_encoder())
    assert len(batch.faces[0].shared_outputs) == 3


def test_templates_are_equal_from_the_store_from_files_and_after_serialization(person_matcher, person_faces, tmp_path):
    person_matcher.save(tmp_path)
    for side in ("probe", "gallery"):
        sample = next(sample for sample in person_faces.samples if sample.is_photo == (side == "gallery"))
        expected = person_matcher.embed_stored(person_faces.select_subset([sample]), side)
        for copy in (load_matcher(tmp_path), pickle.loads(pickle.dumps(person_matcher))):
            np.testing.assert_allclose(copy.embed_batch(side, [sample.image]), expected, atol=2e-3)


def test_other_scorer_settings_reuse_every_network_and_vector(person_matcher, person_settings, person_faces):
    files = set(person_faces.store.directory.rglob("*"))
    other = Matcher.fit(person_settings.apply_overrides({"sface.scorer.pca": 3, "dlib.weight": 2}), person_faces)
    assert other.channels["sface"].scorer.template_length == 4
    assert set(person_faces.store.directory.rglob("*")) == files


def test_photo_probe_gets_no_modality_warning(person_matcher, matcher):
    assert not get_modality_warnings(person_matcher, "photo")
    assert get_modality_warnings(person_matcher, "thermal") and get_modality_warnings(matcher, "photo")


def test_probe_encoder_is_deleted_with_the_derived_arrays(person_matcher, person_faces, tmp_path):
    store = FeatureStore(shutil.copytree(person_faces.store.directory, tmp_path / "store"))
    assert list(store.directory.rglob("weights.safetensors"))
    store.delete_derived_arrays()
    assert not list(store.directory.rglob("weights.safetensors"))


def test_max_images_selects_whole_subjects_with_paired_ones_first(faces):
    unpaired = sorted({sample.subject for sample in faces.samples})[4:]
    subset = faces.select_subset([s for s in faces.samples if s.is_photo or s.subject not in unpaired])
    for max_images, subject_count in ((1, 2), (4 * ROWS_PER_SUBJECT - 1, 3), (4 * ROWS_PER_SUBJECT, 4)):
        samples = _sample_subjects(subset, max_images, seed=0).samples
        assert len(samples) == subject_count * ROWS_PER_SUBJECT
        assert not {sample.subject for sample in samples} & set(unpaired)
    assert _sample_subjects(subset, 10**6, seed=0).samples == subset.samples
