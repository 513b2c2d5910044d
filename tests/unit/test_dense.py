"""The components of the presets `dense` and `fusion`."""

import numpy as np
import pytest
from sklearn.decomposition import PCA

from hfr_core.config.overrides import load_settings
from hfr_core.config.schema import FaceSettings, PortraitSettings, ScorerSettings
from hfr_core.datasets.protocols import distort_probes
from hfr_core.evaluation.model_selection import build_search_space
from hfr_core.imaging.alignment import NETWORK_CROP_SIZE, Landmarks
from hfr_core.imaging.augmentation import WARP_GRID_SIZE, Distortion, apply_warp, sample_warp
from hfr_core.imaging.faces import extract_face
from hfr_core.imaging.orientations import Grid, compute_orientation_histograms
from hfr_core.matching.fusion import fit_fusion_weights
from hfr_core.scorers.base import LabeledVectors
from hfr_core.scorers.whitened import WhitenedScorer

GRID = Grid(cells=4, sigma=6, margin=24)


def load_face(sample):
    return extract_face(sample.image, FaceSettings(), PortraitSettings())


@pytest.mark.parametrize("direction", range(8))
def test_orientation_histograms_are_invariant_to_contrast_and_sign(direction):
    y, x = np.indices((144, 144))
    angle = direction * np.pi / 8
    stripes = np.sin((x * np.cos(angle) + y * np.sin(angle)) / 3).astype(np.float32)
    energies = compute_orientation_histograms(stripes, GRID).reshape(16, 8) ** 2
    np.testing.assert_allclose(energies, np.tile(np.eye(8)[direction], (16, 1)), atol=0.04)
    np.testing.assert_allclose(
        compute_orientation_histograms(1 - 0.4 * stripes, GRID) ** 2, energies.ravel(), atol=0.02
    )


def test_whitened_score_equals_its_formula():
    random = np.random.default_rng(0)
    subjects, is_photo = np.repeat(range(40), 3), np.arange(120) % 3 == 0
    vectors = random.normal(size=(40, 30))[subjects] + random.normal(size=(120, 30)) + 5 * is_photo[:, None]
    x, y = random.normal(size=(2, 7, 30)) + np.reshape([0, 5], (2, 1, 1))
    scorer = WhitenedScorer.fit(
        ScorerSettings(kind="whitened", pca=12, ridge=0.3), LabeledVectors(vectors, subjects, is_photo)
    )

    probe_mean, photo_mean = vectors[~is_photo].mean(axis=0), vectors[is_photo].mean(axis=0)
    centered = vectors - np.where(is_photo[:, None], photo_mean, probe_mean)
    project = PCA(12, svd_solver="full").fit(centered).transform
    points = project(centered).reshape(40, 3, 12)
    residuals = (points - points.mean(axis=1, keepdims=True)).reshape(120, 12)
    metric = np.linalg.inv(residuals.T @ residuals / 120 + 0.3 * np.mean(points**2) * np.eye(12))

    def compute_cosines(probes, photos):
        u, v = project(probes - probe_mean), project(photos - photo_mean)
        return u @ metric @ v.T / np.sqrt(np.outer(np.diag(u @ metric @ u.T), np.diag(v @ metric @ v.T)))

    impostor_scores = compute_cosines(vectors[~is_photo], y)
    expected = compute_cosines(x, y) - impostor_scores.mean(axis=0) - 2.5 * impostor_scores.std(axis=0, ddof=1)
    np.testing.assert_allclose(
        scorer.compute_templates(x, "probe") @ scorer.compute_templates(y, "gallery").T, expected, atol=1e-4
    )


def test_fusion_weights_approach_the_likelihood_ratio_and_are_scale_invariant():
    random = np.random.default_rng(0)
    mates = random.integers(50, size=4000)
    scores = random.normal(size=(2, 4000, 50))
    scores[:, np.arange(4000), mates] += [[2], [1]]  # so the log-likelihood ratio is 2 a + b
    assert fit_fusion_weights(scores, mates) == pytest.approx([2 / 3, 1 / 3], abs=0.02)
    weights = fit_fusion_weights(scores * [[[1]], [[100]]] + 7, mates)
    assert weights[0] / weights[1] == pytest.approx(200, rel=0.1)
    scores[:, np.arange(4000), mates] += 30  # no channel makes an error, so the prior decides
    assert fit_fusion_weights(scores[:, :5], mates[:5]) == pytest.approx([0.5, 0.5], abs=0.05)


@pytest.mark.parametrize("preset", ["dense", "fusion"])
def test_search_space_keeps_the_template_length_within_1024(preset):
    settings = load_settings(preset)
    largest = settings.apply_overrides({key: max(values) for key, values in build_search_space(settings).items()})
    assert sum(channel.scorer.pca + 1 for channel in largest.channels.values()) <= 1024


def test_warp_is_equal_for_crop_and_portrait():
    ramp = np.indices((144, 144), np.float32)[1]
    np.testing.assert_allclose(
        apply_warp(ramp, np.full((WARP_GRID_SIZE, WARP_GRID_SIZE, 2), 3, np.float32))[:, :140], ramp[:, :140] + 3, 1e-4
    )
    warp = sample_warp(np.random.default_rng(0), 2)
    inner = apply_warp(ramp[8:-8, 8:-8], warp, NETWORK_CROP_SIZE)
    np.testing.assert_allclose(inner[:, 8:-8], apply_warp(ramp, warp)[8:-8, 16:-16], atol=0.05)


def test_landmark_error_is_the_given_fraction_of_the_eye_distance():
    landmarks, random = Landmarks(400, 500, 600, 500, 500, 700), np.random.default_rng(0)
    errors = np.subtract(
        [Distortion(0.03).perturb_landmarks(landmarks, (1000, 1000), random) for _ in range(2000)], landmarks
    )
    np.testing.assert_allclose(errors.std(axis=0), 6, rtol=0.06)


@pytest.mark.parametrize("distortion", [Distortion(landmark_error=0.03), Distortion(warp=0.05)])
def test_distortion_is_deterministic_and_affects_only_probes(fold, distortion):
    test = distort_probes([fold], distortion)[0].test
    for sample, original in zip(test[:5], fold.test, strict=False):
        for part in ("crop", "portrait"):
            first, second, undistorted = (getattr(load_face(source), part) for source in (sample, sample, original))
            assert (np.array_equal(first, second), np.array_equal(first, undistorted)) == (True, sample.is_photo)
