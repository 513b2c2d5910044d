"""HTTP request limits and timeouts, the auditing of rejected requests, and the redaction of the audit log."""

import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from fastapi.testclient import TestClient

from hfr_core.gallery.database.audit_log import append_audit_entries
from hfr_core.gallery.security.audit import verify_audit_log
from serve.app import create_app
from serve.middleware import limits, rejections
from tests.support.galleries import read_audit_log
from tests.support.http import build_auth_header, post_images, start_http_server
from tests.support.images import replace_with_blank
from tests.support.processes import wait_until

pytestmark = pytest.mark.parametrize("workspace", ["sqlite"], indirect=True)


@contextmanager
def start_upload(address, headers, size=limits.MAX_BODY_BYTES):
    """Yield a socket that has sent a search's headers and the start of its body."""
    with socket.create_connection(("127.0.0.1", httpx.URL(address).port), timeout=20) as connection:
        connection.sendall(
            f"POST /v1/search HTTP/1.1\r\nHost: hfr\r\nAuthorization: {headers['Authorization']}\r\n"
            f"Content-Type: multipart/form-data; boundary=x\r\nContent-Length: {size}\r\n\r\n"
            '--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'.encode()
        )
        yield connection


def read_status(connection):
    return int(connection.recv(4096).split()[1])


def select_readable(connections, timeout=0):
    """Return the sockets that have received a response, waiting up to `timeout` seconds for the first."""
    return select.select(connections, [], [], timeout)[0]


def list_rejections(gallery):
    return [(entry.who, entry.details) for entry in read_audit_log(gallery, "refuse")]


def test_stalled_uploads_of_one_key_do_not_block_another(gallery, fold):
    viewer, examiner, admin = (build_auth_header(gallery, role) for role in ("viewer", "examiner", "admin"))
    with start_http_server(gallery) as address, ExitStack() as stack:
        with start_upload(address, viewer) as upload:
            assert read_status(upload) == 403
        uploads = [stack.enter_context(start_upload(address, examiner)) for _ in range(limits.MAX_REQUESTS + 10)]
        rejected_count = len(uploads) - limits.MAX_REQUESTS_PER_KEY
        wait_until(lambda: len(select_readable(uploads)) >= rejected_count, 15)
        assert list(map(read_status, select_readable(uploads))) == [503] * rejected_count
        with httpx.Client(base_url=address, headers=admin, timeout=60) as client, ThreadPoolExecutor(32) as pool:
            assert set(pool.map(lambda _: post_images(client, fold.test[2]).status_code, range(32))) == {200}


