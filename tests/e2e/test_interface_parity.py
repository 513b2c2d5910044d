"""HTTP, the command line and the Python API return the same results for one gallery."""

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import text

from serve.app import create_app
from tests.support.commands import HfrCommand
from tests.support.http import build_auth_header, post_images
from tests.support.images import format_landmarks

pytestmark = pytest.mark.parametrize("workspace", ["sqlite"], indirect=True)


def test_http_cli_and_python_return_equal_results(gallery, workspace, fold):
    client = TestClient(create_app(gallery), headers=build_auth_header(gallery, "admin"))
    hfr, sketches, subject = HfrCommand(workspace.root), fold.test[2:4], fold.test[0].subject
    paths, landmarks = [sketch.image.path for sketch in sketches], list(map(format_landmarks, sketches))
    landmark_flags = [argument for value in landmarks for argument in ("--landmarks", value)]

    fields = {"top_k": "3", "case": "<b>7</b>", "filter": "synthetic=true", "modality": "thermal"}
    result = post_images(client, *sketches, **fields).json()
    options = {"case": "<b>7</b>", "filters": ["synthetic=true"], "modality": "thermal", "landmarks": landmarks}
    assert result == gallery.search(paths, 3, **options).model_dump()
    flags = ("--top-k", 3, "--case", "<b>7</b>", "--filter", "synthetic=true", "--modality", "thermal")
    assert result == hfr.run_json("search", *paths, *landmark_flags, *flags)
    assert (len(result["candidates"]), result["gallery_size"], len(result["warnings"])) == (3, 12, 2)
    assert "not identifications" in result["notice"]

    http_rows = post_images(client, *sketches, route="/v1/search/batch").json()["results"]
    cli_rows = hfr.run_json("search", *paths, *landmark_flags, "--each")["results"]
    assert [row["candidates"] for row in http_rows] == [row["candidates"] for row in cli_rows]
    verdict = post_images(client, sketches[0], route="/v1/verify", subject=subject).json()
    assert verdict == hfr.run_json("verify", paths[0], *landmark_flags[:2], "--subject", subject)
    assert client.get("/v1/release").json().items() < hfr.run_json("status").items()
    assert client.get("/v1/subjects?limit=2").json() == hfr.run_json("subjects", "--limit", 2)


def test_audit_command_detects_deleted_entry(gallery, workspace, fold):
    hfr, subject = HfrCommand(workspace.root), fold.test[0].subject
    for _ in range(4):
        gallery.subjects()
    assert f"Erased {subject}: 2 photo(s)" in hfr("erase", subject).stdout
    assert "The log is intact" in hfr("audit").stdout
    with gallery.database.begin_write() as connection:
        connection.execute(text("DELETE FROM hfr_audit WHERE number = 4"))
    assert "missing after entry 3" in hfr("audit", status=1).stderr
