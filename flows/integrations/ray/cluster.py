"""A command's connection to Ray: to an external cluster, to the cluster of `hfr ui`, or to a new local one."""

import os
import secrets
import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from flows.environment import WORKER_VARIABLES
from flows.integrations.dashboards import RunningDashboards
from flows.integrations.ray.errors import translate_worker_crashes
from flows.integrations.ray.local_cluster import start_local_cluster
from flows.terminal import show_progress
from hfr_core.errors import HfrError
from hfr_core.storage.hashing import compute_code_hash
from hfr_core.storage.workspace import Workspace
from serve.ray_private_api import HEAD_NODE_RESOURCE

CONNECT_TIMEOUT_SECONDS = 10
PLATFORM_PACKAGES = ("flows", "serve")  # must be identical on all nodes, like hfr_core
NO_STORE_MESSAGE = (
    "A cluster needs a store that all its nodes can access. "
    "Set HFR_STORE_URL to s3://BUCKET/PREFIX or a shared directory."
)


class RayCluster(ExitStack):
    """A connection that `start` opens and the end of the `with` block closes.

    If `dashboards` has a Ray cluster, work goes to that one, so that the dashboard shows it.
    """

    def __init__(self, workspace: Workspace, dashboards: RunningDashboards | None = None) -> None:
        super().__init__()
        self.workspace, self.dashboards = workspace, dashboards
        self.temporary_directory: Path | None = None  # set for a local cluster, and deleted with it
        self.enter_context(translate_worker_crashes())

    def start(self) -> None:
        """Connect to the cluster, or start a local one. Does nothing if this process is already connected."""
        if ray.is_initialized():
            return
        if self.workspace.ray_address:
            self._connect_to_external_cluster(self.workspace.ray_address)
        elif self.dashboards and self.dashboards.ray_address:
            os.environ["RAY_AUTH_TOKEN"] = self.dashboards.secret
            self._connect_driver(self.dashboards.ray_address)
        else:
            self.temporary_directory = self.enter_context(start_local_cluster(self.workspace, secrets.token_hex(32)))

    def _connect_to_external_cluster(self, address: str) -> None:
        if not self.workspace.store:
            raise HfrError(NO_STORE_MESSAGE)
        remedy = "HFR_RAY_ADDRESS is `auto` or the head's HOST:PORT, and hfr must run on a node, with RAY_AUTH_TOKEN."
        try:
            if address != "auto":  # fail fast: `ray.init` would retry for minutes
                head = urlsplit(f"//{address}")
                socket.create_connection((head.hostname, head.port or 0), CONNECT_TIMEOUT_SECONDS).close()
            self._connect_driver(address, runtime_env={"env_vars": WORKER_VARIABLES})
        except (OSError, ValueError, RuntimeError, RayError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise HfrError(f"Ray at {address} cannot be used: {cause}. {remedy}") from None
        expected_hash = compute_code_hash(*PLATFORM_PACKAGES)
        if mismatched := [node for node, code_hash in get_node_code_hashes().items() if code_hash != expected_hash]:
            raise HfrError(
                f"Every Ray node needs the same hfr code as this machine. Install it on: {', '.join(mismatched)}."
            )

    def _connect_driver(self, address: str, **options: Any) -> None:
        sigterm_handler = signal.getsignal(signal.SIGTERM)  # `ray.init` replaces it
        with show_progress("Connecting to Ray"):
            ray.init(address, log_to_driver=False, **options)
        signal.signal(signal.SIGTERM, sigterm_handler)
        self.callback(ray.shutdown)


def is_head_node() -> bool:
    node_id = ray.get_runtime_context().get_node_id()
    return any(node["NodeID"] == node_id and HEAD_NODE_RESOURCE in node["Resources"] for node in ray.nodes())


def get_node_code_hashes() -> dict[str, str | None]:
    """Return the hash of hfr's code on each live node, by address, or None where hfr is not installed.

    This blocks until every node has responded or Ray has marked it as dead.
    """

    @ray.remote(num_cpus=0, max_retries=0)
    def compute_installed_code_hash() -> str | None:  # nested, so it is pickled by value for nodes without hfr
        try:
            from hfr_core.storage.hashing import compute_code_hash
        except ImportError:
            return None
        return compute_code_hash(*PLATFORM_PACKAGES)

    references = {
        f"{node['NodeManagerAddress']}:{node['NodeManagerPort']}": compute_installed_code_hash.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote()
        for node in ray.nodes()
        if node["Alive"]
    }
    code_hashes = {}
    for address, reference in references.items():
        with suppress(RayError):
            code_hashes[address] = ray.get(reference)
    return code_hashes
