"""The baseline of benchmarks/sweep.py: the same sweep, written with scikit-learn and cyvlfeat."""

import time
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline

from hfr_core.compute.cpus import get_cpu_count
from hfr_core.config.schema import FaceSettings
from hfr_core.datasets.manifests import read_manifest
from hfr_core.datasets.protocols import build_cross_validation_folds, select_training_samples
from hfr_core.features.bovw.feature import BovwSettings
from hfr_core.features.bovw.histograms import HistogramLayout, normalize_histograms
from hfr_core.imaging.alignment import CROP_SIZE
from hfr_core.imaging.faces import Face, extract_face

PAPER_SETTINGS = BovwSettings()
WORD_COUNTS = [200, 400, 600, 800]
PCA_DIMENSIONS = [10, 20, 30, 40, 60, 80]
FOLD_COUNT = 5


class HistogramTransformer(TransformerMixin, BaseEstimator):
    """Visual-word histograms. Each input row is an image's index in the file `descriptors`, and its is_photo flag."""

    def __init__(self, descriptors: str = "", words: int = 2) -> None:
        self.descriptors, self.words = descriptors, words

    def fit(self, rows: np.ndarray, subjects: object = None) -> "HistogramTransformer":
        pool = np.load(self.descriptors, "r")[rows[:, 0]].reshape(-1, 128)
        sampled = np.random.default_rng(0).choice(pool, PAPER_SETTINGS.samples, replace=False).astype(np.float32)
        self.dictionary_ = KMeans(self.words, init="random", n_init=1, max_iter=50, random_state=0).fit(sampled)
        return self

    def transform(self, rows: np.ndarray) -> np.ndarray:
        stored = np.load(self.descriptors, "r")
        layout = HistogramLayout(PAPER_SETTINGS.layout, (CROP_SIZE, CROP_SIZE), PAPER_SETTINGS.phow)
        assignments = (self.dictionary_.predict(stored[index].astype(np.float32)) for index in rows[:, 0])
        return normalize_histograms(
            np.stack([layout.count_words(face, self.words) for face in assignments]), PAPER_SETTINGS.square_root
        )


def compute_mrr(pipeline: Pipeline, rows: np.ndarray, subjects: np.ndarray) -> float:
    """Return the mean reciprocal rank. `rows` must have exactly one photo of each subject."""
    points, is_photo = pipeline.transform(rows), rows[:, 1] == 1
    distances = cdist(points[~is_photo], points[is_photo])
    mate_distances = distances[subjects[~is_photo, None] == subjects[is_photo]]
    return float(np.mean(1 / (distances <= mate_distances[:, None]).sum(axis=1)))


def measure_grid_search(manifest: Path, directory: Path, use_cache: bool) -> tuple[float, list[float]]:
    """Return the seconds of the grid search, excluding descriptor extraction, and each candidate's MRR."""
    from cyvlfeat.sift import phow

    samples = select_training_samples(read_manifest(manifest))
    crops = [face.crop for sample in samples if isinstance(face := extract_face(sample.image, FaceSettings()), Face)]
    np.save(
        descriptor_file := directory / "descriptors.npy",
        [phow(crop, step=PAPER_SETTINGS.phow.step)[1] for crop in crops],
    )
    folds = [
        [list(map(samples.index, part)) for part in (fold.train, fold.test)]
        for fold in build_cross_validation_folds(samples, FOLD_COUNT, 0)
    ]
    steps = [
        ("histograms", HistogramTransformer(str(descriptor_file))),
        ("pca", PCA(random_state=0)),
        ("lda", LinearDiscriminantAnalysis()),
    ]
    search = GridSearchCV(
        Pipeline(steps, memory=str(directory / "cache") if use_cache else None),
        {"histograms__words": WORD_COUNTS, "pca__n_components": PCA_DIMENSIONS},
        scoring=compute_mrr,
        cv=folds,
        n_jobs=get_cpu_count(),
        refit=False,
        error_score="raise",
    )
    rows = np.array([[index, sample.is_photo] for index, sample in enumerate(samples)])
    start = time.perf_counter()
    search.fit(rows, np.array([sample.subject for sample in samples]))
    return time.perf_counter() - start, search.cv_results_["mean_test_score"].tolist()
