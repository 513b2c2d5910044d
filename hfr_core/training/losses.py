"""The loss terms, with the equation numbers of the DVG paper. Each is a mean over the batch.

Each is scaled to the paper's 128-pixel images and 256-dimensional embeddings, so that a loss weight has the
same effect at any resolution and with any backbone.
"""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy, normalize

REFERENCE_PAIR_SIZE = 6 * 128 * 128
REFERENCE_PATCH_COUNT = 16 * 16
REFERENCE_DIMENSIONS = 256


def compute_reconstruction_loss(reconstructed: Tensor, real: Tensor) -> Tensor:
    """Return equation 4 for Gaussian pixels: half the squared error of a pair."""
    return (reconstructed - real).square().mean() * REFERENCE_PAIR_SIZE / 2


def compute_kl_loss(means: Tensor, log_variances: Tensor) -> Tensor:
    """Return equation 3, the KL divergence from the standard Gaussian. A row concatenates both posteriors."""
    return (means.square() + log_variances.exp() - 1 - log_variances).sum(1).mean() / 2


def compute_adversarial_loss(scores: Tensor, target: float) -> Tensor:
    """Return the least-squares GAN loss: half the squared error of the discriminator's `scores` for a pair."""
    return (scores - target).square().mean() * REFERENCE_PATCH_COUNT / 2


def compute_alignment_loss(means: Tensor, log_variances: Tensor) -> Tensor:
    """Return equation 5: half the squared 2-Wasserstein distance between a pair's posteriors, per latent dimension."""
    probes, photos = torch.stack([means, (log_variances / 2).exp()], dim=1).chunk(2, dim=2)
    return (probes - photos).square().sum(1).mean() / 2


def compute_identity_loss(features: Tensor, target_features: Tensor) -> Tensor:
    """Return equations 6 and 7: the squared distance between L2-normalized features, divided by 256 dimensions."""
    return (normalize(features, dim=-1) - normalize(target_features, dim=-1)).square().sum(
        -1
    ).mean() / REFERENCE_DIMENSIONS


def compute_diversity_loss(features: Tensor, noise: Tensor) -> Tensor:
    """Return the negative of equation 8, which the paper maximizes.

    Each of n comparisons has two generated pairs: `noise` is (n, 2, k), and `features` is (n, 2, modalities, d).
    Both distances are root mean squares.
    """
    normalized = normalize(features, dim=-1)
    feature_distance = (normalized[:, 0] - normalized[:, 1]).norm(dim=-1) / REFERENCE_DIMENSIONS**0.5
    noise_distance = (noise[:, 0] - noise[:, 1]).square().mean(1, keepdim=True).sqrt()
    return -(feature_distance / noise_distance).mean()


def compute_pair_distance_loss(probes: Tensor, photos: Tensor) -> Tensor:
    """Return equation 11: the squared distance between the features of a pair."""
    return (probes - photos).square().sum(1).mean()


def compute_contrastive_loss(probes: Tensor, photos: Tensor, subjects: Tensor, temperature: float) -> Tensor:
    """Return the symmetric InfoNCE loss. Other pairs of the same subject are masked: neither positive nor negative."""
    with torch.autocast(probes.device.type, enabled=False):
        logits = normalize(probes) @ normalize(photos).T / temperature
    targets = torch.arange(len(probes), device=probes.device)
    logits = logits.masked_fill((subjects[:, None] == subjects) & (targets[:, None] != targets), -torch.inf)
    return (cross_entropy(logits, targets) + cross_entropy(logits.T, targets)) / 2


def compute_distillation_loss(features: Tensor, teacher_features: Tensor, weights: Tensor | float = 1) -> Tensor:
    """Return the mean cosine distance between `features` and the frozen teacher's, each times its row's weight."""
    return (weights * (1 - cosine_similarity(features, teacher_features))).mean()


def compute_map_loss(maps: Tensor, teacher_maps: Tensor, weights: Tensor | float = 1) -> Tensor:
    """Return the squared error of (n, channels, height, width) `maps`, relative to the variance of the teacher's."""
    errors = weights * (maps - teacher_maps).square().mean((1, 2, 3))
    return errors.mean() / teacher_maps.var((0, 2, 3), correction=0).mean().clamp(min=1e-12)


def compute_retrieval_loss(
    probes: Tensor, gallery: Tensor, is_mate: Tensor, is_excluded: Tensor, temperature: float
) -> Tensor:
    """Return the cross-entropy of a softmax over the unit vectors `gallery`, with a probe's mates as equal targets.

    Both masks are (probes, gallery). An excluded photo is neither a positive nor a negative.
    """
    with torch.autocast(probes.device.type, enabled=False):
        logits = normalize(probes) @ gallery.T / temperature
    is_target = is_mate & ~is_excluded
    mate_logits = (logits * is_target).sum(1) / is_target.sum(1)
    return (logits.masked_fill(is_excluded, -torch.inf).logsumexp(1) - mate_logits).mean()
