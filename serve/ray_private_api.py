"""Every use of Ray's private and unstable interfaces. Review this module whenever Ray is upgraded.

Serve, Train and the autoscaler are imported on first use, because most processes need none of them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray.experimental import internal_kv

HEAD_NODE_RESOURCE: str = HEAD_NODE_RESOURCE_NAME  # only the head node has it, with a quantity of 1


def init_local_ray(temporary_directory: Path, cpu_count: int, dashboard_port: int | None) -> None:
    """Start a single-node cluster and connect to it. With `dashboard_port` None, it has no dashboard."""
    with ExitStack() as stack:
        if not dashboard_port:
            stack.enter_context(_omit_monitoring_processes())
        ray.init(
            "local",
            num_cpus=cpu_count,
            include_dashboard=bool(dashboard_port),
            dashboard_port=dashboard_port,
            log_to_driver=False,
            _temp_dir=str(temporary_directory),
        )


@contextmanager
def _omit_monitoring_processes() -> Iterator[None]:
    """Make `ray.init` skip the autoscaler's monitor and the log forwarder; it has no option for either.

    Without a dashboard, nothing reads their output. The API server must still run: without it, the node's agent logs a
    traceback every second.
    """
    from unittest.mock import patch

    from ray._private.node import Node

    with patch.object(Node, "start_monitor"), patch.object(Node, "start_log_monitor"):
        yield


def disconnect_from_local_ray() -> None:
    """Disconnect, and leave the cluster's processes for the caller to kill.

    `ray.shutdown` alone would send SIGTERM to each process and wait for it in turn.
    """
    ray._private.worker._global_node = None
    ray.shutdown()


def has_autoscaler() -> bool:
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    return is_autoscaler_v2()


def put_cluster_value(key: bytes, value: bytes) -> None:
    """Write to the cluster's key-value store."""
    internal_kv._internal_kv_put(key, value)


def get_cluster_value(key: bytes) -> bytes | None:
    return internal_kv._internal_kv_get(key)


def delete_cluster_value(key: bytes) -> None:
    internal_kv._internal_kv_del(key)


def list_cluster_keys(prefix: bytes) -> list[bytes]:
    return internal_kv._internal_kv_list(prefix)


def get_serve_url() -> str | None:
    """Return the URL of Serve's HTTP proxy, or None if Serve is not running on the cluster."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return f"http://{client.http_config.host}:{client.http_config.port}" if client else None


def bind_replica_port_to_node_address() -> None:
    """Restrict the replica's gRPC port to the node's IP address. Call this in the deployment's constructor.

    Serve opens that port on all interfaces after the constructor returns, and has no setting to prevent it.
    """
    from ray.serve._private import replica

    add_port, host = replica.add_port_to_grpc_server, ray.util.get_node_ip_address()
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, f"{host}:0")


def run_data_parallel(worker_function: Callable[[], None], scaling_config: Any, run_config: Any) -> None:
    """Run `worker_function` on each Ray Train worker. Unlike TorchTrainer, this creates no torch process group."""
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    DataParallelTrainer(worker_function, scaling_config=scaling_config, run_config=run_config).fit()
