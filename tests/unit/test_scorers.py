"""Each scorer against its explicit formula, and the computation of scores from templates."""

import itertools

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from hfr_core import HfrError
from hfr_core.config.schema import ScorerSettings
from hfr_core.matching.similarity import SubjectTemplates, compute_scores
from hfr_core.registry import SCORERS
from hfr_core.scorers import joint_bayesian
from hfr_core.scorers.base import LabeledVectors
from hfr_core.scorers.pca import compute_principal_axes


def generate_examples(subject_count, dimensions, image_counts=(2, 3, 5), seed=0):
    random = np.random.default_rng(seed)
    subjects = np.repeat(range(subject_count), np.resize(image_counts, subject_count))
    identity, variation = random.normal(size=(2, dimensions, dimensions))
    vectors = 3 * (random.normal(size=(subject_count, dimensions)) @ identity)[subjects]
    vectors += random.normal(size=(len(subjects), dimensions)) @ variation + 5
    return vectors, subjects, np.arange(len(subjects)) % 2 == 0


def fit_and_score(kind, data, x, y, pca=1000, ridge=1e-9):
    scorer = SCORERS.get_class(kind).fit(ScorerSettings(kind=kind, pca=pca, ridge=ridge), LabeledVectors(*data))
    return scorer.compute_templates(x, "probe") @ scorer.compute_templates(y, "gallery").T


def reduce_dimensions(data, ridge):
    """Return scikit-learn's full-rank PCA, the projected data, and the regularizer that docs/bovw.md defines."""
    pca = PCA(np.linalg.matrix_rank(data[0] - data[0].mean(axis=0)), svd_solver="full").fit(data[0])
    points = pca.transform(data[0])
    return pca.transform, points, ridge * points.var(axis=0).mean() * np.eye(points.shape[1])


# Many images in few dimensions; and so few images that the within-subject scatter is singular.
REGULAR_AND_SINGULAR = pytest.mark.parametrize(
    ("data", "ridge"),
    [(generate_examples(40, 6), 1e-9), (generate_examples(6, 30, image_counts=(2,)), 1e-3)],
    ids=["regular", "singular"],
)


def generate_test_vectors(data):
    return np.random.default_rng(1).normal(5, 4, (2, 7, data[0].shape[1]))


@pytest.mark.parametrize("shape", [(50, 8), (8, 50)])
def test_pca_matches_scikit_learn(shape):
    vectors = np.random.default_rng(0).normal(size=shape)
    axes = compute_principal_axes(vectors - vectors.mean(axis=0), 5)
    np.testing.assert_allclose(np.abs(PCA(5, svd_solver="full").fit(vectors).components_ @ axes), np.eye(5), atol=1e-8)


@pytest.mark.parametrize("shape", [(50, 8), (8, 50)])
def test_pca_is_limited_to_the_rank(shape):
    random = np.random.default_rng(0)
    vectors = (random.normal(size=(shape[0], 3)) @ random.normal(size=(3, shape[1]))).astype(np.float32)
    assert compute_principal_axes(vectors - vectors.mean(axis=0, dtype=float), 100).shape == (shape[1], 3)


def test_randomized_pca_matches_exact_pca(monkeypatch):
    vectors = np.random.default_rng(0).normal(size=(300, 200)) / np.arange(1, 201)
    exact = compute_principal_axes(vectors, 20)
    monkeypatch.setattr("hfr_core.scorers.pca.MAX_EXACT_SIZE", 100)
    np.testing.assert_allclose(np.abs(compute_principal_axes(vectors, 20).T @ exact), np.eye(20), atol=0.01)
    assert compute_principal_axes(vectors[:, :3] @ vectors[:3], 20).shape == (200, 3)


@pytest.mark.parametrize("subject_count", [4, 40])
def test_lda_matches_scikit_learn(subject_count):
    data = generate_examples(subject_count, 6, image_counts=(4, 5, 9))
    x, y = generate_test_vectors(data)
    reference = LinearDiscriminantAnalysis(solver="eigen").fit(*data[:2])
    expected = -cdist(reference.transform(x), reference.transform(y), "sqeuclidean")
    np.testing.assert_allclose(fit_and_score("lda", data, x, y), expected, rtol=1e-4)


