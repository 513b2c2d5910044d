"""Nearest-word search, dictionary learning and histograms of visual words."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from hfr_core import HfrError, phow
from hfr_core.config.schema import PhowSettings
from hfr_core.features.bovw.dictionary import fit_dictionary
from hfr_core.features.bovw.feature import BovwFeature, BovwSettings
from hfr_core.features.bovw.histograms import get_histogram_layout
from hfr_core.features.bovw.quantization import find_nearest_words
from hfr_core.imaging.faces import extract_face
from tests.support.kernels import generate_search_cases


def test_nearest_word_search_is_exact():
    for descriptors, words, expected in generate_search_cases():
        np.testing.assert_array_equal(find_nearest_words(descriptors, words), expected)


def test_dictionary_inertia_matches_scikit_learn(faces):
    samples = np.concatenate([entry.read_array()[::50] for entry in faces.entries[PhowSettings()]])
    words = fit_dictionary(samples, 50, seed=0)
    inertia = cdist(samples, words, "sqeuclidean").min(axis=1).sum()
    assert inertia < 1.03 * KMeans(50, random_state=0).fit(samples.astype(float)).inertia_
    np.testing.assert_array_equal(words, fit_dictionary(samples, 50, seed=0))
    assert (words != fit_dictionary(samples, 50, seed=1)).any()


def test_dictionary_rejects_more_words_than_distinct_descriptors():
    with pytest.raises(HfrError, match="Lower `words`"):
        fit_dictionary(np.zeros((500, 128), np.uint8), 2, seed=0)


@pytest.mark.parametrize("layout", ["scales", "spatial"])
def test_histograms_match_definition(layout):
    crop = np.random.default_rng(0).random((150, 150), np.float32)
    descriptors = phow(crop)
    words = descriptors[::700]
    nearest = cdist(descriptors, words).argmin(axis=1)
    grid_sizes = [43, 42, 41, 40]  # each scale's grid; all start at pixel 15, and step by 3
    scale = np.repeat(range(4), np.square(grid_sizes))
    y, x = np.hstack([15 + 3 * np.indices((side, side)).reshape(2, -1) for side in grid_sizes])
    cells = [scale == index for index in range(4)]
    if layout == "spatial":
        cells = [(y * n // 149 == i) & (x * n // 149 == j) for n in (2, 4) for i in range(n) for j in range(n)]
    expected = np.concatenate([np.bincount(nearest[cell], minlength=len(words)) / cell.sum() for cell in cells])
    for square_root, power in ((False, 1), (True, 0.5)):
        bovw = BovwFeature(BovwSettings(layout=layout, square_root=square_root), words)
        np.testing.assert_allclose(bovw.compute_histograms(crop[None])[0], expected**power, rtol=1e-6)


def test_cached_and_streamed_histograms_are_equal(matcher, faces):
    bovw = matcher.channels["bovw"].feature
    crops = np.stack([extract_face(sample.image, matcher.settings.faces).crop for sample in faces.samples])
    np.testing.assert_array_equal(bovw.encode_stored(faces), bovw.compute_histograms(crops))


def test_torch_histograms_match_numba(matcher, faces, device, monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    bovw = matcher.channels["bovw"].feature
    crops = np.stack([extract_face(sample.image, matcher.settings.faces).crop for sample in faces.samples[:3]])
    torch_bovw = replace(bovw, settings=bovw.settings.model_copy(update={"phow": PhowSettings(backend="torch")}))
    cell_count = get_histogram_layout("spatial", (150, 150), PhowSettings()).cell_count
    l1_error = (
        np.abs(torch_bovw.compute_histograms(crops) ** 2 - bovw.compute_histograms(crops) ** 2).sum(axis=1) / cell_count
    )
    assert l1_error.max() < 0.002
