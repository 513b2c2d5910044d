"""hfr on external servers: S3, PostgreSQL, MLflow, Prefect, and two Ray nodes without a shared file system."""

import json
import os
import subprocess
from contextlib import suppress

import httpx
import numpy as np
import onnx
import pytest

from hfr_core import load_matcher
from hfr_core.cache.store import FeatureStore
from hfr_core.config.overrides import load_settings
from hfr_core.datasets.manifests import read_manifest
from hfr_core.datasets.protocols import split_holdout
from hfr_core.evaluation.aggregation import compute_fold_rates
from hfr_core.evaluation.model_selection import build_validation_folds, run_trial
from hfr_core.evaluation.scoring import EvaluationCase, score_cases
from hfr_core.features.extraction import extract_features
from hfr_core.matching.matcher import Matcher
from hfr_core.storage.tensors import parse_metadata
from tests.support.commands import HfrCommand
from tests.support.paths import ROOT, get_session_directory
from tests.support.processes import wait_until
from tests.support.servers import (
    HOST,
    SECRET,
    Servers,
    is_responding,
    is_running_task,
    kill_process_tree,
    reserve_closed_address,
)
from tests.support.settings import DENSE_FLAGS, SMALL_BOVW_OVERRIDES, TINY_DVG_OVERRIDES, build_set_flags

DATABASE_NAMES = ("gallery", "mlflow", "prefect")
RUN_OVERRIDES = [*SMALL_BOVW_OVERRIDES, "sweep.space={words: [64, 32], pca: [30, 10]}", "folds=2", "folds_used=1"]
RUN_FLAGS = ["--preset", "bovw", *build_set_flags(*RUN_OVERRIDES)]


class Cluster(Servers):
    def start_worker(self):
        self.worker = self.start_ray_worker(self.hidden_directory, "--num-gpus=1")  # a logical GPU

    def restart_worker_during(self, task_title, command):
        """Kill the worker node as soon as it runs `task_title` for the process `command`, and start a new one."""
        wait_until(lambda: is_running_task(self.worker, task_title) or command.poll() is not None, 300, 0.05)
        assert command.poll() is None, command.stderr.read()
        kill_process_tree(self.worker)
        self.start_worker()


@pytest.fixture(scope="module")
def database_urls(program, postgresql):
    """The databases that infra/databases.sql creates, by name."""
    passwords = {f"{name.upper()}_DB_PASSWORD": SECRET for name in DATABASE_NAMES}
    psql = [program("psql"), "-h", postgresql.directory, "-U", "root", "-d", "postgres", "-v", "ON_ERROR_STOP=1", "-q"]
    subprocess.run([*psql, "-f", ROOT / "infra/databases.sql"], env=os.environ | passwords, check=True)
    yield {name: f"postgresql://{name}@/{name}?host={postgresql.directory}" for name in DATABASE_NAMES}
    for name in DATABASE_NAMES:
        subprocess.run([*psql, "-c", f"DROP DATABASE {name} WITH (FORCE)", "-c", f"DROP ROLE {name}"], check=True)


@pytest.fixture(scope="module")
def cluster(program, database_urls, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("servers")) as cluster:
        cluster.start_prefect(database_urls["prefect"])
        cluster.start_mlflow(database_urls["mlflow"])
        cluster.variables["HFR_GALLERY_URL"] = database_urls["gallery"]
        cluster.start_s3(program("weed"))
        cluster.head = cluster.start_ray_head()
        cluster.hidden_directory = get_session_directory(tmp_path_factory)
        cluster.start_worker()
        urls = [cluster.variables[name] for name in ("HFR_MLFLOW_URL", "HFR_PREFECT_URL")]
        wait_until(lambda: all(map(is_responding, urls)), interval=0.2)
        yield cluster


@pytest.fixture(scope="module")
def bucket(cluster):
    with cluster.open_bucket() as bucket:
        return bucket


