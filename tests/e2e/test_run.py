"""`hfr run` on an empty workspace: its result, and its records in the feature store, Prefect and MLflow."""

import mlflow
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image

from hfr_core import load_matcher
from hfr_core.evaluation.aggregation import summarize_folds
from hfr_core.evaluation.scoring import EvaluationCase, score_cases
from hfr_core.matching.matcher import Matcher
from tests.support.settings import SWEEP_SPACE, SWEEP_TRIAL_COUNT
from tests.support.workspaces import list_files, query_prefect, search_mlflow_runs, select_params

FOLD_COUNT = 3


@pytest.fixture
def hfr(trained_workspace):
    return trained_workspace.hfr


@pytest.fixture
def result(trained_workspace):
    return trained_workspace.results["run"]


@pytest.fixture
def client(result):
    mlflow.set_tracking_uri(result["mlflow"])
    mlflow.set_registry_uri(result["mlflow"])
    return mlflow.MlflowClient()


def test_sweep_starts_from_the_settings_has_no_duplicates_and_selects_the_best_trial(result):
    trials = result["sweep"]["trials"]
    assert trials[0]["choices"] == {"words": 64, "pca": 3, "layout": "spatial", "scorer.kind": "lda"}
    assert all(value in SWEEP_SPACE[key] for trial in trials for key, value in trial["choices"].items())
    assert len({tuple(sorted(trial["choices"].items())) for trial in trials}) == SWEEP_TRIAL_COUNT
    assert result["sweep"]["winner"] == max(trials, key=lambda trial: trial["mrr"])["choices"]
    assert (result["version"], result["alias"], result["live"]) == (1, "champion", True)


def test_starting_metrics_use_the_settings_of_the_first_trial(result, settings, faces, fold):
    matcher = Matcher.fit(settings.apply_overrides({"pca": 3}), faces)
    (outcome,) = score_cases([EvaluationCase("start", matcher, fold.test)], ())
    assert result["starting_metrics"] == pytest.approx(summarize_folds([outcome.scores], settings.report).metrics)


def test_special_characters_in_the_path_create_no_file_outside_the_workspace(hfr):
    assert list(hfr.workspace.parent.iterdir()) == [hfr.workspace]
    assert (hfr.workspace / "mlflow/mlflow.db").stat().st_size > 0


def test_champion_run_and_model_have_the_best_settings(client, result):
    version, winner = client.get_model_version_by_alias("hfr", "champion"), result["sweep"]["winner"]
    assert winner != result["sweep"]["trials"][0]["choices"]
    model = client.get_logged_model(version.source.removeprefix("models:/"))
    for params in (client.get_run(version.run_id).data.params, model.params):
        assert select_params(params, winner) == {key: str(value) for key, value in winner.items()}


def test_trials_share_descriptors_dictionaries_and_histograms(hfr, result):
    def list_shards(kind):
        return list((hfr.workspace / "features" / kind).rglob("*.parquet"))

    assert sum(pq.read_metadata(shard).num_rows for shard in list_shards("descriptors")) == 90  # no test image
    dictionary_count = len(SWEEP_SPACE["words"]) * FOLD_COUNT
    refit_count = len({64, result["sweep"]["winner"]["words"]})
    assert len(list_shards("dictionaries")) == dictionary_count + refit_count
    # Each dictionary and layout encodes the training images, the probes and the gallery. Each refit adds one array.
    assert len(list_shards("histograms")) <= dictionary_count * len(SWEEP_SPACE["layout"]) * 3 + 2


def test_prefect_records_each_stage(hfr):
    assert query_prefect(hfr, "SELECT state_type FROM flow_run ORDER BY created")[0] == ("COMPLETED",)
    rows = query_prefect(hfr, "SELECT name, state_type FROM task_run ORDER BY created")
    states = {name.rpartition("-")[0]: state for name, state in rows}
    assert all(states[stage] == "COMPLETED" for stage in ("extract", "sweep", "refit", "evaluate", "register"))


def test_mlflow_records_each_trial_as_a_child_run(client, result):
    parent = client.get_run(client.get_model_version("hfr", "1").run_id)
    assert parent.data.metrics["test_rank_1"] == result["report"]["metrics"]["rank_1"]
    children = search_mlflow_runs(client, f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    assert len(children) == SWEEP_TRIAL_COUNT
    for child in children:
        trial = result["sweep"]["trials"][int(child.info.run_name.split()[1]) - 1]
        assert child.data.params["channels.bovw.scorer.pca"] == str(trial["choices"]["pca"])
        assert child.data.metrics["validation_mrr"] == trial["mrr"]
        assert child.data.tags["data_fingerprint"] == result["extraction"]["fingerprint"]
        assert child.data.tags["synthetic"] == "true"
        assert [artifact.path for artifact in client.list_artifacts(child.info.run_id)] == ["validation_cmc.png"]


def test_mlflow_and_prefect_store_no_face_image_or_subject_id(hfr, result):
    files = list_files(hfr, "mlflow", "prefect")
    assert not [file for file in files if b"synthetic-00" in file.read_bytes()]
    (card,) = [file.read_text() for file in files if file.name == "card.md"]
    assert f"| Rank-1 | {result['report']['metrics']['rank_1']:.1%} |" in card
    images = [file for file in files if file.suffix in Image.registered_extensions()]
    assert {Image.open(file).info["Software"].split()[0] for file in images} == {"Matplotlib"}


def test_champion_loads_and_scores_as_a_pyfunc(yunet, hfr, client, result, fold, tmp_path):
    probes, gallery = ([str(fold.test[index].image.path) for index in rows] for rows in ((7, 2, 7), (0, 0, 5)))
    model = mlflow.pyfunc.load_model("models:/hfr@champion", dst_path=tmp_path)  # MLflow would decode the path's %20
    expected = load_matcher(hfr.workspace / "releases" / result["release"]).score(probes, gallery).diagonal()
    np.testing.assert_allclose(model.predict(pd.DataFrame({"probe": probes, "gallery": gallery})), expected, rtol=1e-4)


def test_rerun_extracts_nothing_and_returns_the_same_result(trained_workspace, result):
    rerun = trained_workspace.results["rerun"]
    assert (result["extraction"]["computed"], rerun["extraction"]["computed"]) == (90, 0)
    assert {**rerun, "extraction": None} == {**result, "extraction": None}
