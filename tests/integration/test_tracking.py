"""MLflow's database and registry, and the location of MLflow's and Prefect's SQLite files."""

import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.metadata import packages_distributions

import mlflow
import pytest
from alembic import command
from mlflow.store.db.utils import _get_alembic_config

from flows.integrations.mlflow.database import open_local_database
from flows.integrations.mlflow.tracker import REQUIREMENTS, translate_mlflow_errors
from flows.integrations.platform import PlatformContext
from flows.pipelines.promotion import assign_release_alias, publish_release
from hfr_core import HfrError
from hfr_core.operations.sqlite_files import prepare_database
from hfr_core.storage.workspace import Workspace
from tests.support.global_state import restore_global_state
from tests.support.paths import ROOT

PCA_PARAMETER = "channels.bovw.scorer.pca"
# Scores one pair as an MLflow model does, and prints the third-party packages that hfr_core itself has imported.
PYFUNC_IMPORTS_SCRIPT = """
import builtins, sys

original_import, packages = builtins.__import__, set()

def record_import(name, globals=None, locals=None, fromlist=(), level=0):
    if (globals or {}).get("__name__", "").startswith("hfr_core") and not level:
        packages.add(name.partition(".")[0])
    return original_import(name, globals, locals, fromlist, level)

builtins.__import__ = record_import
from hfr_core.pyfunc import _load_pyfunc

_load_pyfunc(sys.argv[1]).predict({"probe": sys.argv[2:], "gallery": sys.argv[2:]})
print(*packages - sys.stdlib_module_names - {"hfr_core"})
"""


def query_database(path, query):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(query).fetchall()


@pytest.fixture
def stored_workspace(tmp_path):
    """A workspace of release 0.6.0, with five runs and two model versions."""
    with tarfile.open(ROOT / "tests/stored/workspace-0.6.0.tar.xz") as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    return Workspace(tmp_path / "stored/workspace")


@pytest.fixture
def platform(stored_workspace, tmp_path):
    """An empty gallery beside the stored MLflow database, which is faster to copy than to create."""
    shutil.copytree(stored_workspace.root / "mlflow", tmp_path / "workspace/mlflow")
    with restore_global_state(), ExitStack() as exit_stack:
        yield PlatformContext(Workspace(tmp_path / "workspace"), exit_stack)


def read_model_params(client, alias):
    """Return the parameters of the aliased model, after checking that its run has the same."""
    version = client.get_model_version_by_alias("hfr", alias)
    params = client.get_logged_model(version.source.removeprefix("models:/")).params
    assert client.get_run(version.run_id).data.params == params
    return params


def test_model_versions_keep_their_settings_after_registry_deletion(platform, settings, faces, matcher, second_matcher):
    tracker, client = platform.tracker, platform.tracker.client
    publish_release(platform, matcher, "card", None, lambda: True)  # as `hfr promote DIRECTORY` does, outside any run
    assert read_model_params(client, "champion")[PCA_PARAMETER] == "30"

    client.delete_registered_model("hfr")
    channel = second_matcher.settings.channels["bovw"].model_copy(update={"weight": 0.5})
    challenger = replace(second_matcher, settings=matcher.settings.model_copy(update={"channels": {"bovw": channel}}))
    with tracker.open_run("run", faces) as run_id:
        tracker.log_matcher_settings(run_id, challenger, settings.apply_overrides({"weight": "fitted", "trials": 7}))
        publish_release(platform, challenger, "card", None, lambda: False)
    params = read_model_params(client, "challenger")
    assert (params[PCA_PARAMETER], params["channels.bovw.weight"], params["sweep.trials"]) == ("12", "0.5", "7")
    assert client.get_model_version_by_alias("hfr", "challenger").run_id == run_id
    assert read_model_params(client, "champion")[PCA_PARAMETER] == "30"

    version = client.get_model_version_by_alias("hfr", "champion")
    client.delete_run(version.run_id)
    client.delete_logged_model(version.source.removeprefix("models:/"))
    assert tracker.download_matcher(assign_release_alias(platform, matcher.id).version).id == matcher.id