@pytest.fixture
def hfr(cluster, tmp_path):
    """A new client machine: its local workspace is empty."""
    return HfrCommand(tmp_path / "workspace", **cluster.variables)


@pytest.fixture(scope="module")
def run_workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("driver")


@pytest.fixture(scope="module")
def result(cluster, run_workspace, large_manifest):
    """The output of an `hfr run` whose worker node was killed during the extraction and during the sweep."""
    with HfrCommand(run_workspace, **cluster.variables).start("run", large_manifest, *RUN_FLAGS, "--json") as run:
        try:
            cluster.restart_worker_during("_apply", run)
            cluster.restart_worker_during("ImplicitFunc", run)
            stdout, stderr = run.communicate(timeout=300)
        finally:
            run.kill()
    assert run.returncode == 0, stderr
    return json.loads(stdout)


def flatten_weights(matcher):
    graph = onnx.load_from_string(matcher.channels["network"].feature.weights["graph"].tobytes()).graph
    return np.concatenate([onnx.numpy_helper.to_array(tensor).ravel() for tensor in graph.initializer])


def test_run_with_killed_workers_equals_a_single_process(result, run_workspace, large_manifest, bucket, tmp_path):
    settings = load_settings("bovw", (), RUN_OVERRIDES)
    fold = split_holdout(read_manifest(large_manifest), settings)
    faces = extract_features(fold.train, settings, FeatureStore(tmp_path))
    assert len(result["sweep"]["trials"]) == 4
    for trial in result["sweep"]["trials"]:
        expected = run_trial(trial["choices"], settings, build_validation_folds(faces, settings))
        assert trial["mrr"] == pytest.approx(expected.metrics["mrr"])
    matcher = Matcher.fit(settings.apply_overrides(result["sweep"]["winner"]), faces)
    assert matcher.id == result["release"] == load_matcher(bucket / "hfr/releases" / matcher.id).id
    (outcome,) = score_cases([EvaluationCase("1", matcher, fold.test)])
    assert compute_fold_rates(outcome.scores, settings.report) == pytest.approx(result["report"]["folds"][0]["metrics"])
    assert {path.name for path in run_workspace.iterdir()} == {"logs", "prefect"}


def test_external_servers_store_the_run_and_require_credentials(cluster, result):
    mlflow_url, prefect_url = (cluster.variables[f"HFR_{name}_URL"] for name in ("MLFLOW", "PREFECT"))
    champion_url = f"{mlflow_url}/api/2.0/mlflow/registered-models/alias?name=hfr&alias=champion"
    assert httpx.get(champion_url, auth=("admin", SECRET)).json()["model_version"]["version"] == "1"
    flow_runs_url, flow_filter = f"{prefect_url}/api/flow_runs/filter", {"flows": {"name": {"any_": ["hfr-run"]}}}
    flow_runs = httpx.post(flow_runs_url, json=flow_filter, auth=("hfr", SECRET)).json()
    assert [run["state_type"] for run in flow_runs] == ["COMPLETED"]
    assert httpx.get(champion_url).status_code == httpx.post(flow_runs_url).status_code == 401
    assert httpx.get(f"http://{HOST}:{cluster.agent_port}/api/healthz").status_code == 200  # the Kubernetes probe


def test_status_is_available_on_another_machine(hfr, result):
    status = hfr.run_json("status")
    assert (status["release"], status["runs"][-1]["outcome"]) == (result["release"], "live")  # the oldest run
    assert status["pages"]["mlflow"] == {"url": hfr.env["HFR_MLFLOW_URL"], "state": "named"}


def test_retraining_from_two_machines_is_serialized(cluster, result, large_manifest, tmp_path):
    processes = [
        HfrCommand(tmp_path / name, **cluster.variables).start("retrain", large_manifest, *RUN_FLAGS)
        for name in ("first", "second")
    ]
    outputs = sorted((process.communicate(timeout=300) for process in processes), key=lambda output: output[0])
    (first_stdout, _), (second_stdout, second_stderr) = outputs
    assert "of which 0 were new.\nLive. The training images and the settings give the live model again." in first_stdout
    assert second_stdout.startswith("Unchanged.")
    assert "Waiting for another run" in second_stderr


