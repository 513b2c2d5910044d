"""The pipeline of dvc.yaml, in a copy of the project."""

import json
import os
import re
import shutil
import subprocess

import pytest
import yaml

from hfr_core.storage.atomic_writes import write_file
from tests.support.commands import SINGLE_CPU_VARIABLES
from tests.support.paths import BIN, copy_numba_cache, copy_project
from tests.support.settings import SMALL_DENSE_OVERRIDES, TINY_DVG_OVERRIDES


@pytest.fixture
def project(program, tmp_path):
    program("git")
    project = copy_project(tmp_path / "project")
    copy_numba_cache(project)  # Ray's workers import hfr_core from the working directory
    return project


@pytest.fixture
def dvc(project, tmp_path):
    env = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "DVC_SITE_CACHE_DIR": str(tmp_path / "cache")}
    env |= SINGLE_CPU_VARIABLES | {"HFR_WORKSPACE": str(tmp_path / "workspace")}

    def run_dvc(*arguments):
        result = subprocess.run(["dvc", *arguments], cwd=project, env=env, capture_output=True, text=True, timeout=500)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_dvc


def append_overrides(params_file, overrides):
    with params_file.open("a") as file:
        file.writelines(f"{override.replace('=', ': ')}\n" for override in overrides)


def parse_executed_stages(output):
    return re.findall(r"Running stage '(\w+)'", output)


def test_pipeline_trains_dvg_and_does_not_cache_the_generator(dlib_file, project, dvc, small_manifest):
    stages = (project / "dvc.yaml").read_text()
    stages = stages.replace("preset: person", "preset: dvg-small").replace("settings: params.", "settings: params-dvg.")
    (project / "dvc.yaml").write_text(stages)
    append_overrides(project / "params-dvg.yaml", [*TINY_DVG_OVERRIDES, "trials=1", "rungs=[1]"])
    shutil.copytree(small_manifest.parent, project / "experiment/synthetic")
    for name in ("descriptors.json", "sweep/winner.yaml"):  # stubs for the outputs of extract and sweep
        write_file(project / "experiment" / name, "{}")
    assert parse_executed_stages(dvc("repro", "--downstream", "train")) == ["train", "evaluate"]
    report = json.loads((project / "experiment/report/report.json").read_text())
    assert report["folds"][0]["settings"]["channels"]["network"]["feature"]["backbone"] == "dlib"
    assert (project / "experiment/model/generator/samples.png").exists()
    listings = [file.read_text() for file in (project / ".dvc/cache").rglob("*.dir")]
    assert ["generator" in listing for listing in listings if "matcher.json" in listing] == [False]


def test_repro_reruns_only_the_stages_that_depend_on_a_changed_parameter(project, dvc):
    def update_params(section, **changes):
        params = yaml.safe_load((project / "params.yaml").read_text())
        params[section] |= changes
        (project / "params.yaml").write_text(yaml.safe_dump(params, sort_keys=False))

    def reproduce(section, **changes):
        update_params(section, **changes)
        return parse_executed_stages(dvc("repro"))

    stages = (project / "dvc.yaml").read_text().replace("preset: person", "preset: dense")  # the cheaper preset
    shutil.copy(project / "params-dense.yaml", project / "params.yaml")
    (project / "dvc.yaml").write_text(stages.replace("hfr synthesize", "hfr synthesize --subjects 20"))
    append_overrides(project / "params.yaml", SMALL_DENSE_OVERRIDES)
    all_stages = ["synthesize", "extract", "sweep", "train", "evaluate"]
    assert reproduce("sweep", trials=2, folds_used=1, space={"ridge": [0.4, 0.8]}) == all_stages
    assert reproduce("sweep") == []
    assert reproduce("report", ranks=[1, 3]) == ["train", "evaluate"]  # the model card reports these ranks too

    metrics = json.loads(dvc("metrics", "show", "--json"))[""]["data"]["experiment/report/metrics.json"]["data"]
    assert metrics["synthetic"] is True
    assert 0.1 < metrics["rank_1"] <= metrics["rank_3"]
    plots = json.loads(dvc("plots", "show", "--json"))["data"]
    assert plots["experiment/report/cmc.csv"][0]["content"]["data"]["values"][0]["rank"] == "1"
    assert "experiment/report/roc.csv" in plots
    update_params("sweep", trials=1)
    assert list(json.loads(dvc("status", "--json"))) == ["sweep"]