def test_model_version_carries_the_license_of_its_pretrained_weights(platform, matcher):
    training = matcher.training.model_copy(update={"pretrained": {"bovw": {"licence": "CC BY-NC-SA 4.0"}}})
    number = platform.tracker.register_matcher(replace(matcher, training=training), "card")
    version = platform.tracker.client.get_model_version("hfr", str(number))
    assert version.tags["licence"] == "CC BY-NC-SA 4.0"
    assert mlflow.models.get_model_info(version.source).metadata == {"licence": "CC BY-NC-SA 4.0"}


def test_model_requirements_cover_pyfunc_imports(yunet, matcher, fold, tmp_path):
    matcher.save(tmp_path / "model")
    command = [sys.executable, "-c", PYFUNC_IMPORTS_SCRIPT, tmp_path / "model", fold.test[0].image.path]
    packages, distributions = subprocess.check_output(command, text=True).split(), packages_distributions()
    required = {distributions[package][0].lower().replace("_", "-") for package in packages}
    assert "numpy" in required
    assert required - set(REQUIREMENTS.split()) == set()


def test_resuming_deleted_run_raises_hfr_error(platform, faces):
    tracker = platform.tracker
    with tracker.open_run("run", faces) as run_id:
        pass
    tracker.client.delete_run(run_id)
    with (
        pytest.raises(HfrError, match="deleted"),
        translate_mlflow_errors(platform.workspace),
        tracker.open_run("run", faces, run_id),
    ):
        pass


@pytest.mark.parametrize("revisions_behind", [2, 7])  # with all tables, and without some
def test_older_schema_is_migrated_with_backup(stored_workspace, revisions_behind):
    database = stored_workspace.root / "mlflow/mlflow.db"
    command.downgrade(_get_alembic_config(f"sqlite:///{database}"), f"-{revisions_behind}")
    original = database.read_bytes()
    uri = open_local_database(stored_workspace)[0]
    client = mlflow.MlflowClient(uri, registry_uri=uri)  # the default registry is global state, which other tests set
    assert (len(client.search_runs(["1"])), len(client.search_model_versions())) == (5, 2)
    assert [backup.read_bytes() == original for backup in database.parent.glob("mlflow-*.db")] == [True]


def test_newer_schema_is_rejected_and_left_unchanged(stored_workspace):
    database = stored_workspace.root / "mlflow/mlflow.db"
    query_database(database, "UPDATE alembic_version SET version_num = 'ffffffffffff'")
    original = database.read_bytes()
    with pytest.raises(HfrError, match="newer MLflow"):
        open_local_database(stored_workspace)
    assert database.read_bytes() == original


@pytest.mark.parametrize(("name", "table"), [("mlflow", "model_versions"), ("prefect", "flow_run")])
@pytest.mark.parametrize(
    ("directory", "misplaced", "is_moved"),
    [
        ("a%20b", "a b/{0}/{0}.db", True),
        ("a?b", "a", False),
        ("stored/%77orkspace", "stored/workspace/{0}/{0}.db", False),  # in another workspace
    ],
)
def test_misplaced_database_is_recovered(name, table, directory, misplaced, is_moved, stored_workspace, tmp_path):
    source = tmp_path / misplaced.format(name)
    database = Workspace(tmp_path / directory).ensure_directory(name) / f"{name}.db"
    source.parent.mkdir(parents=True, exist_ok=True)
    (stored_workspace.root / name / database.name).rename(source)
    expected_rows = query_database(source, f"SELECT * FROM {table}")
    assert expected_rows
    prepare_database(database, table)
    assert not database.exists()  # a new workspace adopts no existing database
    database.touch()  # as release 0.6.0 left it
    prepare_database(database, table)
    assert query_database(database, f"SELECT * FROM {table}") == expected_rows
    assert source.parent.exists() == source.exists() == (not is_moved)
