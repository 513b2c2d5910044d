"""DVG as a channel of the matcher, in one process. tests/e2e/test_dvg_commands.py covers the CLI."""

from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image

from hfr_core import HfrError, load_matcher
from hfr_core.config.overrides import load_settings
from hfr_core.config.schema import PortraitSettings
from hfr_core.features.extraction import extract_features
from hfr_core.features.fit_context import FitContext, select_generator_modality
from hfr_core.matching.matcher import Matcher
from hfr_core.matching.validation import validate_training_data
from hfr_core.training.trainer import Trainer
from tests.support.images import encode_image, replace_content
from tests.support.settings import SMALL_BOVW_OVERRIDES, TINY_DVG_OVERRIDES

# Fitting the prior encodes 1,024 pairs, so only the tests that set `prior` do it.
MINIMAL_OVERRIDES = ["generator.steps=1", "warm_up=0", "batch=2", "prior=standard"]


@pytest.fixture(scope="module")
def tiny_settings(dlib_file):
    return load_settings("dvg-small", (), [*TINY_DVG_OVERRIDES, *MINIMAL_OVERRIDES, "tuning.steps=1", "real=2"])


@pytest.fixture(scope="module")
def portrait_faces(tiny_settings, fold, store):
    """The cached portraits of 4 training subjects."""
    return extract_features(fold.train[:20], tiny_settings, store)


def list_trained_jobs(settings, faces):
    """Fit a matcher, and return the names of the training jobs that were not cached."""
    names = []
    Matcher.fit(settings, faces, Trainer(lambda job: names.append(job.name) or nullcontext(lambda _: None)))
    return names


def test_sface_trains_the_generator_and_is_fine_tuned_on_its_pairs(pretrained_models, tiny_settings, fold, store):
    settings = tiny_settings.apply_overrides({"backbone": "sface", "judged": 2})
    assert list_trained_jobs(settings, extract_features(fold.train[:20], settings, store)) == [
        "generator",
        "recogniser",
    ]


def test_setting_change_retrains_only_dependent_networks(tiny_settings, portrait_faces):
    assert list_trained_jobs(tiny_settings.apply_overrides({"seed": 5}), portrait_faces) == ["generator", "recogniser"]
    for overrides, expected in (
        ({"measured": 7, "checkpoint_seconds": 1}, []),
        ({"alpha1": 0.01}, ["recogniser"]),
        ({"lambda2": 0}, ["generator", "recogniser"]),
        ({"lambda1": 7, "generated": 0}, ["recogniser"]),
        ({"tuning.steps": 0}, []),
    ):
        assert list_trained_jobs(tiny_settings.apply_overrides({"seed": 5} | overrides), portrait_faces) == expected


def test_saved_network_templates_are_normalized_features(tiny_settings, portrait_faces, tmp_path):
    matcher = Matcher.fit(tiny_settings.apply_overrides({"prior": "fitted", "batch": 16}), portrait_faces)
    matcher.save(tmp_path)
    loaded, images = load_matcher(tmp_path), [sample.image for sample in portrait_faces.samples[:5]]
    vectors = matcher.channels["network"].feature.encode_stored(
        portrait_faces.select_subset(portrait_faces.samples[:5])
    )
    expected = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    np.testing.assert_allclose(loaded.embed_images(images, "probe"), expected, atol=1e-5)
    assert loaded.id == matcher.id


def test_training_accepts_mixed_gray_and_color_and_warns_of_unpaired_subject(tiny_settings, fold, store, caplog):
    def tint_sample(sample):
        gray = Image.open(sample.image.path).convert("L")
        return replace_content(sample, encode_image(Image.merge("RGB", [gray, gray.point(lambda v: v // 2), gray])))

    unpaired_subject = fold.train[0].subject
    samples = [s for s in fold.train[:20] if s.is_photo or s.subject != unpaired_subject]
    faces = extract_features(
        [tint_sample(s) if index % 2 else s for index, s in enumerate(samples)], tiny_settings, store
    )
    assert f"1 training subject(s), such as {unpaired_subject!r}" in caplog.text
    portraits = FitContext(tiny_settings, faces, Trainer()).create_portrait_loader(PortraitSettings())()
    assert (len(portraits.images), portraits.subjects.max()) == (15, 2)
    assert {bool((image[..., 0] == image[..., 1]).all()) for image in portraits.images} == {True, False}
    assert list_trained_jobs(tiny_settings, faces) == ["generator", "recogniser"]


def test_generator_modality_defaults_to_most_frequent_and_is_validated(fold):
    assert select_generator_modality(fold.train, None) == "sketch"
    assert select_generator_modality(fold.train, "NIR") == "nir"
    with pytest.raises(HfrError, match="modalities are: nir, sketch"):
        select_generator_modality(fold.train, "thermal")


def test_256_pixel_generator_trains_on_double_resolution_portraits(tiny_settings, fold, store):
    settings = tiny_settings.apply_overrides({"size": 256})
    context = FitContext(settings, extract_features(fold.train[:10], settings, store), Trainer())
    large, small = (context.create_portrait_loader(PortraitSettings(side=side))().images for side in (288, 144))
    assert np.abs(large[:, ::2, ::2].astype(int) - small).mean() < 1
    assert next(context.generator.generate_pairs(2, 0, settings.compute)).shape == (2, 2, 256, 256, 3)


def test_generated_pairs_augment_bovw_scorer_training_set(dlib_file, fold, store):
    generator_overrides = ["size=64", "width=0.0625", "latent=8", *MINIMAL_OVERRIDES]
    settings = load_settings("bovw", (), [*SMALL_BOVW_OVERRIDES, *generator_overrides, "pca=100", "scorer_pairs=6"])
    faces = extract_features(fold.train[:20], settings, store)
    real_only, augmented = (Matcher.fit(settings.apply_overrides({"scorer_pairs": count}), faces) for count in (0, 6))
    # LDA has one discriminant fewer than subjects (4 real and 6 generated), and a template has 2 offset terms.
    assert (real_only.template_length, augmented.template_length) == (3 + 2, 9 + 2)
    np.testing.assert_array_equal(*(m.channels["bovw"].feature.words for m in (real_only, augmented)))
    assert (real_only.settings.generator, augmented.settings.generator) == (None, settings.generator)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"workers": 3, "real": 4}, r"tuning.real \(4\) must be divisible by compute.workers \(3\)"),
        ({"method": "cogan", "adversarial": 0}, "Every term"),
        ({"weights": "absent.dat"}, "There is no file absent.dat"),
    ],
)
def test_validation_rejects_untrainable_settings(tiny_settings, fold, overrides, message):
    with pytest.raises(HfrError, match=message):
        validate_training_data(fold.train, tiny_settings.apply_overrides(overrides))