def test_distributed_training_resumes_after_a_kill_and_equals_a_single_process(
    dlib_file, cluster, hfr, bucket, small_manifest, tmp_path
):
    step_count = 40
    overrides = [*TINY_DVG_OVERRIDES, "precision=float32", "loss=paper", "generated=0", f"tuning.steps={step_count}"]
    options = ["--preset", "dvg-small", *build_set_flags(*overrides, "checkpoint_seconds=0", "gpus=0", "workers=2")]
    history_lengths = []  # of each checkpoint that was read; training saves one every 10 steps

    def has_checkpoint(history_length):
        with suppress(FileNotFoundError):  # the checkpoint is deleted when training ends
            for file in (bucket / "hfr/features/networks").glob("*/checkpoint.*"):
                history_lengths.append(len(parse_metadata(file.read_bytes())["history"]))
        return max(history_lengths, default=0) >= history_length or training.poll() is not None

    with hfr.start("train", small_manifest, "--out", "s3://faces/model", *options) as training:
        try:
            wait_until(lambda: has_checkpoint(2), 300, 0.5)
            cluster.restart_worker_during("RayTrainWorker", training)
            wait_until(lambda: has_checkpoint(3), 300, 1)
            _, stderr = training.communicate(timeout=300)
        finally:
            training.kill()
    assert training.returncode == 0, stderr
    assert history_lengths == sorted(history_lengths), "training restarted from step 0"

    settings = load_settings("dvg-small", (), overrides)
    samples = split_holdout(read_manifest(small_manifest), settings).train
    faces = extract_features(samples, settings, FeatureStore(tmp_path / "store"))
    initial, expected = (
        flatten_weights(Matcher.fit(settings.apply_overrides({"tuning.steps": steps}), faces))
        for steps in (0, step_count)
    )
    actual = flatten_weights(load_matcher(bucket / "model"))
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected - initial)


def test_gpu_trials_run_on_the_node_with_a_gpu(dlib_file, cluster, hfr, small_manifest):
    overrides = build_set_flags(*TINY_DVG_OVERRIDES, "generated=0", "rungs=[0.2]", "sweep.space={shift: [5, 1]}")
    nodes, used_nodes = {"head": cluster.head, "worker": cluster.worker}, set()
    with hfr.start("sweep", small_manifest, "--preset", "dvg-small", *overrides) as sweep:

        def poll_nodes():
            used_nodes.update(name for name, node in nodes.items() if is_running_task(node, "ImplicitFunc"))
            return sweep.poll() is not None

        wait_until(poll_nodes, 300, 0.3)
        assert sweep.returncode == 0, sweep.stderr.read()
    assert used_nodes == {"worker"}


def test_invalid_environment_variable_is_named_in_the_error(cluster, manifest, result, tmp_path):
    def get_error(*command, **variables):
        return HfrCommand(tmp_path, **cluster.variables | variables)(*command, status=1).stderr

    assert "MLFLOW_TRACKING_PASSWORD" in get_error("promote", 1, MLFLOW_TRACKING_PASSWORD="wrong")
    assert "PREFECT_API_AUTH_STRING" in get_error("extract", manifest, *DENSE_FLAGS, PREFECT_API_AUTH_STRING="wrong")
    with reserve_closed_address() as address:
        assert "HFR_RAY_ADDRESS" in get_error("serve", HFR_RAY_ADDRESS=address)
    assert "is not in s3://faces/other/releases" in get_error("status", HFR_STORE_URL="s3://faces/other")
    assert "Set HFR_STORE_URL" in get_error("extract", manifest, *DENSE_FLAGS, HFR_STORE_URL="")
