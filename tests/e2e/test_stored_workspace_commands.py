"""Backward compatibility: the commands work in a workspace that release 0.6.0 (commit 35be8b6) wrote."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.backups import unpack_stored_workspace
from tests.support.commands import SINGLE_CPU_VARIABLES, HfrCommand
from tests.support.settings import SMALL_BOVW_FLAGS
from tests.support.workspaces import create_mlflow_client


@pytest.fixture
def expected(tmp_path):
    return unpack_stored_workspace(tmp_path)


def test_status_and_audit_give_stored_results(expected, tmp_path):
    hfr = HfrCommand(tmp_path / "workspace")
    status = hfr.run_json("status")
    assert {key: status[key] for key in expected["status"]} == expected["status"]
    assert hfr.run_json("audit", "--anchor", expected["anchor"])["intact"]


def test_stored_model_recalibrates_and_mlflow_and_prefect_keep_their_runs(expected, tmp_path, small_manifest):
    hfr, live_release = HfrCommand(tmp_path / "workspace", **SINGLE_CPU_VARIABLES), expected["status"]["release"]
    hfr("synthesize", tmp_path / "faces", "--subjects", 40, "--seed", 3)
    model = hfr.workspace / "releases" / live_release
    hfr("evaluate", tmp_path / "faces/manifest.csv", "--model", model, "--out", tmp_path / "report")
    promotion = hfr.run_json("promote", 2, "--report", tmp_path / "report")  # loads version 2 from MLflow's artifacts
    assert promotion["release"] == live_release
    verdict = hfr.run_json(
        "verify", tmp_path / "probe.png", "--subject", "synthetic-0003", "--landmarks", expected["landmarks"]
    )
    assert (verdict["match"], verdict["false_match_rate"]) == (expected["verdict"]["match"], 0.01)
    client = create_mlflow_client(hfr)
    assert len(client.search_runs([client.get_experiment_by_name("hfr").experiment_id], "tags.gate = 'refused'")) == 1

    hfr("extract", small_manifest, *SMALL_BOVW_FLAGS)
    with closing(sqlite3.connect(hfr.workspace / "prefect/prefect.db")) as connection:
        assert connection.execute("SELECT state_type FROM flow_run").fetchall() == [("COMPLETED",)] * 3
