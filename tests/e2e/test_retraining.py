"""`hfr retrain` against a champion: the gate, unusable files, a killed run, and promotion while `hfr ui` runs."""

import base64
import csv
import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass

import httpx
import pytest
from playwright.sync_api import sync_playwright

from hfr_core import load_matcher, open_gallery
from hfr_core.datasets.manifests import read_manifest
from hfr_core.gallery.releases import read_current_state
from hfr_core.storage.hashing import compute_content_hash
from tests.support.commands import SINGLE_CPU_VARIABLES
from tests.support.manifests import ROWS_PER_SUBJECT, read_rows, write_unsplit_manifest
from tests.support.processes import assert_listens_on_loopback_only, filter_running, list_descendants, wait_until
from tests.support.settings import RETRAINING_FLAGS, build_set_flags
from tests.support.workspaces import (
    SharedWorkspace,
    create_mlflow_client,
    query_prefect,
    read_run_outcomes,
    search_mlflow_runs,
)

CHAMPION_SUBJECT_COUNT = 40


def copy_dataset(manifest, destination):
    return shutil.copytree(manifest.parent, destination) / manifest.name


def read_held_out_hashes(hfr):
    return set(json.loads((hfr.workspace / "runs/held-out.json").read_text())["subjects"])


def read_training_hashes(hfr, release):
    return set(load_matcher(hfr.workspace / "releases" / release).training.subjects)


def read_gallery_state(hfr):
    database = open_gallery(hfr.workspace).database
    try:
        return read_current_state(database)
    finally:
        database.close()


@pytest.fixture
def hfr(scheduled_workspace, tmp_path):
    return scheduled_workspace.copy_to(tmp_path / "workspace", **SINGLE_CPU_VARIABLES)


@pytest.fixture
def source_manifest(large_manifest, tmp_path):
    return copy_dataset(large_manifest, tmp_path / "faces")


def test_reordered_rows_do_not_trigger_training(hfr, source_manifest):
    manifest = write_unsplit_manifest(source_manifest, CHAMPION_SUBJECT_COUNT, reverse=True)
    assert hfr.run_json("retrain", manifest, *RETRAINING_FLAGS)["outcome"] == "unchanged"


def test_worse_challenger_is_rejected_and_the_reason_is_in_mlflow_and_prefect(hfr, source_manifest):
    manifest, initial_state = write_unsplit_manifest(source_manifest, CHAMPION_SUBJECT_COUNT), read_gallery_state(hfr)

    result = hfr.run_json("retrain", manifest, *RETRAINING_FLAGS, *build_set_flags("pca=2"), "--promote")

    assert result["outcome"] == "refused"
    assert result["reason"].startswith("Worse than the champion")
    assert read_gallery_state(hfr) == initial_state
    assert not (hfr.workspace / "releases" / result["release"]).exists()
    client = create_mlflow_client(hfr)
    (run,) = search_mlflow_runs(client, "tags.gate = 'refused'")
    assert run.data.tags["gate_reason"] == result["reason"]
    assert run.data.metrics["gate_challenger_mrr"] < run.data.metrics["gate_champion_mrr"]
    assert len(client.search_model_versions()) == 1
    assert result["reason"] in query_prefect(hfr, "SELECT data FROM artifact ORDER BY created")[-1][0]


def test_retraining_on_new_subjects_resumes_after_a_failed_and_a_killed_run(hfr, source_manifest):
    manifest = write_unsplit_manifest(source_manifest, 70)
    initial_state, initial_held_out = read_gallery_state(hfr), read_held_out_hashes(hfr)
    new_samples = read_manifest(manifest)[ROWS_PER_SUBJECT * CHAMPION_SUBJECT_COUNT :]
    missing_paths = [sample.image.path for sample in new_samples if sample.image.path.stem[-1] in "02"]

    # More than `bad_share` of the files are missing: the run fails, and Prefect stores no subject id.
    for path in missing_paths:
        path.rename(path.with_suffix(".moved"))
    stderr = hfr("retrain", manifest, *RETRAINING_FLAGS, status=1).stderr
    assert re.search(r"\d+ of 350 images .*bad_share.*0\.05", stderr), stderr
    assert read_gallery_state(hfr) == initial_state
    assert initial_held_out < read_held_out_hashes(hfr)
    last_run = hfr.run_json("status")["runs"][0]
    assert (last_run["outcome"], "bad_share" in last_run["reason"]) == ("failed", True)
    assert not any(b"synthetic-00" in file.read_bytes() for file in (hfr.workspace / "prefect").glob("prefect.db*"))

    # Two files stay unusable, which is tolerated. The run is killed after its trial.
    for path in missing_paths[2:]:
        path.with_suffix(".moved").rename(path)
    missing_paths[0].write_text("no image")
    initial_trials = set(hfr.workspace.glob("features/trials/*.json"))
    with hfr.start("retrain", manifest, *RETRAINING_FLAGS, "--promote") as process:
        try:
            wait_until(lambda: set(hfr.workspace.glob("features/trials/*.json")) - initial_trials, 300)
            assert read_run_outcomes(hfr)[-1] == "running"
        finally:
            process.kill()
    assert hfr.run_json("status")["runs"][0]["outcome"] == "interrupted"

    result = hfr.run_json("retrain", manifest, *RETRAINING_FLAGS)
    assert (result["outcome"], result["alias"], result["extraction"]["computed"]) == ("challenger", "challenger", 0)
    assert read_gallery_state(hfr).live == initial_state.live
    with (hfr.workspace / "runs/set-aside.csv").open() as file:
        assert {row["path"] for row in csv.DictReader(file)} == set(map(str, missing_paths[:2]))
    for release in (initial_state.live, result["release"]):
        assert not read_held_out_hashes(hfr) & read_training_hashes(hfr, release)
    subject_hashes = {compute_content_hash(row["subject"]) for row in read_rows(manifest)}
    assert result["gate"]["subjects"] == len(read_held_out_hashes(hfr) & subject_hashes)


