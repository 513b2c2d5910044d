"""Names that users' programs or stored files depend on, explicitly or implicitly. They may be added, never changed."""

import importlib
import inspect
import json
import re
from dataclasses import fields

import pytest
import typer.main
import yaml

import hfr_core
from flows.cli import app
from hfr_core.config.overrides import load_settings
from hfr_core.evaluation.metrics import Scores
from hfr_core.gallery.database import schema
from hfr_core.networks.backbones import BACKBONES
from hfr_core.networks.dvg import Decoder
from serve.app import create_app
from tests.support.paths import ROOT

PRESET_NAMES = ("dense", "fusion", "bovw", "dvg", "dvg-small", "onnx")
PINNED_NAMES = json.loads((ROOT / "tests/stored/public-names.json").read_text())


def list_commands(command=None, prefix="hfr"):
    command = command or typer.main.get_command(app)
    names = [f"{prefix} {flag}" for parameter in command.params for flag in parameter.opts if flag.startswith("-")]
    for name, child in getattr(command, "commands", {}).items():
        names += [f"{prefix} {name}", *list_commands(child, f"{prefix} {name}")]
    return names


def list_http_names(workspace):
    """Route names are also Prometheus labels and audit details."""
    document = create_app(hfr_core.open_gallery(workspace)).openapi()
    operations = [(path, method, spec) for path, item in document["paths"].items() for method, spec in item.items()]
    return [
        *(f"{method} {path} {spec['operationId']}" for path, method, spec in operations),
        *(f"{method} {path} ?{p['name']}" for path, method, spec in operations for p in spec.get("parameters", ())),
        *(
            f"{name}.{field}"
            for name, component in document["components"]["schemas"].items()
            for field in component.get("properties", ())
        ),
    ]


def list_python_names(workspace):
    gallery, matcher = hfr_core.open_gallery(workspace), hfr_core.load_matcher(ROOT / "tests/stored/matcher-0.1.0")
    methods = ("enroll", "search", "search_each", "verify", "subjects", "subject", "erase", "reinstate", "status")
    functions = {name: getattr(hfr_core, name) for name in ("load_matcher", "open_gallery", "phow")}
    functions |= {f"gallery.{name}": getattr(gallery, name) for name in methods} | {"matcher.score": matcher.score}
    return [f"{name}({key})" for name, function in functions.items() for key in inspect.signature(function).parameters]


def list_settings():
    """With their values, since those determine a model's id."""
    return [
        f"{preset} {key}={json.dumps(value)}"
        for preset in PRESET_NAMES
        for key, value in load_settings(preset).flatten().items()
    ]


def list_tensor_keys():
    modules = {name: build() for name, build in BACKBONES.items()}
    modules["decoder"] = Decoder(load_settings("dvg-small").generator)
    return [f"{name} {key}" for name, module in modules.items() for key in module.state_dict()]


def collect_names(kind, workspace):
    return {
        "commands": list_commands,
        "http": lambda: list_http_names(workspace),
        "python": lambda: list_python_names(workspace),
        "settings": list_settings,
        "tensors": list_tensor_keys,
        "scores.npz": lambda: [field.name for field in fields(Scores)],
        "columns": lambda: [str(column) for table in schema.metadata.tables.values() for column in table.columns],
    }[kind]()


@pytest.mark.parametrize("kind", PINNED_NAMES)
def test_pinned_names_still_exist(kind, tmp_path):
    assert PINNED_NAMES[kind]
    assert set(PINNED_NAMES[kind]) - set(collect_names(kind, tmp_path)) == set()


@pytest.mark.parametrize("import_path", ["hfr_core.pyfunc:_load_pyfunc", "serve.deployment:application"])
def test_import_paths_in_mlflow_models_and_serve_configs_resolve(import_path):
    module, _, name = import_path.partition(":")
    assert callable(getattr(importlib.import_module(module), name))


def test_source_paths_in_dvc_stages_exist():
    dependencies = [
        path for stage in yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"].values() for path in stage["deps"]
    ]
    source_paths = [path for path in dependencies if re.match("hfr_core|flows", path)]
    assert source_paths
    assert [path for path in source_paths if not (ROOT / path).exists()] == []


def test_every_exported_name_resolves_and_is_in_api_reference():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in hfr_core.__all__ if not (getattr(hfr_core, name).__doc__ and name in reference)] == []
