"""`hfr schedule`: its runs, and its restarts against a Prefect server that outlives it."""

import os
import signal
from contextlib import contextmanager
from datetime import datetime
from itertools import pairwise

import httpx
import pytest

from flows.integrations.dashboards import USER
from flows.integrations.prefect.server import start_prefect_server
from hfr_core.storage.workspace import Workspace
from tests.support.commands import HfrCommand
from tests.support.processes import wait_until
from tests.support.servers import HOST, SECRET, find_free_ports
from tests.support.settings import DENSE_FLAGS
from tests.support.workspaces import create_mlflow_client, query_prefect


@pytest.fixture
def hfr(scheduled_workspace, tmp_path):
    return scheduled_workspace.copy_to(tmp_path / "workspace")


@pytest.fixture
def prefect_api(tmp_path):
    (port,), environment = find_free_ports(1), os.environ.copy()
    with start_prefect_server(Workspace(tmp_path / "server"), "record", port, SECRET):
        os.environ.clear()
        os.environ.update(environment)
        with httpx.Client(base_url=f"http://{HOST}:{port}/api", auth=(USER, SECRET), timeout=120) as client:
            client.get("/health").raise_for_status()
            yield client


def test_schedule_trains_once_and_skips_unchanged_data(scheduled_workspace, hfr):
    assert "Live. There was no champion." in scheduled_workspace.results["stdout"]
    assert "Unchanged." in scheduled_workspace.results["stdout"]
    assert "Traceback" not in scheduled_workspace.results["stderr"]
    assert len(create_mlflow_client(hfr).search_model_versions()) == 1


def test_scheduled_runs_do_not_overlap(hfr):
    query = "SELECT start_time, end_time FROM flow_run WHERE auto_scheduled AND state_type = 'COMPLETED' ORDER BY 1"
    intervals = [tuple(map(datetime.fromisoformat, row)) for row in query_prefect(hfr, query)]
    assert len(intervals) >= 2
    assert all(end <= next_start for (_, end), (next_start, _) in pairwise(intervals))


def test_second_schedule_is_rejected(scheduled_workspace):
    assert "Another `hfr schedule`" in scheduled_workspace.results["duplicate_stderr"]


def test_schedule_without_a_preset_names_the_preset_of_the_live_model(scheduled_workspace):
    assert "add --preset bovw" in scheduled_workspace.results["duplicate_stderr"]
    assert "--preset" not in scheduled_workspace.results["stderr"]


def test_status_does_not_report_a_killed_run_as_running(hfr):
    assert hfr.run_json("status")["runs"][0]["outcome"] != "running"


def test_status_of_an_empty_workspace_reports_no_live_model(tmp_path):
    assert "No model is live" in HfrCommand(tmp_path)("status").stdout


def test_restart_resumes_a_stopped_schedule_but_not_a_paused_one(prefect_api, manifest, tmp_path):
    variables = {"HFR_PREFECT_URL": prefect_api.base_url, "PREFECT_API_AUTH_STRING": f"{USER}:{SECRET}"}
    hfr = HfrCommand(tmp_path / "workspace", **variables)

    def read_deployment():
        return next(iter(prefect_api.post("/deployments/filter").json()), {"schedules": []})

    def read_state():
        deployment = read_deployment()
        return deployment["paused"], [schedule["active"] for schedule in deployment["schedules"]]

    @contextmanager
    def run_schedule(hour):
        cron = f"0 {hour} 29 2 *"
        with hfr.start("schedule", manifest, "--cron", cron, *DENSE_FLAGS) as process:
            try:
                first_line = process.stdout.readline()
                assert first_line, process.stderr.read()
                wait_until(lambda: [s["schedule"]["cron"] for s in read_deployment()["schedules"]] == [cron], 120, 0.2)
                wait_until(lambda: read_deployment()["status"] == "READY", interval=0.2)
                yield "is paused" in first_line
            finally:
                process.send_signal(signal.SIGINT)
                assert "Traceback" not in process.communicate(timeout=60)[1]

    with run_schedule(1) as is_reported_paused:
        assert (is_reported_paused, read_state()) == (False, (False, [True]))
    assert read_state() == (False, [])  # no run is queued while no process serves the deployment

    with run_schedule(2) as is_reported_paused:
        assert (is_reported_paused, read_state()) == (False, (False, [True]))
        deployment = read_deployment()
        route, schedule_id = f"/deployments/{deployment['id']}", deployment["schedules"][0]["id"]
        prefect_api.post(f"{route}/pause_deployment").raise_for_status()
        prefect_api.patch(f"{route}/schedules/{schedule_id}", json={"active": False}).raise_for_status()

    with run_schedule(3) as is_reported_paused:
        assert (is_reported_paused, read_state()) == (True, (True, [False]))
