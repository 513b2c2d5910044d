"""Training the presets `dense` and `fusion`."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from hfr_core import HfrError, load_matcher
from hfr_core.cache.store import FeatureStore
from hfr_core.config.overrides import load_settings
from hfr_core.config.schema import FaceSettings, PortraitSettings
from hfr_core.evaluation import scoring
from hfr_core.features.extraction import extract_features
from hfr_core.features.realignment import apply_correction, convert_to_gamma_gray, estimate_correction
from hfr_core.imaging.faces import extract_face
from hfr_core.matching.matcher import Matcher
from hfr_core.matching.validation import validate_training_data
from tests.support.settings import SMALL_DENSE_OVERRIDES


@pytest.fixture(scope="module")
def dense_settings():
    return load_settings("dense", (), SMALL_DENSE_OVERRIDES)


@pytest.fixture(scope="module")
def portraits(dense_settings, fold, store):
    return extract_features(fold.train, dense_settings, store)


@pytest.fixture(scope="module")
def dense(dense_settings, portraits):
    return Matcher.fit(dense_settings, portraits)


def load_face(sample):
    return extract_face(sample.image, FaceSettings(), PortraitSettings())


def score_samples(matcher, samples):
    return scoring.score_cases([scoring.EvaluationCase("1", matcher, samples)])[0].scores


def test_realignment_halves_the_misalignment_of_unseen_faces(dense, fold):
    regression, random = dense.channels["dense"].feature.regression, np.random.default_rng(0)
    before, after = [], []
    for sample in fold.test[:20]:
        levels = convert_to_gamma_gray(load_face(sample).portrait)
        pair = [levels, apply_correction(levels, random.normal(0, 0.04, 4))]
        for errors, faces in (
            (before, pair),
            (after, [apply_correction(face, estimate_correction(face, regression, 3)) for face in pair]),
        ):
            errors.append(gaussian_filter(faces[0] - faces[1], 2)[32:-32, 32:-32].std())
    assert np.mean(after) < 0.5 * np.mean(before)


def test_dense_outperforms_bovw_survives_saving_and_ignores_row_order(dense, matcher, dense_settings, fold, tmp_path):
    dense.save(tmp_path)
    scores = score_samples(load_matcher(tmp_path), fold.test)
    assert scores.compute_cmc([1]) > score_samples(matcher, fold.test).compute_cmc([1]) + 0.1
    np.testing.assert_array_equal(scores.values, score_samples(dense, fold.test).values)
    assert (
        Matcher.fit(
            dense_settings, extract_features(fold.train[::-1], dense_settings, FeatureStore(tmp_path / "store"))
        ).id
        == dense.id
    )


def test_outline_weight_scales_the_sensitivity_to_the_crop_border(dense, fold):
    feature, portrait = dense.channels["dense"].feature, load_face(fold.test[0]).portrait
    framed = np.pad(portrait[10:-10, 10:-10], [(10, 10), (10, 10), (0, 0)])

    def measure_change(outline):
        settings = feature.settings.model_copy(update={"outline": outline, "realign": 0})
        return np.linalg.norm(np.subtract(*replace(feature, settings=settings).embed([portrait, framed])))

    assert measure_change(0.5) == pytest.approx(measure_change(1) / 2, rel=0.1)
    assert measure_change(0) < measure_change(1) / 10


def test_augmentation_gives_more_pca_axes_than_images(dense, dense_settings, portraits):
    assert Matcher.fit(dense_settings.apply_overrides({"least_images": 0}), portraits).template_length == 90 - 2 + 1
    assert dense.template_length > 200


def test_fusion_score_is_the_sum_of_channels_with_fitted_weights(dlib_file, fold, portraits, tmp_path):
    overrides = [f"{channel}.scorer.least_images=1" for channel in ("dense", "network")]
    settings = load_settings("fusion", (), [SMALL_DENSE_OVERRIDES[0], *overrides])
    Matcher.fit(settings, portraits).save(tmp_path)
    fused = load_matcher(tmp_path)
    weights = {name: channel.weight for name, channel in fused.settings.channels.items()}
    assert sum(weights.values()) == pytest.approx(1, abs=0.002)
    parts, test = [], [sample for index, sample in enumerate(fold.test) if index % 5]  # one photo each
    for name, weight in weights.items():
        single_channel = {name: settings.channels[name].model_copy(update={"weight": weight})}
        parts.append(
            score_samples(Matcher.fit(settings.model_copy(update={"channels": single_channel}), portraits), test).values
        )
    np.testing.assert_allclose(score_samples(fused, test).values, sum(parts), atol=1e-4)
    with pytest.raises(HfrError, match="fitted together"):
        validate_training_data(fold.train, settings.apply_overrides({"dense.weight": 2}))
    with pytest.raises(HfrError, match="needs 6 training subjects"):
        validate_training_data(fold.train[:25], settings)
