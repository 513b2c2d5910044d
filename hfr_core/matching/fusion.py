"""Fitting the weights of the sum of channel scores."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

# The weights of standardized scores have a log-normal prior with this deviation about their geometric mean. It
# determines the result when there are too few subjects for any channel to make an error.
PRIOR_DEVIATION = 0.3
LOG_WEIGHT_BOUNDS = (-3, 3)  # without bounds, the weights diverge when no channel makes an error


def fit_fusion_weights(scores: np.ndarray, mates: np.ndarray) -> np.ndarray:
    """Return a weight for each channel, from held-out (channels, probes, gallery) `scores` and the mates' columns.

    Each channel is scaled by the deviation of its impostor scores. The weights then maximize the likelihood of the
    mates under a softmax over the gallery. The returned weights include the scales, and sum to 1.
    """
    is_mate = mates[:, None] == np.arange(scores.shape[2])
    scales = scores[:, ~is_mate].std(axis=1).clip(min=1e-9)
    margins = (scores - scores[:, is_mate][..., None]) / scales[:, None, None]

    def compute_loss_and_gradient(log_weights: np.ndarray) -> tuple[float, np.ndarray]:
        fused, prior_residuals = (
            np.tensordot(np.exp(log_weights), margins, 1),
            (log_weights - log_weights.mean()) / PRIOR_DEVIATION,
        )
        gradient = np.exp(log_weights) * np.tensordot(margins, softmax(fused, axis=1))
        return logsumexp(
            fused, axis=1
        ).sum() + prior_residuals @ prior_residuals / 2, gradient + prior_residuals / PRIOR_DEVIATION

    result = minimize(
        compute_loss_and_gradient, np.zeros(len(scores)), jac=True, bounds=[LOG_WEIGHT_BOUNDS] * len(scores)
    )
    weights = np.exp(result.x) / scales
    return weights / weights.sum()
