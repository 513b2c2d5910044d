"""`hfr sweep`: under `uv run`, and with a failing trial."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support.commands import SINGLE_CPU_VARIABLES
from tests.support.paths import BIN, ROOT
from tests.support.settings import SMALL_BOVW_FLAGS, build_set_flags
from tests.support.workspaces import assert_not_logged, create_mlflow_client, search_mlflow_runs


@pytest.fixture
def hfr(trained_hfr):
    trained_hfr.env |= SINGLE_CPU_VARIABLES
    return trained_hfr


def test_sweep_under_uv_run_uploads_no_file_and_restores_a_deleted_experiment(hfr, manifest, tmp_path):
    uv = shutil.which("uv", path=f"{ROOT}/.uv/bin:{os.environ['PATH']}") or pytest.skip("needs uv")
    client = create_mlflow_client(hfr)
    client.delete_experiment(client.get_experiment_by_name("hfr").experiment_id)
    (project := tmp_path / "project").mkdir()
    (project / "private.txt").write_text("private")
    options = [*SMALL_BOVW_FLAGS, *build_set_flags("sweep.space={pca: [3, 10]}"), "--json"]
    command = [uv, "run", "--offline", "--no-project", "--python", BIN / "python", BIN / "hfr", "sweep", manifest]

    sweep = subprocess.run([*command, *options], cwd=project, env=hfr.env, capture_output=True, text=True, timeout=400)

    assert sweep.returncode == 0, sweep.stderr
    assert_not_logged(hfr, b"_ray_pkg_")
    assert "Restored the deleted MLflow experiment" in sweep.stderr
    assert "sweep.space excludes pca=30, so the sweep starts from pca=3." in sweep.stderr
    assert client.get_run(client.get_model_version("hfr", "1").run_id).info.lifecycle_stage == "active"
    (run,) = search_mlflow_runs(client, "run_name = 'sweep'")
    trials = json.loads(sweep.stdout)["sweep"]["trials"]
    assert [trial["choices"]["pca"] for trial in trials] == [3, 10]
    assert (run.data.params["channels.bovw.scorer.pca"], run.data.metrics["validation_mrr"]) == ("10", trials[1]["mrr"])


def test_trial_error_is_printed_and_not_logged(hfr, manifest):
    stderr = hfr("sweep", manifest, "--preset", "bovw", *build_set_flags("samples=90", "trials=2"), status=1).stderr
    assert "Lower `words`" in stderr
    assert_not_logged(hfr, b"Lower `words`")  # the messages of HfrError may contain subject ids
