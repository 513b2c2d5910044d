"""The HTTP routes: authorization, validation, error responses and conformance to the OpenAPI document."""

import io
import json
import re
import struct
import subprocess
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import islice
from urllib.parse import quote

import httpx
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from hfr_core import open_gallery
from hfr_core.gallery.security.keys import ROLES, revoke_key
from hfr_core.storage.workspace import Workspace
from serve.app import create_app
from serve.middleware.limits import MAX_BODY_BYTES
from tests.support.galleries import activate_matcher, read_audit_log
from tests.support.http import build_auth_header, post_images, start_http_server
from tests.support.images import encode_image, replace_with_blank
from tests.support.paths import BIN

sqlite_only = pytest.mark.parametrize("workspace", ["sqlite"], indirect=True)


@pytest.fixture
def admin_header(gallery):
    return build_auth_header(gallery, "admin")


@pytest.fixture
def client(gallery, admin_header):
    return TestClient(create_app(gallery), headers=admin_header)


def build_png_header(width, height):
    """Return a PNG that declares the given size and has no pixel data."""
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0), b"IDAT")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


@sqlite_only
def test_each_route_requires_valid_key_with_minimum_role(client, gallery, admin_header):
    headers = {role: build_auth_header(gallery, role) for role in ("viewer", "examiner")} | {"admin": admin_header}
    min_roles = dict.fromkeys(("/v1/release", "/v1/me", "/v1/audit", "/metrics"), "viewer")
    min_roles["/v1/subjects/{id}/photos"] = "admin"
    paths = client.get("/openapi.json").json()["paths"]
    for path in paths.keys() - {"/healthz", "/readyz"}:
        for method in paths[path]:
            url = path.format(id="nobody", photo=1)
            min_role = "admin" if method == "delete" else min_roles.get(path, "examiner")
            statuses = {role: client.request(method, url, headers=headers[role]).status_code for role in ROLES}
            forbidden_roles = [role for role, status in statuses.items() if status == 403]
            assert forbidden_roles == list(ROLES[: ROLES.index(min_role)]), (method, path)
            assert client.request(method, url, headers={"Authorization": ""}).status_code == 401
    key = admin_header["Authorization"].split()[1]
    for header in ("Bearer", "Bearer wrong", f"Basic {key}"):
        assert client.get("/v1/me", headers={"Authorization": header}).status_code == 401
    files = gallery.database.workspace.ensure_directory("gallery").iterdir()
    assert key.encode() not in subprocess.check_output(["cat", *files])
    revoke_key(gallery.database, "admin")
    statuses = [client.get(path).status_code for path in ("/", "/healthz", "/readyz", "/openapi.json", "/v1/me")]
    assert statuses == [200, 200, 200, 401, 401]


def test_subject_id_is_preserved_from_enrollment_to_erasure(client, gallery, fold):
    photo = fold.train[0]
    for subject in ("a/b", "x/photos", "/..//", "<img src=x>", "=1+1", "007", "50% ?#'\"", "Łukasz 名", "0\n07"):
        url, attributes = f"/v1/subjects/{quote(subject, safe='')}", {"note": subject + "!", "age": 31}
        enrollment = post_images(
            client, photo, replace_with_blank(photo), route=f"{url}/photos", attributes=json.dumps(attributes)
        ).json()
        assert (enrollment["enrolled"], "blank" in enrollment["rejected"][0]["reason"]) == (1, True)
        (candidate,) = post_images(client, photo, top_k="1").json()["candidates"]
        assert (candidate["subject"], candidate["attributes"]) == (subject, attributes | {"age": "31"})
        assert client.get(url).json()["photos"][0]["photo"] == candidate["photo"]
        assert client.get(f"/v1/photos/{candidate['photo']}").content == photo.image.read_bytes()
        assert client.delete(url, params={"case": "7"}, headers={"X-Request-ID": "r1"}).json()["photos"] == 1
        responses = (client.get(url), client.delete(url), client.get(f"/v1/photos/{candidate['photo']}/preview"))
        assert [response.status_code for response in responses] == [404] * 3
    last_entry = read_audit_log(gallery, "erase")[-1]
    assert (last_entry.who, last_entry.case, last_entry.request, last_entry.details["subject"]) == (
        "key:admin",
        "7",
        "r1",
        "0\n07",
    )
    assert client.get("/v1/audit", params={"after": last_entry.number - 1, "limit": 1}).json()["entries"] == [
        last_entry.model_dump()
    ]
    assert client.get("/v1/subjects/a%00").status_code == 404


