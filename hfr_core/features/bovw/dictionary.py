"""The dictionary of visual words: Lloyd's k-means, with centers rounded to bytes like the descriptors."""

from collections.abc import Callable, Sequence

import numpy as np

from hfr_core.compute.simd import kernel
from hfr_core.errors import HfrError
from hfr_core.features.bovw.quantization import find_nearest_words

MAX_ITERATIONS = 50
CONVERGENCE_FRACTION = 0.01  # k-means stops once at most this fraction of the samples changes its word


def sample_descriptors[Image](
    images: Sequence[Image],
    get_descriptors: Callable[[Image], np.ndarray],
    sample_count: int,
    draw_indices: Callable[[int, int], np.ndarray],
) -> np.ndarray:
    """Return about `sample_count` descriptors, equally many from each of `images`, holding one image's at a time.

    `draw_indices(population, size)` draws without replacement. It is a parameter because each feature's sequence of
    random draws determines the ids of its models.
    """
    count_per_image = -(-sample_count // len(images))
    return np.concatenate(
        [rows[draw_indices(len(rows), min(count_per_image, len(rows)))] for rows in map(get_descriptors, images)]
    )


def fit_dictionary(samples: np.ndarray, word_count: int, seed: int) -> np.ndarray:
    """Return (word_count, 128) uint8 words for (n, 128) uint8 `samples`, initialized with distinct random samples."""
    words = _select_distinct_samples(samples[np.random.default_rng(seed).permutation(len(samples))], word_count)
    previous = None
    for _ in range(MAX_ITERATIONS):
        nearest = find_nearest_words(samples, words)
        if previous is not None and np.mean(nearest != previous) <= CONVERGENCE_FRACTION:
            break
        _update_centers(words, samples, nearest)
        previous = nearest
    return words


def _select_distinct_samples(samples: np.ndarray, word_count: int) -> np.ndarray:
    distinct: dict[bytes, np.ndarray] = {}
    for sample in samples:
        distinct[sample.tobytes()] = sample
        if len(distinct) == word_count:
            return np.array(list(distinct.values()))
    raise HfrError(
        f"{word_count} words need as many distinct descriptors, and the sample has {len(distinct)}. "
        "Lower `words`, or raise `samples`."
    )


@kernel
def _update_centers(words: np.ndarray, samples: np.ndarray, nearest: np.ndarray) -> None:
    """Move each word to the rounded mean of its samples, in place. A word without samples is unchanged."""
    sums, cluster_sizes = np.zeros(words.shape, np.int64), np.zeros(len(words), np.int64)
    for index, word in enumerate(nearest):
        cluster_sizes[word] += 1
        for dimension in range(words.shape[1]):
            sums[word, dimension] += samples[index, dimension]
    for word, size in enumerate(cluster_sizes):
        if size:
            for dimension in range(words.shape[1]):
                words[word, dimension] = (sums[word, dimension] + size // 2) // size