@dataclass(frozen=True)
class RunningUi:
    process: subprocess.Popen
    secret: str
    urls: dict


class TestPromotionWhileUiRuns:
    """One retraining replaces a champion that was trained on an erased subject. It runs on the Ray of `hfr ui`."""

    FLAGS = (*RETRAINING_FLAGS, *build_set_flags("pca=40"), "--promote")

    @pytest.fixture(scope="class")
    @classmethod
    def hfr(cls, scheduled_workspace, tmp_path_factory):
        return scheduled_workspace.copy_to(tmp_path_factory.mktemp("ui") / "workspace", **SINGLE_CPU_VARIABLES)

    @pytest.fixture(scope="class")
    @classmethod
    def unsplit_manifest(cls, large_manifest, tmp_path_factory):
        source = copy_dataset(large_manifest, tmp_path_factory.mktemp("ui") / "faces")
        return write_unsplit_manifest(source, CHAMPION_SUBJECT_COUNT)

    @pytest.fixture(scope="class")
    @classmethod
    def ui(cls, hfr):
        """Run `hfr ui`. The teardown asserts that Ctrl-C stops all its processes."""
        with hfr.start("ui") as process:
            try:
                lines = [process.stdout.readline() for _ in range(4)]
                assert "Ctrl-C" in lines[3], process.stderr.read()
                pages = hfr.run_json("status")["pages"]
                assert {page["state"] for page in pages.values()} == {"open"}
                yield RunningUi(process, lines[2].split()[-1], {name: page["url"] for name, page in pages.items()})
                descendants = list_descendants(process)
            finally:
                os.killpg(process.pid, signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(60)
                process.kill()
        assert process.returncode == 0, (hfr.workspace / "logs/platform.log").read_text()[-5000:]
        assert filter_running(descendants) == []
        assert {page["state"] for page in hfr.run_json("status")["pages"].values()} == {"closed"}

    @pytest.fixture(scope="class")
    @classmethod
    def erased_subject(cls, hfr, unsplit_manifest):
        subjects, held_out = (row["subject"] for row in read_rows(unsplit_manifest)), read_held_out_hashes(hfr)
        subject = next(subject for subject in subjects if compute_content_hash(subject) not in held_out)
        assert read_gallery_state(hfr).live in hfr.run_json("erase", subject)["models"]
        return subject

    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, hfr, ui, unsplit_manifest, erased_subject):
        return hfr.run_json("retrain", unsplit_manifest, *cls.FLAGS)

    def test_challenger_excludes_the_erased_subject_and_goes_live(self, hfr, result, erased_subject):
        assert (result["erased_count"], "trained on an erased subject" in result["reason"]) == (1, True)
        assert compute_content_hash(erased_subject) not in read_training_hashes(hfr, result["release"])
        assert (result["outcome"], result["alias"]) == ("live", "champion")
        assert read_gallery_state(hfr).live == result["release"]

    def test_dashboards_show_the_run_and_require_the_secret(self, ui, result):
        basic_auth = {"Authorization": f"Basic {base64.b64encode(f'hfr:{ui.secret}'.encode()).decode()}"}
        for method, url, headers, expected in [
            ("GET", f"{ui.urls['mlflow']}/api/2.0/mlflow/model-versions/search", basic_auth, result["release"]),
            ("POST", f"{ui.urls['prefect']}/api/artifacts/filter", basic_auth, result["reason"]),
            ("GET", f"{ui.urls['ray']}/api/jobs/", {"Authorization": f"Bearer {ui.secret}"}, "hfr retrain"),
        ]:
            assert expected in httpx.request(method, url, headers=headers, timeout=60).text
            assert httpx.request(method, url, timeout=60).status_code == 401

    def test_dashboards_listen_on_loopback_only(self, ui, result):
        assert_listens_on_loopback_only(ui.process, [httpx.URL(url).port for url in ui.urls.values()])

    def test_dashboards_load_no_external_resource(self, program, ui, result):
        requested_urls = []
        with (
            sync_playwright() as playwright,
            playwright.chromium.launch(executable_path=program("chromium")) as browser,
        ):
            page = browser.new_page(http_credentials={"username": "hfr", "password": ui.secret})
            page.on("request", lambda request: requested_urls.append(request.url))
            for name, text in {"mlflow": "Experiments", "prefect": "Login", "ray": "Token"}.items():
                page.goto(ui.urls[name])
                page.get_by_text(text).first.wait_for(timeout=60_000)
        assert len(requested_urls) > len(ui.urls)
        assert [url for url in requested_urls if not url.startswith(("http://127.0.0.1:", "data:", "blob:"))] == []

    def test_rolled_back_release_is_not_promoted_again(self, hfr, result, unsplit_manifest, tmp_path):
        copy = SharedWorkspace(hfr, result).copy_to(tmp_path / "workspace", **SINGLE_CPU_VARIABLES)
        restored_release = copy.run_json("rollback")["release"]
        # A changed setting forces a new run. This one does not affect the model.
        rerun = copy.run_json("retrain", unsplit_manifest, *self.FLAGS, *build_set_flags("bad_share=0.1"))
        assert (rerun["release"], rerun["outcome"]) == (result["release"], "challenger")
        assert "rolled back" in rerun["reason"]
        assert read_gallery_state(copy).live == restored_release