@sqlite_only
def test_invalid_request_error_names_cause(yunet, client, fold):
    sketch, huge_upload = fold.test[2], ("image", ("huge.png", build_png_header(8900, 8900)))
    for response, cause in [
        (post_images(client, replace_with_blank(sketch)), "probe.png: it is blank"),
        (post_images(client, replace_with_blank(sketch), landmarks=[]), "no face was found"),
        (post_images(client, sketch, landmarks="1,2,three,4"), "numbers between commas"),
        (post_images(client, sketch, landmarks=["70,80,125,80"] * 2), "for each of the 1"),
        (post_images(client, sketch, top_k="0"), "top_k"),
        (post_images(client, sketch, top_k="10001"), "top_k"),
        (post_images(client, sketch, route="/v1/search?filter=sex=male"), "go in its form"),
        (post_images(client, sketch, filters="sex=male"), "filters"),
        (post_images(client, sketch, route="/v1/verify"), "either a subject or a photo"),
        (post_images(client, sketch, route="/v1/subjects/a/photos", attributes="[1]"), "JSON object"),
        (post_images(client, replace_with_blank(sketch), route="/v1/subjects/a/photos"), "No photo was enrolled"),
        (client.post("/v1/search", data={"image": "text"}), "image=@FILE"),
        (client.post("/v1/search"), "image=@FILE"),
        (client.post("/v1/search", files=[("image", b"x")] * 17), "at most 16"),
        (client.post("/v1/search", files={"image": build_png_header(10_000, 9000)}), "80 megapixels"),
        (client.post("/v1/search/batch", files=[huge_upload] * 17), "1,280 megapixels"),
    ]:
        assert (response.status_code, cause in response.text) == (422, True), response.text
        assert not re.search(r"--[a-z]", response.text), "an HTTP error must not name a command-line flag"
    assert client.post("/v1/search", headers={"Content-Length": str(MAX_BODY_BYTES + 1)}).status_code == 413
    body_start = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    assert (
        client.post("/v1/search", content=iter([body_start, bytes(MAX_BODY_BYTES)]), headers=headers).status_code == 413
    )


@sqlite_only
def test_600_dpi_scan_is_searched_without_temporary_files(yunet, client, fold, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    sketch, page = fold.test[2], Image.new("RGB", (4961, 7016), "white")
    face = Image.open(io.BytesIO(sketch.image.read_bytes()))
    page.paste(face.resize((12 * face.width, 12 * face.height)), (900, 1500))
    result = client.post("/v1/search", files={"image": encode_image(page, "TIFF")}, data={"top_k": "3"}).json()
    assert sketch.subject in [candidate["subject"] for candidate in result["candidates"]]


@sqlite_only
@pytest.mark.parametrize("limit_name", ["MAX_REQUESTS", "MAX_REQUESTS_PER_KEY"])
def test_excess_requests_get_503_immediately_and_admitted_ones_complete(gallery, admin_header, monkeypatch, limit_name):
    monkeypatch.setattr(f"serve.middleware.limits.{limit_name}", max_requests := 8)
    pool_limits = httpx.Limits(max_connections=None)
    with (
        start_http_server(gallery) as address,
        httpx.Client(base_url=address, headers=admin_header, limits=pool_limits) as client,
    ):
        # Each admitted request blocks until it can write its audit entry.
        with ThreadPoolExecutor(max_requests + 10) as pool, gallery.database.begin_write():
            futures = [pool.submit(client.get, "/v1/subjects", timeout=60) for _ in range(max_requests + 10)]
            rejections = [future.result() for future in islice(as_completed(futures), 10)]
            assert {(response.status_code, response.headers["Retry-After"]) for response in rejections} == {(503, "1")}
            assert client.get("/healthz").status_code == 200
        assert [future.result().status_code for future in futures].count(200) == max_requests
        families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    counts_by_status = {
        sample.labels["status"]: sample.value
        for sample in samples
        if sample.name.endswith("_count") and sample.labels["route"] != "healthy"
    }
    assert counts_by_status == {"200": max_requests, "503": 10}
    assert [sample.value for sample in samples if sample.name == "hfr_gallery_subjects"] == [12]


@sqlite_only
def test_unexpected_exception_is_logged_without_its_message(client, gallery, caplog, monkeypatch):
    monkeypatch.setattr(type(gallery), "subject", lambda self, subject, case: {}[subject])
    assert client.get("/v1/subjects/Quince").status_code == 500
    assert "KeyError" in caplog.text
    assert "Quince" not in caplog.text


@sqlite_only
def test_responses_conform_to_openapi_schema(gallery, admin_header, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--checks", checks, "--max-examples", "15", "--seed", "1", "--phases", "coverage,fuzzing"]
    options += ["--request-timeout", "120"]
    with start_http_server(gallery) as address:
        header = f"Authorization: {admin_header['Authorization']}"
        command = [BIN / "schemathesis", "run", f"{address}/openapi.json", "--header", header, *options]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


def test_empty_gallery_is_not_ready(tmp_path, matcher, fold):
    gallery = open_gallery(Workspace(tmp_path))
    activate_matcher(gallery, matcher)
    client = TestClient(create_app(gallery))
    response = post_images(client, fold.test[2], headers=build_auth_header(gallery, "admin"))
    assert (response.status_code, client.get("/readyz").status_code) == (503, 503)
    assert "hfr enroll" in response.text
