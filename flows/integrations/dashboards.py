"""The URLs of the MLflow, Prefect and Ray dashboards, on external servers or in a running `hfr ui`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal
from urllib.parse import urlsplit

import psutil
from pydantic import BaseModel

from hfr_core.storage.atomic_writes import write_file
from hfr_core.storage.workspace import Workspace

HOST = "127.0.0.1"
USER = "hfr"  # for HTTP Basic authentication on the local MLflow and Prefect servers
DEFAULT_PORTS = {"mlflow": 5000, "prefect": 4200, "ray": 8265}
STATE_FILE = "pages.json"


class Dashboard(BaseModel):
    url: str
    state: Literal["named", "open", "closed"]  # external server; `hfr ui` is running; it is not running


class RunningDashboards(BaseModel):
    """The state that a running `hfr ui` publishes for other commands."""

    ports: dict[str, int]
    secret: str
    ray_address: str | None
    process: int  # PID

    @classmethod
    def load(cls, workspace: Workspace) -> RunningDashboards | None:
        """Return the published state, or None if `hfr ui` is not running."""
        state_file = workspace.ensure_directory("logs") / STATE_FILE
        try:
            state = cls.model_validate_json(state_file.read_bytes())
            # A killed `hfr ui` leaves its file behind, and a later process may reuse its PID.
            return state if psutil.Process(state.process).create_time() < state_file.stat().st_mtime else None
        except FileNotFoundError, ValueError, psutil.NoSuchProcess:
            return None

    @contextmanager
    def publish(self, workspace: Workspace) -> Iterator[None]:
        write_file(state_file := workspace.ensure_directory("logs") / STATE_FILE, self.model_dump_json())
        try:
            yield
        finally:
            state_file.unlink(missing_ok=True)


def get_external_urls(workspace: Workspace) -> dict[str, str]:
    """Return the external servers' dashboard URLs. Ray's address has no dashboard port, so assume the default."""
    head_host = workspace.ray_address and (urlsplit(f"//{workspace.ray_address}").netloc.rpartition(":")[0] or HOST)
    urls = {
        "mlflow": workspace.mlflow_url,
        "prefect": workspace.prefect_url and workspace.prefect_url.rstrip("/").removesuffix("/api"),
        "ray": head_host and f"http://{head_host}:{DEFAULT_PORTS['ray']}",
    }
    return {name: url for name, url in urls.items() if url}


def locate_dashboards(workspace: Workspace) -> dict[str, Dashboard]:
    """Return the URL and state of each dashboard, by name."""
    external_urls, running = get_external_urls(workspace), RunningDashboards.load(workspace)
    ports = running.ports if running else {}
    local = {
        name: Dashboard(url=f"http://{HOST}:{ports.get(name, port)}", state="open" if name in ports else "closed")
        for name, port in DEFAULT_PORTS.items()
    }
    return local | {name: Dashboard(url=url, state="named") for name, url in external_urls.items()}
