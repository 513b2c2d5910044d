"""The workspace and the models directory, as the HFR_* environment variables define them."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from hfr_core.errors import HfrError
from hfr_core.storage.environment import EnvironmentSettings
from hfr_core.storage.pretrained import get_models_directory
from hfr_core.storage.workspace import SERVER_VARIABLES, Workspace

VARIABLES = ["HFR_WORKSPACE", "HFR_MODELS", *SERVER_VARIABLES.values()]


@pytest.fixture(autouse=True)
def empty_environment(monkeypatch):
    for variable in VARIABLES:
        monkeypatch.setenv(variable, "")


def test_settings_class_reads_exactly_these_variables():
    assert [field.alias for field in EnvironmentSettings.model_fields.values()] == VARIABLES


def test_empty_and_lower_case_variables_are_unset(monkeypatch):
    monkeypatch.setenv("hfr_workspace", "other")
    assert Workspace.from_environment() == Workspace(Path.cwd() / ".hfr")
    assert get_models_directory() == Path.home() / ".cache/hfr/models"


@pytest.mark.parametrize("name", ["work", "null", "[1]", " padded ", os.fsdecode(b"\xe9")])
def test_paths_are_taken_literally(name, monkeypatch):
    for variable in ("HFR_WORKSPACE", "HFR_STORE_URL", "HFR_MODELS"):
        monkeypatch.setenv(variable, f"~/{name}")
    workspace = Workspace.from_environment()
    assert workspace.root == workspace.store == get_models_directory() == Path.home() / name


def test_workspace_is_hashable_and_picklable_and_hides_passwords(monkeypatch):
    expected = {
        "gallery_url": "postgresql://user:hunter2@database/hfr",
        "ray_address": "auto",
        "mlflow_url": "https://mlflow:5000",
        "prefect_url": "http://prefect:4200/api",
    }
    for name, value in (expected | {"store_url": "s3://faces/hfr"}).items():
        monkeypatch.setenv(SERVER_VARIABLES[name], value)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "user")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    workspace = Workspace.from_environment()
    assert {name: getattr(workspace, name) for name in expected} == expected
    assert str(workspace.get_shared_location("features")) == "s3://faces/hfr/features"
    assert {workspace} == {pickle.loads(pickle.dumps(workspace))}
    assert "hunter2" not in f"{workspace!r} {EnvironmentSettings()!r} {EnvironmentSettings()}"


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("HFR_MLFLOW_URL", "https://user:hunter2@mlflow", "must look like https://HOST:PORT"),
        ("HFR_PREFECT_URL", "prefect:4200", "must look like https://HOST:PORT"),
        ("HFR_STORE_URL", "s3://faces?secret=hunter2", "takes no options"),
    ],
)
def test_invalid_url_names_variable_without_value(variable, value, message, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(HfrError, match=f"^{variable} {message}") as raised:
        Workspace.from_environment()
    assert "hunter2" not in str(raised.value)
    assert get_models_directory().name == "models"


def test_pydantic_settings_is_imported_lazily():
    script = "import sys, hfr_core.storage.workspace; sys.exit('pydantic_settings' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
