"""The DVG paper's measures of generated pairs, MD and FID, on the features of a face network."""

import numpy as np


def compute_mean_distance(pairs: np.ndarray) -> float:
    """Return the mean Euclidean distance within (pairs, 2, d) features, after normalizing them to unit length."""
    normalized = pairs / np.linalg.norm(pairs, axis=2, keepdims=True)
    return float(np.linalg.norm(normalized[:, 0] - normalized[:, 1], axis=1).mean())


def compute_frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the squared Fréchet distance between Gaussians fitted to two sets of (n, d) features."""
    first_covariance, second_covariance = np.cov(first, rowvar=False), np.cov(second, rowvar=False)
    eigenvalues, eigenvectors = np.linalg.eigh(first_covariance)
    root = eigenvectors * np.sqrt(eigenvalues.clip(min=0))
    # The trace of the square root of the covariances' product, from a symmetric matrix with the same eigenvalues.
    cross_trace = np.sqrt(np.linalg.eigvalsh(root.T @ second_covariance @ root).clip(min=0)).sum()
    mean_distance = np.square(first.mean(0, np.float64) - second.mean(0, np.float64)).sum()
    return float(mean_distance + np.trace(first_covariance) + np.trace(second_covariance) - 2 * cross_trace)


def compute_fid(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Fréchet distance between two sets of (pairs, 2, d) features, averaged over the two modalities."""
    return sum(compute_frechet_distance(first[:, side], second[:, side]) for side in (0, 1)) / 2
