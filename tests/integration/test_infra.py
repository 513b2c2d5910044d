"""Static checks of infra/, which need neither Docker nor Kubernetes. tests/e2e/test_cluster.py deploys serve.yaml."""

import json
import os
import re
import shlex
import subprocess
from importlib.metadata import version

import kubernetes_validate
import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from flows.environment import WORKER_VARIABLES
from tests.support.paths import BIN, ROOT

INFRA = ROOT / "infra"
COMPOSE, DOCKERFILE = (INFRA / "compose.yaml").read_text(), (INFRA / "Dockerfile").read_text()
KUBERNETES_OBJECTS = [
    document for file in sorted(INFRA.glob("kuberay/*.yaml")) for document in yaml.safe_load_all(file.read_text())
]
REQUIRED_VARIABLES = set(re.findall(r"\$\{(\w+):\?", COMPOSE))


def find_values(tree, *keys):
    """Yield the values of `keys` at any depth of the nested dictionaries and lists `tree`."""
    if isinstance(tree, dict):
        yield from (tree[key] for key in keys if key in tree)
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from find_values(child, *keys)


@pytest.fixture
def docker_compose(program):
    return program("docker-compose")


def resolve_compose_file(docker_compose, variable_names):
    """Run `docker-compose config` with only `variable_names` set."""
    command = [docker_compose, "--file", INFRA / "compose.yaml", "--env-file", os.devnull, "config", "--format", "json"]
    return subprocess.run(command, env={name: f"/{name}" for name in variable_names}, capture_output=True, text=True)


def test_dockerfile_passes_hadolint_is_non_root_and_disables_telemetry():
    subprocess.run([BIN / "hadolint", INFRA / "Dockerfile"], check=True)
    lines = DOCKERFILE.replace("\\\n", " ").splitlines()
    variables = dict(
        assignment.split("=", 1) for line in lines if line.startswith("ENV") for assignment in shlex.split(line)[1:]
    )
    assert WORKER_VARIABLES.items() <= variables.items()
    assert [line for line in lines if line.startswith("USER")] == ["USER 1000"]
    copied = {name for line in lines if line.startswith("COPY") for name in line.split()[1:-1]}
    assert copied == set(re.findall(r"^!(.+)", (INFRA / "Dockerfile.dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / name).exists() for name in copied)


def test_compose_publishes_only_authenticated_ports_on_loopback(docker_compose):
    result = resolve_compose_file(docker_compose, REQUIRED_VARIABLES)
    assert result.returncode == 0, result.stderr
    services = json.loads(result.stdout)["services"]
    secret_variables = {
        "mlflow": "MLFLOW_AUTH_ADMIN_PASSWORD",
        "prefect": "PREFECT_SERVER_API_AUTH_STRING",
        "ray-head": "RAY_AUTH_TOKEN",
        "serve": "HFR_GALLERY_URL",  # the gallery stores the API keys
    }
    assert {name for name, service in services.items() if "ports" in service} == secret_variables.keys()
    assert all(variable in services[name]["environment"] for name, variable in secret_variables.items())
    assert set(find_values(services, "host_ip")) == {"127.0.0.1"}


def test_compose_requires_every_secret(docker_compose):
    assert set(re.findall(r"\$\{(\w+)(?!\w|:\?)", COMPOSE)) == {"CRON", "PRESET"}
    assert "S3_SECRET" in resolve_compose_file(docker_compose, REQUIRED_VARIABLES - {"S3_SECRET"}).stderr
    assert all(name in (ROOT / "docs/cluster.md").read_text() for name in REQUIRED_VARIABLES)


def test_kubernetes_objects_and_pod_templates_match_schemas():
    pods = [
        {"apiVersion": "v1", "kind": "Pod", **pod}
        for pod in find_values(KUBERNETES_OBJECTS, "template", "submitterPodTemplate")
    ]
    native_resources = [
        resource for resource in KUBERNETES_OBJECTS if resource["apiVersion"] in ("v1", "networking.k8s.io/v1")
    ]
    assert (len(pods), len(native_resources)) == (6, 5)
    for resource in [*pods, *native_resources]:
        kubernetes_validate.validate(resource, "1.34", strict=True)
    assert all(container["securityContext"]["runAsNonRoot"] for pod in pods for container in pod["spec"]["containers"])


def test_kubernetes_objects_have_no_secrets_no_public_ports_and_current_versions():
    assert not {"Secret", "Ingress", "Service"} & {resource["kind"] for resource in KUBERNETES_OBJECTS}
    assert set(find_values(KUBERNETES_OBJECTS, "serviceType")) == {"ClusterIP"}
    assert [options["mode"] for options in find_values(KUBERNETES_OBJECTS, "authOptions")] == ["token", "token"]
    assert set(find_values(KUBERNETES_OBJECTS, "rayVersion")) == {version("ray")}
    tags = {tag for file in INFRA.rglob("*.*") for tag in re.findall(r"\bhfr:(\d[\d.]+)", file.read_text())}
    assert tags == {version("hfr")}


def test_ray_service_config_equals_serve_config_except_for_cpus():
    (serve_config,) = map(yaml.safe_load, find_values(KUBERNETES_OBJECTS, "serveConfigV2"))
    ServeDeploySchema.model_validate(serve_config)
    del serve_config["applications"][0]["deployments"][0]["ray_actor_options"]
    assert serve_config == yaml.safe_load((INFRA / "serve.yaml").read_text())