@REGULAR_AND_SINGULAR
def test_lda_equals_equation_1(data, ridge):
    project, points, regularizer = reduce_dimensions(data, ridge)
    groups = [points[data[1] == subject] for subject in set(data[1])]
    between = sum(len(group) * np.outer(group.mean(0), group.mean(0)) for group in groups) / len(points)
    within = sum((group - group.mean(0)).T @ (group - group.mean(0)) for group in groups) / len(points) + regularizer
    values, vectors = np.linalg.eig(np.linalg.solve(within, between))
    axes = vectors[:, np.argsort(-values.real)[: len(groups) - 1]].real
    axes /= np.sqrt(np.diag(axes.T @ within @ axes))
    x, y = generate_test_vectors(data)
    expected = -cdist(project(x) @ axes, project(y) @ axes, "sqeuclidean")
    np.testing.assert_allclose(fit_and_score("lda", data, x, y, ridge=ridge), expected, rtol=1e-6)


@REGULAR_AND_SINGULAR
def test_kissme_equals_its_formula_over_explicit_pairs(data, ridge):
    project, points, regularizer = reduce_dimensions(data, ridge)
    _, subjects, is_photo = data
    pairs = {True: [], False: []}
    for i, j in itertools.product(np.flatnonzero(~is_photo), np.flatnonzero(is_photo)):
        pairs[subjects[i] == subjects[j]].append(np.outer(points[i] - points[j], points[i] - points[j]))
    genuine, impostor = (np.linalg.inv(np.mean(pairs[same], axis=0) + regularizer) for same in (True, False))
    values, vectors = np.linalg.eigh(genuine - impostor)
    metric = vectors @ np.diag(values.clip(0)) @ vectors.T
    x, y = generate_test_vectors(data)
    expected = [[-(a - b) @ metric @ (a - b) for b in project(y)] for a in project(x)]
    np.testing.assert_allclose(fit_and_score("kissme", data, x, y, ridge=ridge), expected, rtol=1e-6)


@REGULAR_AND_SINGULAR
def test_joint_bayesian_equals_the_log_likelihood_ratio(data, ridge):
    project, points, _ = reduce_dimensions(data, ridge)
    identity, variation = joint_bayesian.estimate_covariances(LabeledVectors(points, *data[1:]), ridge)
    total = identity + variation
    same = multivariate_normal(cov=np.block([[total, identity], [identity, total]]))
    marginal = multivariate_normal(cov=total)
    x, y = generate_test_vectors(data)
    expected = [
        [same.logpdf([*a, *b]) - marginal.logpdf(a) - marginal.logpdf(b) for b in project(y)] for a in project(x)
    ]
    np.testing.assert_allclose(fit_and_score("joint_bayesian", data, x, y, ridge=ridge), expected, rtol=1e-6)


def test_joint_bayesian_converges_to_the_closed_form_for_balanced_data():
    random = np.random.default_rng(0)
    points = random.normal(size=(200, 1, 4)) * [3, 2, 2, 1] + random.normal(size=(200, 3, 4))
    points -= points.mean(axis=(0, 1))
    means = points.mean(axis=1)
    residuals = (points - means[:, None]).reshape(-1, 4)
    variation = residuals.T @ residuals / (200 * 2)
    training = LabeledVectors(points.reshape(-1, 4), np.repeat(range(200), 3), np.arange(600) % 3 == 0)
    expected = (means.T @ means / 200 - variation / 3, variation)
    np.testing.assert_allclose(joint_bayesian.estimate_covariances(training, 1e-9), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["lda", "kissme", "joint_bayesian"])
def test_quadratic_scores_are_symmetric_and_ignore_example_order(kind):
    data = generate_examples(20, 6)
    x, y = generate_test_vectors(data)
    order = np.random.default_rng(0).permutation(len(data[0]))
    np.testing.assert_allclose(
        fit_and_score(kind, data, x, y), fit_and_score(kind, [part[order] for part in data], y, x).T
    )


def test_subject_score_is_the_maximum_over_its_photos():
    gallery = SubjectTemplates(["b", "a", "b"], np.array([[1.0, 0], [2, 2], [0, 5]]))
    assert gallery.ids.tolist() == ["a", "b"]
    assert gallery.score(np.array([[1.0, 0], [0, 1]])).tolist() == [[2, 1], [2, 5]]


def test_non_finite_scores_are_rejected():
    with pytest.raises(HfrError, match="not finite"):
        compute_scores(np.array([[np.nan]]), np.ones((1, 1)))
