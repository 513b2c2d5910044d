"""Training and evaluation through the public Python API."""

import json

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

import hfr_core
from hfr_core import HfrError
from hfr_core.matching.calibration import load_calibration
from hfr_core.plugins import BaseScorer, PortraitFeature, register_feature, register_scorer
from hfr_core.registry import FEATURES

SETTINGS = {"words": 64, "samples": 8000, "layout": "spatial", "square_root": True, "pca": 30}


@pytest.fixture(scope="module")
def workspace_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("api")


@pytest.fixture(autouse=True)
def workspace_variable(workspace_directory, monkeypatch):
    monkeypatch.setenv("HFR_WORKSPACE", str(workspace_directory))


@pytest.fixture(scope="module")
def report(matcher, manifest, workspace_directory):
    return hfr_core.evaluate_matcher(matcher, manifest, name="<b>ours</b>", workspace=workspace_directory)


def test_train_matcher_from_dataframe_equals_fit_and_saves_metadata(manifest, matcher, report, tmp_path, monkeypatch):
    monkeypatch.chdir(manifest.parent)
    trained = hfr_core.train_matcher(pd.read_csv(manifest), "bovw", SETTINGS, out=str(tmp_path))
    assert trained.id == matcher.id == hfr_core.load_matcher(tmp_path).id
    assert f"| Rank-1 | {report.metrics['rank_1']:.1%} |" in (tmp_path / "card.md").read_text()
    assert load_calibration(tmp_path, matcher.id).subjects == 12
    assert hfr_core.evaluate_matcher(tmp_path, manifest).metrics == report.metrics


def test_evaluate_preset_on_manifest_split_equals_evaluate_matcher(manifest, report):
    result = hfr_core.evaluate_preset("bovw", str(manifest), SETTINGS, against=report, by="modality")
    assert (result.metrics, set(result.comparison.differences.values())) == (report.metrics, {0})
    assert list(result.breakdown["modality"].groups) == ["nir", "sketch"]
    assert result.to_dataframe().loc["mrr", "baseline"] == report.metrics["mrr"]


def test_report_converts_to_dataframe_and_escaped_html(report):
    table = report.to_dataframe()
    assert table.loc["rank_1"].tolist() == [report.metrics["rank_1"], *report.intervals["rank_1"]]
    assert np.isnan(table.loc["vr_at_far_0.001", "value"])
    page = BeautifulSoup(report._repr_html_(), "html.parser")
    assert (len(page("table")), len(page("img")), page("b")) == (1, 1, [])
    assert "<b>ours</b>. Synthetic faces: 36 probes, gallery of 12" in page.text
    assert len(repr(report)) < 500


def test_saved_report_loads_with_equal_content(report, tmp_path):
    report.save(str(tmp_path))
    assert json.loads((tmp_path / "report.json").read_text()) == report.model_dump(mode="json")
    loaded = hfr_core.load_report(tmp_path)
    assert loaded.model_dump(exclude={"files"}) == report.model_dump(exclude={"files"})
    np.testing.assert_array_equal(loaded.scores[0].values, report.scores[0].values)
    assert report.compare(tmp_path).comparison.rank_1_sign_test.p == 1


def test_erased_subject_is_excluded_from_training_and_evaluation(manifest, matcher, tmp_path):
    hfr_core.train_matcher(manifest, "bovw", SETTINGS, workspace=tmp_path)
    hfr_core.open_gallery(tmp_path).erase("synthetic-0000")
    retrained = hfr_core.train_matcher(manifest, "bovw", SETTINGS, workspace=tmp_path)
    assert len(retrained.training.subjects) == len(matcher.training.subjects) - 1
    assert hfr_core.evaluate_preset("bovw", manifest, SETTINGS, workspace=tmp_path).folds[0].matcher == retrained.id


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"pca": 3}}, "already trained, so 'pca' has no effect"),
        ({"splits": "splits.csv"}, "takes no `splits=`"),
        ({"unmated": 2}, "`unmated=`: Input should be less than"),
        ({"distractor": "other.csv"}, "`distractor=`: Extra inputs"),
        ({"against": 3}, "not int"),
        ({"by": "age"}, "no attribute 'age' for `by=`"),
    ],
)
def test_invalid_options_raise_error_that_names_parameter(options, message, matcher, manifest):
    with pytest.raises(HfrError, match=message):
        hfr_core.evaluate_matcher(matcher, manifest, **options)


def test_arguments_of_wrong_type_raise_hfr_error(manifest):
    with pytest.raises(HfrError, match="not DataFrame"):
        hfr_core.evaluate_preset(pd.read_csv(manifest), "dense")
    with pytest.raises(HfrError, match="not NoneType"):
        hfr_core.evaluate_matcher(None, manifest)


@pytest.mark.parametrize("workspace", ["sqlite"], indirect=True)
def test_search_accepts_numpy_integer_top_k(gallery, fold):
    assert len(gallery.search(fold.test[2].image, np.int64(2)).candidates) == 2


def test_score_of_crops_equals_product_of_templates(matcher, fold):
    paths = [sample.image.path for sample in fold.test[:3]]
    probes, photos = (matcher.embed_images(paths, side, cropped=True) for side in ("probe", "gallery"))
    np.testing.assert_array_equal(matcher.score(paths, paths, cropped=True), probes @ photos.T)


def test_incomplete_plugins_are_rejected(manifest):
    with pytest.raises(HfrError, match="must define: compute_templates, fit, template_length"):
        register_scorer("incomplete")(type("Incomplete", (BaseScorer,), {}))

    class Volumetric(PortraitFeature):
        def embed(self, portraits):
            return np.stack(portraits)[:, ::16, ::16, 0]

    class Stateful(Volumetric):
        @classmethod
        def fit(cls, settings, context):
            (feature := cls(settings)).mean = np.zeros(3)
            return feature

    for cls, message in ((Volumetric, r"must return \(faces, dimensions\)"), (Stateful, "mean would not be saved")):
        register_feature("faulty")(cls)
        try:
            with pytest.raises(HfrError, match=message):
                hfr_core.train_matcher(manifest, "bovw", {"feature.kind": "faulty"})
        finally:
            del FEATURES._registrations["faulty"]
