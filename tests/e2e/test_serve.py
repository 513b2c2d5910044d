"""`hfr serve` on Ray Serve, and the commands that change the gallery and the release while it runs."""

import json
import os
import re
import signal
import socket
import time

import httpx

from flows.pipelines.gallery_mapper import MIN_RAY_PHOTO_COUNT
from hfr_core.imaging.alignment import Landmarks
from tests.support.commands import SINGLE_CPU_VARIABLES, HfrCommand
from tests.support.images import format_landmarks, replace_with_blank
from tests.support.processes import assert_listens_on_loopback_only, filter_running, list_descendants
from tests.support.settings import SMALL_DENSE_OVERRIDES, build_set_flags
from tests.support.workspaces import assert_not_logged, create_mlflow_client, search_mlflow_runs, select_params


def train_challenger(hfr, manifest):
    """Run two presets against each other, assert that `dense` becomes the challenger, and return the result."""
    overrides = build_set_flags(*SMALL_DENSE_OVERRIDES, "samples=8000", "trials=1", "folds_used=1")
    hfr = HfrCommand(hfr.workspace, **hfr.env | SINGLE_CPU_VARIABLES)
    result = hfr.run_json("run", manifest, "--preset", "bovw", "--preset", "dense", *overrides)
    assert result["presets"]["bovw"]["mrr"] < result["presets"]["dense"]["mrr"]
    assert (result["preset"], list(result["report"]["folds"][0]["settings"]["channels"])) == ("dense", ["dense"])
    assert (result["version"], result["alias"]) == (2, "challenger")
    runs = search_mlflow_runs(create_mlflow_client(hfr), "run_name = 'run'")
    assert [select_params(run.data.params, ["words"]) for run in runs[:2]] == [{"words": "32"}] * 2  # one per preset
    return result


def get_champion_version(hfr):
    return create_mlflow_client(hfr).get_model_version_by_alias("hfr", "champion").version


def test_two_replicas_see_every_change_listen_on_loopback_and_log_no_subject(
    trained_workspace, trained_hfr, manifest, fold
):
    hfr, first_release, sketch = trained_hfr, trained_workspace.results["run"]["release"], fold.test[2]
    assert hfr.run_json("enroll", manifest)["gallery_size"] == 30
    key = hfr("keys", "add", "desk", "--role", "admin").stdout.strip()
    expected = hfr.run_json("search", sketch.image.path, "--landmarks", format_landmarks(sketch), "--top-k", 5)
    with (
        hfr.start_service("--replicas", 2) as (process, address),
        httpx.Client(base_url=address, headers={"Authorization": f"Bearer {key}"}, timeout=60) as http,
    ):

        def post_image(route, sample=sketch, **data):
            files = {"image": ("Quince.png", sample.image.read_bytes())}
            return http.post(route, files=files, data={"landmarks": format_landmarks(sample), **data})

        def sample_replica_states():
            """Return the distinct pairs (release, whether Quince/7 is a candidate) of 12 searches."""
            results = [post_image("/v1/search").json() for _ in range(12)]
            return {(r["release"], "Quince/7" in [c["subject"] for c in r["candidates"]]) for r in results}

        response = post_image("/v1/search", top_k="5")
        assert response.json() == expected
        assert http.get("/v1/audit?limit=1000").json()["entries"][-1]["request"] == response.headers["X-Request-ID"]
        verification = post_image("/v1/verify", subject=sketch.subject).json()
        assert verification["false_match_rate"] == 0.02, verification["warnings"]
        assert "Drop images" in httpx.get(address).text
        assert httpx.post(f"{address}/v1/subjects/Quince/photos").status_code == 401
        assert post_image("/v1/subjects/Quince%2F7/photos", replace_with_blank(sketch)).status_code == 422
        assert post_image("/v1/subjects/Quince%2F7/photos", fold.test[0]).json()["enrolled"] == 1
        assert sample_replica_states() == {(first_release, True)}
        descendants = list_descendants(process)
        assert_listens_on_loopback_only(process, [httpx.URL(address).port])

        challenger = train_challenger(hfr, manifest)
        with hfr.start("promote", 2, "--report", challenger["report_folder"]) as promotion:
            while promotion.poll() is None:
                assert post_image("/v1/search").status_code == 200
                time.sleep(0.1)  # leaves the CPU to the promotion
        assert sample_replica_states() == {(challenger["release"], True)}
        assert get_champion_version(hfr) == 2
        assert http.delete("/v1/subjects/Quince%2F7").json()["photos"] == 1
        assert hfr.run_json("rollback")["version"] == get_champion_version(hfr) == 1
        assert sample_replica_states() == {(first_release, False)}
        assert len({re.search(r'replica="(\d+)"', http.get("/metrics").text)[1] for _ in range(30)}) == 2

        os.killpg(process.pid, signal.SIGTERM)  # as a service manager does
        assert process.wait(60) == 0
    assert filter_running(descendants) == []
    assert_not_logged(hfr, b"Quince", b"synthetic-00", key.encode())


def test_bulk_enrollment_runs_on_ray_and_lists_rejected_rows(trained_hfr, fold, tmp_path):
    photo, rows = fold.train[0], [f"path,subject,modality,{','.join(Landmarks._fields)}"]
    for index in range(MIN_RAY_PHOTO_COUNT):
        (tmp_path / f"{index}.png").symlink_to(photo.image.path)
        rows.append(f"{index}.png,{index % 20},photo,{format_landmarks(photo)}")  # one image under 20 subject ids
    (tmp_path / "bulk.csv").write_text("\n".join([*rows, f"Quince.png,Quince,photo,{format_landmarks(photo)}"]))

    enrollment = trained_hfr("enroll", tmp_path / "bulk.csv", "--json", status=1)

    result = json.loads(enrollment.stdout)
    assert "Starting Ray" in enrollment.stderr
    assert (result["enrolled"], result["already_enrolled"]) == (20, MIN_RAY_PHOTO_COUNT - 20)
    (rejection,) = result["rejected"]
    assert rejection["row"] == MIN_RAY_PHOTO_COUNT + 2
    assert rejection["reason"].startswith("it cannot ")
    assert_not_logged(trained_hfr, b"Quince")


def test_serve_reports_a_port_in_use(trained_hfr):
    trained_hfr.env |= SINGLE_CPU_VARIABLES
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "--port" in trained_hfr("serve", "--port", listener.getsockname()[1], status=1).stderr


def test_promote_reports_an_unknown_version(trained_hfr):
    assert "no model version 99" in trained_hfr("promote", 99, status=1).stderr
