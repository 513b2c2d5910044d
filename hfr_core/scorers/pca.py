"""Principal component analysis, limited to the rank of the data."""

import numpy as np
import scipy.linalg

from hfr_core.errors import HfrError

RANK_TOLERANCES = {np.dtype(np.float64): 1e-10, np.dtype(np.float32): 1e-5}  # relative to the largest variance
MAX_EXACT_SIZE = 4096  # images or dimensions; above this a randomized SVD is faster, and linear in both


def compute_principal_axes(centered: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` orthonormal columns for (n, d) `centered` vectors, by descending variance."""
    if not centered.any():
        raise HfrError("All training images give the same features, so there is nothing to learn from them.")
    tolerance = RANK_TOLERANCES[centered.dtype]
    if min(centered.shape) > MAX_EXACT_SIZE:
        from sklearn.utils.extmath import randomized_svd

        _, singular_values, axes = randomized_svd(
            centered, max_count, n_oversamples=max_count // 2 + 10, n_iter=4, random_state=0
        )
        return axes[singular_values**2 > tolerance * singular_values[0] ** 2].T
    is_wide = centered.shape[0] < centered.shape[1]
    gram_matrix = centered @ centered.T if is_wide else centered.T @ centered
    size = len(gram_matrix)
    # Computing a subset of the eigenvectors is faster only if the subset is small.
    solver_options = {"subset_by_index": (size - max_count, size - 1)} if 10 * max_count < size else {"driver": "evd"}
    values, vectors = scipy.linalg.eigh(gram_matrix, **solver_options)
    indices = np.flatnonzero(values > tolerance * values[-1])[::-1][:max_count]
    return centered.T @ (vectors[:, indices] / np.sqrt(values[indices])) if is_wide else vectors[:, indices]
