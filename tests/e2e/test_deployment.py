"""The service deployed from infra/serve.yaml, on S3 and PostgreSQL, while MLflow, Prefect and the cluster are down."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from hfr_core import open_gallery
from hfr_core.cache.store import FeatureStore
from hfr_core.features.extraction import extract_features
from hfr_core.matching.matcher import Matcher
from hfr_core.storage.atomic_writes import write_file
from hfr_core.storage.workspace import Workspace
from tests.support.commands import HfrCommand
from tests.support.galleries import activate_matcher
from tests.support.images import format_landmarks, replace_with_blank
from tests.support.paths import ROOT
from tests.support.processes import find_descendants, wait_until
from tests.support.servers import HOST, SECRET, Servers, find_free_ports, is_responding, reserve_closed_address

CLIENT_COUNT = 4


@pytest.fixture
def servers(program, postgresql, tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("servers")) as servers, reserve_closed_address() as closed_address:
        servers.start_s3(program("weed"))
        servers.variables |= {
            "HFR_GALLERY_URL": postgresql.create_database(),
            "HFR_MLFLOW_URL": f"http://{closed_address}",
            "HFR_PREFECT_URL": f"http://{closed_address}",
            "HFR_RAY_ADDRESS": closed_address,
            "RAY_AUTH_TOKEN": SECRET,
        }
        yield servers


@pytest.fixture
def bucket(servers):
    with servers.open_bucket() as bucket:
        return bucket


@pytest.fixture
def release(servers, bucket, settings, fold, tmp_path):
    """The id of a live model, whose files and cached features are in S3."""
    workspace = Workspace(tmp_path / "training", servers.variables["HFR_GALLERY_URL"], bucket / "hfr")
    matcher = Matcher.fit(settings, extract_features(fold.train, settings, FeatureStore.from_workspace(workspace)))
    activate_matcher(gallery := open_gallery(workspace), matcher)
    gallery.database.close()
    return matcher.id


def upload_photos(bucket, samples):
    """Upload the photos among `samples` with a manifest, and return the manifest's URL."""
    photos = [sample for sample in samples if sample.is_photo]
    for photo in photos:
        write_file(bucket / "photos" / photo.image.path.name, photo.image.read_bytes())
    rows = [f"{photo.image.path.name},{photo.subject},photo" for photo in photos]
    write_file(bucket / "photos/manifest.csv", "\n".join(["path,subject,modality", *rows]))
    return "s3://faces/photos/manifest.csv"


def test_service_survives_a_killed_replica_and_aggregates_metrics(yunet, servers, bucket, release, fold, tmp_path):
    hfr, sketch = HfrCommand(tmp_path / "workspace", **servers.variables), fold.test[2]
    assert hfr.run_json("enroll", upload_photos(bucket, fold.test))["gallery_size"] == 12
    key = hfr("keys", "add", "desk", "--role", "admin").stdout.strip()
    expected = hfr.run_json("search", sketch.image.path, "--landmarks", format_landmarks(sketch))
    config, (port,) = yaml.safe_load((ROOT / "infra/serve.yaml").read_text()), find_free_ports(1)
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config | {"http_options": {"host": HOST, "port": port}}))
    service = servers.start_serve(tmp_path / "serve.yaml")
    address, stop_event, status_codes = f"http://{HOST}:{port}", threading.Event(), []
    wait_until(lambda: is_responding(f"{address}/readyz", max_status=299), 300, 0.3)

    def list_replicas():
        return find_descendants(service, "ray::ServeReplica")

    def post_search(sample, **data):
        return http.post("/v1/search", files={"image": sample.image.read_bytes()}, data=data)

    def generate_load():
        while not stop_event.wait(0.5):
            response = post_search(sketch, landmarks=format_landmarks(sketch))
            status_codes.append(response.status_code)
            assert response.status_code != 200 or response.json() == expected

    def sum_metric(name, **labels):
        samples = (s for family in text_string_to_metric_families(http.get("/metrics").text) for s in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    with httpx.Client(base_url=address, headers={"Authorization": f"Bearer {key}"}, timeout=60) as http:
        wait_until(lambda: len(set(re.findall(r'replica="\d+"', http.get("/metrics").text))) == 2, interval=0.3)
        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            clients = [pool.submit(generate_load) for _ in range(CLIENT_COUNT)]
            try:
                wait_until(lambda: len(status_codes) > 20)
                (killed := list_replicas()[0]).kill()
                wait_until(lambda: len(status_codes) > 80 and len(set(list_replicas()) - {killed}) == 2, interval=0.3)
            finally:
                stop_event.set()
            for client in clients:
                client.result()
        assert len(status_codes) - status_codes.count(200) <= CLIENT_COUNT, "only in-flight requests may fail"

        assert [post_search(replace_with_blank(sketch)).status_code for _ in range(6)] == [422] * 6
        # A scrape reaches either replica, and its copy of the other replica's counters may be a few seconds old.
        wait_until(lambda: sum_metric("hfr_detections_total", outcome="failed") == 6, 20, 0.3)
        wait_until(lambda: sum_metric("hfr_request_errors_total", route="search", status="422") == 6, 20, 0.3)
        assert (sum_metric("hfr_gallery_subjects"), sum_metric("hfr_live_release", release=release)) == (12, 1)

        assert list((bucket / "hfr/features/histograms").glob("*"))
        erasure = http.delete(f"/v1/subjects/{fold.train[0].subject}").json()
        assert (erasure["training_images"], erasure["models"]) == (5, [release])
        assert not list((bucket / "hfr/features/histograms").glob("*"))
