"""Ray's and MLflow's private and unstable interfaces are confined to one module each."""

import ast

import pytest

from tests.support.paths import ROOT

PACKAGES = ("hfr_core", "flows", "serve", "benchmarks")
ADAPTERS = {"ray": "serve/ray_private_api.py", "mlflow": "flows/integrations/mlflow/private_api.py"}
UNSTABLE_MODULES = (
    *("ray.autoscaler.v2", "ray.dashboard", "ray.experimental", "ray.serve.context", "ray.train.v2", "ray.worker"),
    *("mlflow.protos", "mlflow.server", "mlflow.store", "mlflow.utils"),
)


def list_qualified_names(source):
    """Return what `source` imports, and the attributes and keywords that it uses on those, as dotted names."""
    nodes, aliases, names = list(ast.walk(ast.parse(source))), {}, set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                aliases[alias.asname or alias.name] = name
                names.add(name)

    def resolve_name(node):
        root, dot, attributes = ast.unparse(node).partition(".")
        return aliases.get(root, root) + dot + attributes

    for node in nodes:
        if isinstance(node, ast.Attribute):
            names.add(resolve_name(node))
        elif isinstance(node, ast.Call):
            names.update(f"{resolve_name(node.func)}.{keyword.arg}" for keyword in node.keywords)
    return names


def list_private_names(source, library):
    return sorted(
        name
        for name in list_qualified_names(source)
        if name.startswith(f"{library}.")
        if any(part.startswith("_") and not part.endswith("__") for part in name.split("."))
        or any(f"{name}.".startswith(f"{module}.") for module in UNSTABLE_MODULES)
    )


@pytest.mark.parametrize(
    ("source", "is_private"),
    [
        ("import ray._private.worker", True),
        ("from ray.experimental import internal_kv", True),
        ("from ray import experimental", True),
        ("import ray\nray._private.worker.global_worker", True),
        ("from ray import serve as alias\nalias.context.x", True),
        ("import ray\nray.init(_temp_dir='x')", True),
        ("import ray\nray.init(num_cpus=1)\nray.__version__", False),
    ],
)
def test_scanner_detects_private_names(source, is_private):
    assert bool(list_private_names(source, "ray")) == is_private


@pytest.mark.parametrize("library", ADAPTERS)
def test_only_adapter_uses_private_interfaces(library):
    private_names = {
        path.relative_to(ROOT).as_posix(): names
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
        if library in (source := path.read_text()) and (names := list_private_names(source, library))
    }
    assert private_names.pop(ADAPTERS[library])
    assert private_names == {}
