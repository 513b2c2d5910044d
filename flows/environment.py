"""The environment variables of hfr's processes: telemetry opt-outs, isolation from other projects, thread limits.

Ray, MLflow, Prefect and ONNX Runtime send telemetry by default, so these must be set before any of them is imported.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from hfr_core.compute.cpus import get_cpu_count, read_cpu_quota

TELEMETRY_OPT_OUT_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_UV_AUTO_DETECT": "false",  # otherwise a model includes the current directory's uv project files
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # otherwise, under `uv run`, Ray uploads the current directory
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
}
# Despite its name, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 binds Ray to loopback on Linux as well.
LOCAL_RAY_VARIABLES = {"RAY_AUTH_MODE": "token", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Workers never download: only the main process can report a download to the user. OpenCV gets one thread, because
# images are processed in parallel.
WORKER_VARIABLES = TELEMETRY_OPT_OUT_VARIABLES | {"HF_HUB_OFFLINE": "1", "OPENCV_FOR_THREADS_NUM": "1"}
# Inherited variables with these prefixes could send hfr's data to another project's servers and runs.
CLEARED_PREFIXES = ("MLFLOW_", "PREFECT_", "RAY_ADDRESS", "OTEL_")
# The credentials and certificates that are kept if the key, which holds their server's URL, is set.
CREDENTIAL_VARIABLES = {
    "HFR_MLFLOW_URL": tuple(
        f"MLFLOW_TRACKING_{name}" for name in ("USERNAME", "PASSWORD", "TOKEN", "SERVER_CERT_PATH", "CLIENT_CERT_PATH")
    ),
    "HFR_PREFECT_URL": ("PREFECT_API_AUTH_STRING", "PREFECT_API_KEY", "PREFECT_API_SSL_CERT_FILE"),
}


def isolate_environment() -> None:
    """Clear inherited platform settings, disable telemetry, and exempt loopback from any HTTP proxy."""
    retained = {name for url_name, names in CREDENTIAL_VARIABLES.items() if os.environ.get(url_name) for name in names}
    for name in [name for name in os.environ if name.startswith(CLEARED_PREFIXES) and name not in retained]:
        del os.environ[name]
    os.environ.update(TELEMETRY_OPT_OUT_VARIABLES | ({} if os.environ.get("HFR_RAY_ADDRESS") else LOCAL_RAY_VARIABLES))
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    unproxied_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if unproxied_hosts != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"127.0.0.1,localhost,{unproxied_hosts}".rstrip(",")


def get_quota_variables() -> dict[str, str]:
    """Return the variables that limit BLAS, OpenMP, torch and pyarrow threads to the cgroup CPU quota, if any."""
    return {"OMP_NUM_THREADS": str(get_cpu_count())} if read_cpu_quota() else {}


def limit_thread_pools() -> None:
    """Set default thread counts, unless the user has set them. Call this before NumPy is imported."""
    for name, value in (get_quota_variables() | {"OPENCV_FOR_THREADS_NUM": "1"}).items():
        os.environ.setdefault(name, value)


def get_user_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


@contextmanager
def override_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set `variables` within the block, for the processes that it starts. A value of None unsets the variable."""
    previous_values = {name: os.environ.get(name) for name in variables}
    _update_environment(variables)
    try:
        yield
    finally:
        _update_environment(previous_values)


def _update_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
