"""Each loss term, MD and FID, against a value computed manually or by another library."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from torch import tensor
from torch.distributions import Normal, kl_divergence

from hfr_core.evaluation.generator_metrics import compute_fid, compute_frechet_distance, compute_mean_distance
from hfr_core.training.losses import (
    compute_adversarial_loss,
    compute_alignment_loss,
    compute_contrastive_loss,
    compute_distillation_loss,
    compute_diversity_loss,
    compute_identity_loss,
    compute_kl_loss,
    compute_pair_distance_loss,
    compute_reconstruction_loss,
)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_reconstruction_loss_is_scaled_to_128_pixels(size):
    real = torch.zeros(2, 6, size, size)
    reconstructed = real.clone()
    reconstructed[0, :3] = 0.5  # 3 x 128 x 128 errors of 0.25, halved, in one pair of two
    assert compute_reconstruction_loss(reconstructed, real) == 3072


def test_kl_loss_matches_closed_form_and_torch():
    assert compute_kl_loss(tensor([[1.0, 0.0]]), tensor([[0.0, math.log(4)]])) == pytest.approx(
        0.5 + (3 - math.log(4)) / 2
    )
    means, log_variances = torch.randn(2, 5, 6, generator=torch.Generator().manual_seed(0))
    expected = kl_divergence(Normal(means, (log_variances / 2).exp()), Normal(0, 1)).sum(1).mean()
    torch.testing.assert_close(compute_kl_loss(means, log_variances), expected)


@pytest.mark.parametrize("patch_count", [64, 256])
def test_adversarial_loss_is_scaled_to_256_patches(patch_count):
    scores = torch.full((3, patch_count), 0.25)
    assert (compute_adversarial_loss(scores, 1), compute_adversarial_loss(scores, 0)) == (72, 8)


def test_alignment_loss_matches_equation_5():
    # First pair: means (1, 2) and (4, 6), standard deviations (1, 3) and (2, 1). The second pair has zero loss.
    means = tensor([[1.0, 2, 4, 6], [7, 8, 7, 8]])
    log_variances = tensor([[1.0, 9, 4, 1], [2, 3, 2, 3]]).log()
    expected = (25 + 5) / 2 / 2 / 2  # halved, then averaged over two dimensions and two pairs
    assert compute_alignment_loss(means, log_variances) == pytest.approx(expected)


@pytest.mark.parametrize("dimensions", [2, 128, 256])
def test_identity_loss_is_scaled_to_256_dimensions(dimensions):
    def pad_features(*rows):
        return torch.nn.functional.pad(tensor(rows), (0, dimensions - 2))

    probe, photo = [3.0, 4.0], [0.0, 2.0]  # at unit length, they are (0.6, -0.2) apart
    assert 5 * compute_identity_loss(pad_features(probe), pad_features(photo)) == pytest.approx(5 * 0.4 / 256)
    # Equation 7 adds both sides: here 0.4 and 2.
    loss = compute_identity_loss(pad_features(probe, [1.0, 0.0]), pad_features(photo, photo))
    assert 1000 * loss == pytest.approx(1000 * 2.4 / 512)


def test_diversity_loss_negates_equation_8():
    features = tensor([[[[3.0, 0], [1, 0]], [[0, 2], [-5, 0]]]])  # the probes are sqrt(2) apart, the photos 2
    noise = tensor([[[0.0, 0, 0, 0], [2, -2, 2, -2]]])
    expected = -(math.sqrt(2) / 16 / 2 + 2 / 16 / 2) / 2
    assert compute_diversity_loss(features, noise) == pytest.approx(expected)


def test_pair_distance_loss_matches_equation_11():
    assert compute_pair_distance_loss(tensor([[0.0, 0], [1, 1]]), tensor([[3.0, 4], [1, 2]])) == 13


def test_contrastive_loss_is_symmetric_info_nce_and_masks_repeated_subjects():
    probes, photos = tensor([[2.0, 0], [0, 1]]), tensor([[1.0, 0], [3, 4]])
    # Divided by the temperature, the cosines are [[2, 1.2], [0, 1.6]].
    expected = sum(math.log(1 + math.exp(-margin)) for margin in (0.8, 1.6, 2, 0.4)) / 4
    assert compute_contrastive_loss(probes, photos, tensor([0, 1]), 0.5) == pytest.approx(expected)
    assert compute_contrastive_loss(probes, photos, tensor([7, 7]), 0.5) == 0


def test_distillation_loss_is_mean_cosine_distance():
    assert compute_distillation_loss(tensor([[3.0, 4], [1, 0]]), tensor([[0.0, 2], [5, 0]])) == pytest.approx(0.1)


def test_mean_distance_normalizes_features():
    assert compute_mean_distance(np.array([[[2.0, 0], [0, 3]], [[1, 0], [7, 0]]])) == pytest.approx(math.sqrt(2) / 2)


def test_frechet_distance_matches_formula_and_handles_singular_covariance():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(200, 5)), rng.normal(size=(90, 5)) @ rng.normal(size=(5, 5)) + 1
    a, b = np.cov(first.T), np.cov(second.T)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert compute_frechet_distance(first, second) == pytest.approx(expected)
    rank_deficient = rng.normal(size=(4, 2, 30))
    assert compute_fid(rank_deficient, rank_deficient + np.array([[1], [0]])) == pytest.approx(30 / 2, abs=1e-4)
