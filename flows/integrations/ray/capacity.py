"""The resources of the connected Ray cluster, and waiting for it to scale up."""

from collections.abc import Sequence

import ray
from ray.util import placement_group, remove_placement_group

from serve.ray_private_api import has_autoscaler

NodeResources = dict[str, float]  # such as {"CPU": 8, "GPU": 1}
NODE_TIMEOUT_SECONDS = 600


def get_node_resources() -> list[NodeResources]:
    """Return the total resources of each live node."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def count_cpus(nodes: Sequence[NodeResources]) -> int:
    return int(sum(node.get("CPU", 0) for node in nodes))


def wait_for_capacity(worker_count: int, gpus_per_worker: float, after_node_loss: bool = False) -> list[NodeResources]:
    """Wait for an autoscaler, or the replacement of a lost node, to fit the workers; return the nodes' resources.

    Ray does not report which nodes it could add, so this requests the resources and waits up to
    `NODE_TIMEOUT_SECONDS`. The result may still be insufficient.
    """
    if after_node_loss or has_autoscaler():
        request = placement_group([{"CPU": 1} | ({"GPU": gpus_per_worker} if gpus_per_worker else {})] * worker_count)
        try:
            request.wait(NODE_TIMEOUT_SECONDS)
        finally:
            remove_placement_group(request)
    return get_node_resources()
