"""The HTTP service as a Ray Serve application."""

import gc
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError

from hfr_core.errors import HfrError
from hfr_core.gallery.api import open_gallery
from hfr_core.gallery.releases import REFRESH_INTERVAL_SECONDS, get_release_matcher
from hfr_core.imaging.alignment import CROP_SIZE
from hfr_core.imaging.faces import Face
from hfr_core.storage.workspace import Workspace
from serve.app import create_app
from serve.middleware.limits import MAX_REQUESTS
from serve.middleware.metrics import Metrics
from serve.ports import select_free_port
from serve.ray_private_api import (
    bind_replica_port_to_node_address,
    delete_cluster_value,
    get_cluster_value,
    get_serve_url,
    list_cluster_keys,
    put_cluster_value,
)

APPLICATION_NAME = "hfr"
METRICS_KEY_PREFIX = b"hfr-metrics/"  # in Ray's key-value store
METRICS_PUBLISH_INTERVAL_SECONDS = 2
METRICS_EXPIRY_SECONDS = 60


# A replica reserves no CPU, or it would starve the tasks of a small cluster. max_queued_requests bounds the proxy's
# queue. max_ongoing_requests exceeds MAX_REQUESTS, so that stalled uploads never fill the proxy's slots: the replica
# rejects excess requests first.
@serve.deployment(
    ray_actor_options={"num_cpus": 0}, max_ongoing_requests=2 * MAX_REQUESTS, max_queued_requests=2 * MAX_REQUESTS
)
@serve.ingress()
class Search:
    """One replica of the service. The Serve configurations in infra/ refer to this class by name."""

    def __init__(self, workspace: Workspace) -> None:
        bind_replica_port_to_node_address()
        self.gallery, self.metrics = open_gallery(workspace), Metrics(self._read_peer_metrics)
        self._warmed_releases: set[str] = set()
        self._warm_up_releases()
        gc.freeze()  # otherwise each full collection would stall a search while it traverses all imported objects
        threading.Thread(target=self._poll_releases, daemon=True).start()
        threading.Thread(target=self._publish_metrics, daemon=True).start()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self.gallery, self.metrics)

    @property
    def _metrics_key(self) -> bytes:
        return METRICS_KEY_PREFIX + self.metrics.replica_id.encode()

    def _publish_metrics(self) -> None:
        """Share this replica's metrics periodically: a scrape reaches one replica, which must report for all."""
        while True:
            with suppress(RayError):
                put_cluster_value(self._metrics_key, b"%d %s" % (time.time(), self.metrics.render_replica()))
            time.sleep(METRICS_PUBLISH_INTERVAL_SECONDS)

    def _read_peer_metrics(self) -> Iterator[bytes]:
        """Yield the metrics that the other replicas have published, and delete the expired entries."""
        for key in set(list_cluster_keys(METRICS_KEY_PREFIX)) - {self._metrics_key}:
            timestamp, _, metrics = (get_cluster_value(key) or b"0").partition(b" ")
            if time.time() - int(timestamp) < METRICS_EXPIRY_SECONDS:
                yield metrics
            else:
                delete_cluster_value(key)

    def _poll_releases(self) -> None:
        while True:
            time.sleep(REFRESH_INTERVAL_SECONDS)
            self._warm_up_releases()

    def _warm_up_releases(self) -> None:
        """Load the index and kernels of each new release, so that no search waits for them after a promotion."""
        with suppress(HfrError, OSError):  # a search raises the same error and reports it
            searcher = self.gallery.searcher
            for release in set(searcher.refresh_caches().releases) - self._warmed_releases:
                blank_face = Face.from_crop(np.zeros((CROP_SIZE, CROP_SIZE, 3), np.uint8))
                matcher = get_release_matcher(searcher.database.workspace, release)
                searcher.rank_templates(release, matcher.embed_faces([blank_face], "probe"), 1)
                self._warmed_releases.add(release)


def application(arguments: dict[str, str]) -> serve.Application:
    """Build the application from the cluster's environment variables. Serve configurations import this name."""
    return Search.bind(Workspace.from_environment())  # type: ignore[attr-defined]


def deploy_service(workspace: Workspace, host: str, port: int, replicas: int = 1) -> str:
    """Start the service on the connected cluster, and return its URL.

    If Serve is already running there, it keeps its address, and `host` and `port` are ignored.
    """
    if not get_serve_url():
        http_options = {"host": host, "port": select_free_port(host, port)}
        serve.start(http_options=http_options, logging_config={"enable_access_log": False})
    deployment = Search.options(num_replicas=replicas)  # type: ignore[attr-defined]
    serve.run(deployment.bind(workspace), name=APPLICATION_NAME)
    url = get_serve_url()
    assert url
    return url


def undeploy_service() -> None:
    """Remove the service from a cluster that keeps running, and stop Serve if it has no other application."""
    serve.delete(APPLICATION_NAME)
    if not serve.status().applications:
        serve.shutdown()
