"""The commands that train and use a pair generator: `hfr train`, `hfr generate` and `hfr ablate`."""

import json
import re
import signal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from hfr_core import load_matcher
from hfr_core.config.schema import ComputeSettings, FaceSettings, PortraitSettings
from hfr_core.datasets.manifests import read_manifest
from hfr_core.imaging.faces import extract_face
from hfr_core.networks.generator import load_generator
from tests.support.commands import HfrCommand
from tests.support.processes import wait_until
from tests.support.settings import MINIMAL_GENERATOR_OVERRIDES, TINY_DVG_OVERRIDES, build_set_flags

# `hfr ablate` trains 6 generators and 13 backbones, so each gets the minimum of steps and pairs.
MINIMAL_OVERRIDES = [*MINIMAL_GENERATOR_OVERRIDES, "tuning.steps=2", "real=2"]
PRESET_FLAGS = ["--preset", "dvg-small", *build_set_flags(*TINY_DVG_OVERRIDES, *MINIMAL_OVERRIDES)]
IMAGES_PER_SUBJECT = 5


class TrainedModel(NamedTuple):
    directory: Path
    stdout: str
    stderr: str  # includes the import log


@pytest.fixture(scope="module")
def small_manifest(manifest):
    """A manifest of 4 training subjects and 2 test subjects."""
    header, *rows = manifest.read_text().splitlines()
    train_rows, test_rows = ([row for row in rows if f",{split}," in row] for split in ("train", "test"))
    path = manifest.with_name("dvg-commands.csv")
    path.write_text("\n".join([header, *train_rows[: 4 * IMAGES_PER_SUBJECT], *test_rows[: 2 * IMAGES_PER_SUBJECT]]))
    return path


@pytest.fixture(scope="module")
def hfr(dlib_file, tmp_path_factory):
    return HfrCommand(tmp_path_factory.mktemp("workspace"))


@pytest.fixture(scope="module")
def model(hfr, small_manifest, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    hfr_with_import_log = HfrCommand(hfr.workspace, PYTHONPROFILEIMPORTTIME=1)
    result = hfr_with_import_log("train", small_manifest, "--out", directory, *PRESET_FLAGS)
    return TrainedModel(directory, result.stdout, result.stderr)


def read_quality(model):
    return json.loads((model.directory / "generator/quality.json").read_text())


def test_train_reports_losses_and_quality_without_importing_platform(model):
    assert "Generator, step 2 of 2: reconstruction" in model.stderr
    assert "Recogniser, step 2 of 2: real" in model.stderr
    assert re.findall(r"\| +(ray|prefect|mlflow|torch)$", model.stderr, re.MULTILINE) == ["torch"]
    quality = read_quality(model)
    assert (quality["modality"], quality["generated"]["pairs"], quality["real"]["pairs"]) == ("sketch", 6, 8)
    assert quality["generated"]["fid"] > quality["real"]["fid"] > 0
    assert f"{quality['real']['md']:.3f}" in model.stdout
    assert Image.open(model.directory / "generator/samples.png").size == (5 * 136, 6 * 68)
    assert load_matcher(model.directory).training.pretrained["network"]["licence"] == "public domain"


def test_generate_writes_seeded_pairs_and_manifest_with_landmarks(model, tmp_path):
    hfr = HfrCommand(tmp_path / "workspace", HFR_MODELS=tmp_path / "none")
    hfr("generate", model.directory, "--pairs", 17, "--out", tmp_path / "pairs")
    samples = read_manifest(tmp_path / "pairs/manifest.csv")
    assert [sample.modality for sample in samples] == ["sketch", "photo"] * 17
    assert len({sample.subject for sample in samples}) == 17
    assert all(sample.is_synthetic for sample in samples)
    images = np.stack([np.asarray(Image.open(sample.image.path)) for sample in samples])
    (expected,) = load_generator(model.directory).generate_pairs(3, 0, ComputeSettings())
    np.testing.assert_allclose(images[:6], expected.flatten(0, 1).cpu(), atol=1)
    portrait = extract_face(samples[0].image, FaceSettings(), PortraitSettings()).portrait
    np.testing.assert_allclose(portrait[8:-8:2, 8:-8:2], images[0], atol=1)
    rejected = hfr("generate", model.directory, "--pairs", 1, "--seed", 1, "--out", tmp_path / "pairs", status=1)
    assert "lists other faces" in rejected.stderr


def test_killed_train_command_resumes_to_identical_model(hfr, model, small_manifest, tmp_path):
    # The first checkpoint is written at step 10. Without the identity losses, a step is several times as fast.
    overrides = ["generator.steps=40", "checkpoint_seconds=0", "prior=fitted", "batch=8"]
    overrides += ["lambda2=0", "lambda3=0", "lambda4=0"]
    command = ["train", small_manifest, *PRESET_FLAGS, *build_set_flags(*overrides), "--out"]
    killed_hfr = HfrCommand(tmp_path / "workspace")
    with killed_hfr.start(*command, tmp_path / "resumed") as process:
        wait_until(lambda: list(killed_hfr.workspace.glob("features/networks/*/checkpoint.safetensors")))
        process.send_signal(signal.SIGKILL)
    assert not list(killed_hfr.workspace.glob("features/networks/*/weights.safetensors"))
    resumed = killed_hfr.run_json(*command, tmp_path / "resumed")
    uninterrupted = hfr.run_json(*command, tmp_path / "uninterrupted")
    assert resumed["release"] == uninterrupted["release"] != load_matcher(model.directory).id
    assert len({file.read_bytes() for file in tmp_path.glob("*/generator/generator.safetensors")}) == 1


def test_ablate_writes_table_whose_dvg_row_matches_trained_model(hfr, model, small_manifest, tmp_path):
    rows = hfr.run_json("ablate", small_manifest, "--out", tmp_path, *PRESET_FLAGS)["rows"]
    assert list(rows) == [
        *("untuned", "real", "cogan", "vae", "dvg", "no-dist", "no-ip-pair", "no-div"),
        *("1k", "5k", "10k", "50k", "paper-real", "paper-dvg"),
    ]
    assert len({row["fid"] for row in rows.values() if "fid" in row}) == len(list(tmp_path.glob("samples-*"))) == 6
    report = hfr.run_json("evaluate", small_manifest, "--model", model.directory, "--out", tmp_path)
    assert rows["dvg"]["metrics"] == report["metrics"]
    assert rows["dvg"]["md"] == read_quality(model)["generated"]["md"]
    markdown = (tmp_path / "table.md").read_text()
    assert markdown.startswith("Synthetic faces: 6 probes, gallery of 2")
    assert f"| Real pairs alone |  |  | {100 * rows['real']['metrics']['rank_1']:.1f} |" in markdown
