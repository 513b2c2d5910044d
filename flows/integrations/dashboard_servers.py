"""`hfr ui`: start the workspace's MLflow, Prefect and Ray dashboards on loopback, with one shared secret."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import httpx

from flows.integrations.dashboards import DEFAULT_PORTS, HOST, RunningDashboards, get_external_urls
from flows.integrations.prefect.server import start_prefect_server
from flows.terminal import show_progress
from hfr_core.errors import HfrError
from hfr_core.operations.platform_lock import acquire_platform_lock
from hfr_core.storage.workspace import Workspace
from serve.ports import select_free_port


@contextmanager
def start_dashboards(workspace: Workspace) -> Iterator[RunningDashboards]:
    """Start each dashboard that has no external server.

    Other commands use this Ray cluster while it runs, so the block waits for them to finish before it exits.
    """
    if RunningDashboards.load(workspace):
        raise HfrError("`hfr ui` is already running. `hfr status` shows its addresses.")
    external_urls = get_external_urls(workspace)
    ports = {name: select_free_port(HOST, port, 0) for name, port in DEFAULT_PORTS.items() if name not in external_urls}
    secret, ray_address = secrets.token_hex(32), None
    with ExitStack() as exit_stack:
        if "prefect" in ports:
            exit_stack.enter_context(start_prefect_server(workspace, "dashboard", ports["prefect"], secret))
        if "mlflow" in ports:
            with show_progress("Starting MLflow"):
                from flows.integrations.mlflow.server import start_mlflow_server

                exit_stack.enter_context(start_mlflow_server(workspace, ports["mlflow"], secret))
        if "ray" in ports:
            import ray

            from flows.integrations.ray.local_cluster import start_local_cluster

            exit_stack.enter_context(start_local_cluster(workspace, secret, ports["ray"]))
            ray_address = ray.get_runtime_context().gcs_address
        if "prefect" in ports:
            with show_progress("Starting Prefect"):
                httpx.get(f"http://{HOST}:{ports['prefect']}/api/health", timeout=None)
        dashboards = RunningDashboards(ports=ports, secret=secret, ray_address=ray_address, process=os.getpid())
        with dashboards.publish(workspace):
            yield dashboards
        with acquire_platform_lock(workspace):  # waits for a command that still uses the cluster
            pass
