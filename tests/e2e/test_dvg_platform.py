"""DVG under Ray Train and Tune, and from a manifest to a served model."""

import httpx
import pytest

from hfr_core.datasets.manifests import read_manifest
from tests.support.commands import HfrCommand
from tests.support.images import format_landmarks
from tests.support.settings import MINIMAL_GENERATOR_OVERRIDES, TINY_DVG_OVERRIDES, build_set_flags
from tests.support.workspaces import create_mlflow_client, search_mlflow_runs

DVG_FLAGS = ["--preset", "dvg-small", *build_set_flags(*TINY_DVG_OVERRIDES, *MINIMAL_GENERATOR_OVERRIDES)]


@pytest.fixture
def hfr(dlib_file, tmp_path):
    return HfrCommand(tmp_path / "workspace")


def test_ray_train_inside_tune_does_not_deadlock_and_drops_a_diverged_trial(hfr, small_manifest):
    space = "sweep.space={tuning.learning_rate: [null, 1.0e+30]}"
    result = hfr.run_json(
        "sweep", small_manifest, *DVG_FLAGS, *build_set_flags("workers=2", space, "rungs=[0.3]", "generated=0")
    )
    assert [trial["share"] for trial in result["sweep"]["trials"]] == [0.3, 0]
    assert result["sweep"]["winner"] == result["sweep"]["trials"][0]["choices"]


def test_run_stops_poor_trials_early_and_its_model_is_served(hfr, small_manifest):
    space = "sweep.space={tuning.learning_rate: [0.0001, 0.00001, 0.3, 1]}"
    result = hfr.run_json(
        "run", small_manifest, *DVG_FLAGS, *build_set_flags(space, "tuning.learning_rate=0.0001", "rungs=[0.2, 0.5]")
    )
    step_fractions = {trial["choices"]["tuning.learning_rate"]: trial["share"] for trial in result["sweep"]["trials"]}
    assert step_fractions[0.0001] == 0.5
    assert min(step_fractions[0.3], step_fractions[1]) < 0.5
    assert result["sweep"]["winner"]["tuning.learning_rate"] < 0.3

    client = create_mlflow_client(hfr)
    runs = search_mlflow_runs(client)
    generator_run = next(run for run in runs if run.info.run_name == "generator")
    assert {"reconstruction", "kl", "adversarial", "alignment", "diversity"} < generator_run.data.metrics.keys()
    first_trial = next(run for run in runs if run.info.run_name == "trial 1")
    assert [point.step for point in client.get_metric_history(first_trial.info.run_id, "validation_mrr")] == [20, 50]
    assert list(hfr.workspace.rglob("samples.png")) == [
        hfr.workspace / "releases" / result["release"] / "generator/samples.png"
    ]
    assert not list((hfr.workspace / "mlflow").rglob("generator*"))

    hfr("enroll", small_manifest)
    key, photo = hfr("keys", "add", "ann", "--role", "examiner").stdout.strip(), read_manifest(small_manifest)[0]
    with hfr.start_service() as (_, address):
        response = httpx.post(
            f"{address}/v1/search",
            headers={"Authorization": f"Bearer {key}"},
            files={"image": photo.image.read_bytes()},
            data={"landmarks": format_landmarks(photo)},
            timeout=60,
        ).json()
    assert (response["release"], response["candidates"][0]["subject"]) == (result["release"], photo.subject)
    assert response["candidates"][0]["score"] == pytest.approx(1, abs=1e-4)
