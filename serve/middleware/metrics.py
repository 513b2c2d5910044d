"""Prometheus metrics of all replicas. A route is labeled by its name, because a path may contain a subject id."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hfr_core.gallery.database.schema import GalleryState
from hfr_core.imaging.detection import detection_counts


class Metrics:
    """The metrics of one replica. `read_peer_metrics` returns the latest rendered metrics of each other replica."""

    def __init__(self, read_peer_metrics: Callable[[], Iterable[bytes]] = list) -> None:
        self.replica_id = str(secrets.randbelow(10**9))
        self._read_peer_metrics = read_peer_metrics
        self._registry = CollectorRegistry()
        options: dict[str, Any] = {"labelnames": ["replica", "route", "status"], "registry": self._registry}
        self._latency = Histogram("hfr_request_seconds", "Time until the response starts.", **options)
        self._errors = Counter("hfr_request_errors", "Responses with a status of 400 or more.", **options)

    def instrument_app(self, app: ASGIApp) -> ASGIApp:
        """Return `app` wrapped in middleware that records the latency and the status of each response."""

        async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
            start_time = time.perf_counter()

            async def send_response(message: Message) -> None:
                if message["type"] == "http.response.start":
                    labels = self.replica_id, getattr(scope.get("route"), "name", "none"), message["status"]
                    self._latency.labels(*labels).observe(time.perf_counter() - start_time)
                    if message["status"] >= 400:
                        self._errors.labels(*labels).inc()
                await send(message)

            await app(scope, receive, send_response)

        return handle_request

    def render_replica(self) -> bytes:
        """Return this replica's metrics in the Prometheus text format."""
        detections = CounterMetricFamily("hfr_detections", "Images searched for a face.", labels=["replica", "outcome"])
        for outcome, count in detection_counts.items():
            detections.add_metric([self.replica_id, outcome], count)
        return generate_latest(_StaticCollector([*self._registry.collect(), detections]))

    def render_all(self, state: GalleryState) -> bytes:
        """Return the metrics of all replicas and the gauges of the gallery's `state`, in the Prometheus text format."""
        families: dict[str, Metric] = {}
        for replica_metrics in (self.render_replica(), *self._read_peer_metrics()):
            for family in text_string_to_metric_families(replica_metrics.decode()):
                if family.name in families:
                    families[family.name].samples += family.samples
                else:
                    families[family.name] = family
        gallery_size = GaugeMetricFamily("hfr_gallery_subjects", "Enrolled subjects.", state.gallery_size)
        live_release = GaugeMetricFamily("hfr_live_release", "1 for the live release.", labels=["release"])
        live_release.add_metric([state.live or ""], 1)
        return generate_latest(_StaticCollector([*families.values(), gallery_size, live_release]))


class _StaticCollector(list[Metric]):
    """A fixed list of metric families with the collector interface that `generate_latest` requires."""

    def collect(self) -> Iterator[Metric]:
        return iter(self)
