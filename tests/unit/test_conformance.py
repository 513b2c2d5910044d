"""The behavior that every registered scorer and feature must have."""

import pickle

import numpy as np
import pytest
import safetensors.numpy

from hfr_core import HfrError
from hfr_core.config.overrides import load_settings
from hfr_core.config.schema import FaceSettings, PortraitSettings
from hfr_core.features.extraction import extract_features
from hfr_core.imaging.faces import extract_face
from hfr_core.plugins import Feature, FitContext, LabeledVectors, Scorer
from hfr_core.registry import FEATURES, SCORERS
from hfr_core.training.trainer import LOCAL_TRAINER

FAST_FEATURE_OVERRIDES = {
    "adapted": {"backbone": "dlib", "weights": "random", "tuning.steps": 1, "tuning.batch": 2},
    "frozen": {"backbone": "lightcnn9", "weights": "random"},
    "photo": {"backbone": "dlib", "weights": "random"},
    "bovw": {"words": 16, "samples": 1000},
    "dense": {"words": 8},
    "network": {"backbone": "lightcnn9", "weights": "random", "tuning.steps": 0},
    "onnx": {"mean": 0, "scale": 255},
}


def generate_pairs(subject_count, dimensions):
    """Return a photo and then a probe vector for each subject."""
    random = np.random.default_rng(0)
    subjects = np.arange(subject_count).repeat(2)
    vectors = 3 * random.normal(size=(subject_count, dimensions))[subjects]
    return LabeledVectors(vectors + random.normal(size=vectors.shape), subjects, np.arange(len(subjects)) % 2 == 0)


def fit_scorer(kind, examples, **overrides):
    scorer_class = SCORERS.get_class(kind)
    return scorer_class.fit(scorer_class.settings_class(kind=kind, **overrides), examples)


def score_vectors(scorer, probes, gallery):
    return scorer.compute_templates(probes, "probe") @ scorer.compute_templates(gallery, "gallery").T


def reload_component(component):
    arrays = {key: np.ascontiguousarray(array) for key, array in component.get_arrays().items()}
    return type(component).load(component.settings, safetensors.numpy.load(safetensors.numpy.save(arrays)))


def write_flattening_model(path):
    from onnx import TensorProto, helper

    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 8, 8])
    vector = helper.make_tensor_value_info("vector", TensorProto.FLOAT, [1, 192])
    graph = helper.make_graph([helper.make_node("Flatten", ["image"], ["vector"])], "flatten", [image], [vector])
    path.write_bytes(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    )
    return path


@pytest.mark.parametrize("kind", SCORERS.list_kinds())
class TestEveryScorer:
    def test_templates_have_the_declared_length_and_survive_serialization(self, kind):
        examples = generate_pairs(20, 6)
        scorer = fit_scorer(kind, examples)
        assert isinstance(scorer, Scorer)
        for side in ("probe", "gallery"):
            templates = scorer.compute_templates(examples.vectors, side)
            assert templates.shape == (40, scorer.template_length)
            for copy in (reload_component(scorer), pickle.loads(pickle.dumps(scorer)), fit_scorer(kind, examples)):
                np.testing.assert_allclose(copy.compute_templates(examples.vectors, side), templates, atol=1e-6)

    def test_mates_of_unseen_subjects_rank_first(self, kind):
        examples = generate_pairs(80, 12)
        scorer = fit_scorer(kind, LabeledVectors(*(array[:120] for array in examples)))
        scores = score_vectors(scorer, examples.vectors[121::2], examples.vectors[120::2])
        assert np.mean(scores.argmax(axis=1) == np.arange(20)) >= 0.9

    def test_scores_ignore_the_order_of_examples(self, kind):
        examples = generate_pairs(20, 6)
        order = np.random.default_rng(0).permutation(40)
        scorers = fit_scorer(kind, examples), fit_scorer(kind, LabeledVectors(*(array[order] for array in examples)))
        np.testing.assert_allclose(*(score_vectors(scorer, *[examples.vectors] * 2) for scorer in scorers), atol=1e-4)

    @pytest.mark.parametrize("ridge", [1e-9, 1e-3])
    def test_degenerate_examples_give_finite_scores(self, kind, ridge):
        examples = generate_pairs(5, 40)
        for degenerate in (
            examples._replace(vectors=examples.vectors[::2].repeat(2, axis=0)),  # no within-subject variation
            examples._replace(vectors=np.outer(examples.vectors[:, 0], np.ones(40))),  # rank 1
            examples._replace(subjects=np.array([0, 0, 1, 1, 2, 3, 4, 5, 6, 7])),  # unpaired subjects
        ):
            assert np.isfinite(score_vectors(fit_scorer(kind, degenerate, ridge=ridge), *[examples.vectors] * 2)).all()

    def test_constant_examples_are_rejected_unless_nothing_is_learned(self, kind):
        examples = generate_pairs(2, 9)._replace(vectors=np.ones((4, 9)))
        if SCORERS.get_class(kind).learns_from_examples:
            with pytest.raises(HfrError, match="same features"):
                fit_scorer(kind, examples)
        else:
            assert fit_scorer(kind, LabeledVectors(*(array[:1] for array in examples))).template_length > 0


@pytest.mark.parametrize("kind", FEATURES.list_kinds())
def test_feature_vectors_are_equal_from_files_from_the_store_and_after_serialization(
    kind, yunet, fold, store, tmp_path
):
    overrides = {"feature.kind": kind, **FAST_FEATURE_OVERRIDES.get(kind, {})}
    if kind == "onnx":
        overrides["file"] = write_flattening_model(tmp_path / "model.onnx")
    settings = load_settings("bovw", overrides=overrides)
    faces = extract_features(fold.train[:10], settings, store)
    feature_class, feature_settings = FEATURES.get_class(kind), settings.channels["bovw"].feature
    assert isinstance(feature_class.describe_origin(feature_settings), dict)
    feature = feature_class.fit(feature_settings, FitContext(settings, faces, LOCAL_TRAINER))
    assert isinstance(feature, Feature)

    subset = faces.select_subset(faces.samples[:2])
    expected = feature.encode_stored(subset)
    assert expected.ndim == 2 and np.isfinite(expected).all() and (expected[0] != expected[1]).any()
    views = [view for view in settings.views if isinstance(view, PortraitSettings)]
    decoded = [extract_face(sample.image, FaceSettings(), *views) for sample in subset.samples]
    for copy in (feature, reload_component(feature), pickle.loads(pickle.dumps(feature))):
        np.testing.assert_allclose(copy.encode_faces(decoded), expected, atol=1e-5)
