"""Workspaces that are built once per session, and the records that commands leave in them."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass

from tests.support.commands import HfrCommand


@dataclass(frozen=True)
class SharedWorkspace:
    """A workspace that tests only read, with the output of the commands that built it. Copy it to modify it."""

    hfr: HfrCommand
    results: dict

    def copy_to(self, destination, **variables):
        """Return an `HfrCommand` for a copy in `destination`, with the environment `variables`."""
        shutil.copytree(self.hfr.workspace, destination, ignore=shutil.ignore_patterns("logs"))
        return HfrCommand(destination, **variables)


def create_mlflow_client(hfr):
    import mlflow

    from hfr_core.operations.sqlite_files import format_sqlite_url

    uri = format_sqlite_url(hfr.workspace / "mlflow/mlflow.db")
    return mlflow.MlflowClient(uri, registry_uri=uri)  # the default registry is global state, which other tests set


def search_mlflow_runs(client, filter_string=""):
    """Return the matching runs of the experiment `hfr`, newest first."""
    return client.search_runs([client.get_experiment_by_name("hfr").experiment_id], filter_string)


def select_params(params, keys):
    """Return the values of the dotted MLflow `params` that end in one of `keys`."""
    return {key: value for key in keys for name, value in params.items() if name.endswith(f".{key}")}


def query_prefect(hfr, query):
    with closing(sqlite3.connect(hfr.workspace / "prefect/prefect.db")) as database:
        return database.execute(query).fetchall()


def read_run_outcomes(hfr):
    """Return the outcome of each run in the history, oldest first."""
    file = hfr.workspace / "runs/runs.json"
    return [run["outcome"] for run in json.loads(file.read_text())["runs"]] if file.exists() else []


def list_files(hfr, *directory_names):
    return [file for name in directory_names for file in (hfr.workspace / name).rglob("*") if file.is_file()]


def assert_not_logged(hfr, *secrets):
    """Assert that no log file and no file of Prefect contains one of the byte strings `secrets`."""
    files = list_files(hfr, "logs", "prefect")
    assert hfr.workspace / "logs/platform.log" in files
    assert [file for file in files if any(secret in file.read_bytes() for secret in secrets)] == []