def test_received_bytes_are_limited_per_key_and_released(gallery, fold, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUFFERED_BYTES_PER_KEY", 2**20)
    examiner, admin = build_auth_header(gallery, "examiner"), build_auth_header(gallery, "admin")
    with start_http_server(gallery) as address, httpx.Client(base_url=address) as client:
        with start_upload(address, examiner) as first, start_upload(address, examiner) as second:
            first.sendall(bytes(600_000))
            second.sendall(bytes(600_000))
            assert read_status(select_readable([first, second], 10)[0]) == 503
            assert post_images(client, fold.test[2], headers=admin).status_code == 200
        wait_until(
            lambda: client.post("/v1/search", files={"image": bytes(10**6)}, headers=examiner).status_code == 422, 10
        )


@pytest.mark.parametrize(("chunk_size", "expected_status"), [(0, 408), (1, 408), (4096, None)])
def test_body_times_out_only_below_minimum_rate(gallery, monkeypatch, chunk_size, expected_status):
    monkeypatch.setattr(limits, "READ_TIMEOUT_SECONDS", 1)
    with start_http_server(gallery) as address, start_upload(address, build_auth_header(gallery, "examiner")) as upload:
        upload.sendall(bytes(10**6))  # an initial burst does not extend the timeout
        for _ in range(100 if expected_status else 20):
            if readable := select_readable([upload], 0.1):
                break
            upload.sendall(bytes(chunk_size))
        assert (read_status(upload) if readable else None) == expected_status
        assert list_rejections(gallery) == [("key:examiner", {"status": 408, "route": "search"})] * bool(
            expected_status
        )


def test_each_request_has_one_audit_entry_without_secrets_or_values(gallery, fold):
    viewer, admin, sketch = build_auth_header(gallery, "viewer"), build_auth_header(gallery, "admin"), fold.test[2]
    client, start_index = TestClient(create_app(gallery), headers=admin), len(read_audit_log(gallery))
    client.get("/v1/attributes")
    client.post("/v1/preview", files={"image": sketch.image.read_bytes()}, data={"cropped": "true", "case": "7"})
    post_images(client, replace_with_blank(sketch))
    post_images(client, replace_with_blank(sketch), route="/v1/verify", subject=sketch.subject)
    post_images(client, sketch, filter="hiv=SECRET", case="8")
    post_images(client, sketch, landmarks=["70,80,125,80"] * 2)
    client.post("/v1/preview", files={"image": ("SECRET.txt", b"text")})
    post_images(client, sketch, headers=viewer)
    post_images(client, sketch, headers={"Authorization": "Bearer SECRET"})
    client.post("/v1/search", headers={"Content-Length": str(limits.MAX_BODY_BYTES + 1)})
    client.get("/v1/subjects/SECRET?case=9")
    client.get("/SECRET?key=SECRET")
    client.get("/page/absent.js")
    entries = read_audit_log(gallery)[start_index:]
    rows = [
        (entry.who, entry.action, entry.case, entry.details.get("status"), entry.details.get("route"))
        for entry in entries
    ]
    assert rows == [
        ("key:admin", "list_attributes", None, None, None),
        ("key:admin", "preview", "7", None, None),
        ("key:admin", "search", None, None, None),
        ("key:admin", "verify", None, None, None),
        ("key:admin", "refuse", "8", 422, "search"),
        ("key:admin", "refuse", None, 422, "search"),
        ("key:admin", "refuse", None, 422, "preview"),
        ("key:viewer", "refuse", None, 403, "search"),
        ("anonymous", "refuse", None, 401, "search"),
        ("key:admin", "refuse", None, 413, "search"),
        ("key:admin", "refuse", "9", 404, "get_subject"),
        ("key:admin", "refuse", None, 404, None),
    ]
    assert "SECRET" not in str(entries)


def test_anonymous_rejections_over_limit_are_counted_without_write_lock(gallery):
    viewer = build_auth_header(gallery, "viewer")
    with TestClient(create_app(gallery)) as client:
        for _ in range(rejections.MAX_ANONYMOUS_ENTRIES):
            client.get("/v1/me")
        with gallery.database.begin_write():
            assert {client.get("/v1/me").status_code for _ in range(40)} == {401}
        client.get("/v1/attributes", headers=viewer)
    *anonymous_entries, viewer_entry, (caller, summary) = list_rejections(gallery)
    assert (
        anonymous_entries == [("anonymous", {"status": 401, "route": "get_caller"})] * rejections.MAX_ANONYMOUS_ENTRIES
    )
    assert (viewer_entry[0], caller, summary["counts"]) == ("key:viewer", "anonymous", {"401": 40})
    with gallery.database.begin_read() as connection:
        assert verify_audit_log(connection).intact


def test_rejection_counts_are_flushed_periodically(gallery, monkeypatch):
    monkeypatch.setattr(rejections, "FLUSH_INTERVAL_SECONDS", 0.2)
    monkeypatch.setattr(rejections, "MAX_ANONYMOUS_ENTRIES", 0)
    TestClient(create_app(gallery)).get("/v1/me")
    wait_until(lambda: list_rejections(gallery), 10)
    assert [details["counts"] for _, details in list_rejections(gallery)] == [{"401": 1}]


def test_audit_log_is_redacted_for_viewer(gallery, fold):
    viewer, examiner, photo = build_auth_header(gallery, "viewer"), build_auth_header(gallery, "examiner"), fold.test[0]
    client = TestClient(create_app(gallery), headers=examiner)
    gallery.enroll("Quince", photo.image, {"hiv": "positive"})
    post_images(client, photo, filter="hiv=positive", top_k="3")
    post_images(client, fold.test[2], route="/v1/verify", subject="Quince")
    client.get("/v1/subjects/Quince")
    gallery.erase("Quince")
    with gallery.database.begin_write() as connection:
        append_audit_entries(connection, gallery.actor, "future_action", None, {"subject": "Quince"})

    full, redacted = (client.get("/v1/audit", headers=header).json()["entries"] for header in (examiner, viewer))
    assert full == [entry.model_dump() for entry in read_audit_log(gallery)]
    assert [{**entry, "details": None} for entry in redacted] == [
        {**entry, "details": None, "hash": None} for entry in full
    ]
    for text in ("Quince", "hiv", "positive", "score", "match", "candidates", "excluded", f'"{photo.subject}"'):
        assert text not in json.dumps(redacted)
    (details,) = (entry["details"] for entry in redacted if entry["action"] == "search")
    assert (details["top_k"], details["probes"]) == (3, [photo.image.load_content().sha256])
