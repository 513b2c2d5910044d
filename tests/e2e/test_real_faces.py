"""Accuracy on the datasets in HFR_TEST_DATA (CUFS, FS2K and London), which are not part of the repository."""

import json
import re
import subprocess

import numpy as np
import pytest

from benchmarks.verification import CASES, measure_rates
from hfr_core import phow
from hfr_core.config.overrides import load_settings
from hfr_core.config.schema import FaceSettings
from hfr_core.datasets.manifests import read_manifest
from hfr_core.imaging.detection import find_landmarks
from hfr_core.imaging.faces import extract_face
from tests.support.commands import HfrCommand
from tests.support.images import decode_gray
from tests.support.phow import assert_descriptors_agree, compute_reference_descriptors
from tests.support.settings import DENSE_FLAGS, build_set_flags

BOVW_FLAGS = ("--preset", "bovw")


@pytest.fixture(scope="module")
def hfr(tmp_path_factory):
    """All tests use one workspace, to share its cache of extracted features."""
    return HfrCommand(tmp_path_factory.mktemp("real"))


@pytest.fixture(scope="module")
def cufs(real_data):
    return real_data / "cufs"


def evaluate_bovw(hfr, cufs, fold_names, directory, *options):
    """Return the report of the preset bovw on the folds `fold_names` of CUFS's splits.csv."""
    header, *rows = (cufs / "splits.csv").read_text().splitlines()
    (splits := directory / "splits.csv").write_text(
        "\n".join([header, *(r for r in rows if r.split(",")[0] in fold_names)])
    )
    options = ("--splits", splits, "--out", directory / "report", *BOVW_FLAGS, *options)
    return hfr.run_json("evaluate", cufs / "manifest.csv", *options)


@pytest.fixture(scope="module")
def bovw_report(hfr, cufs, tmp_path_factory):
    """The report of the BoVW paper's settings on two of the five folds, since each costs a k-means run."""
    return evaluate_bovw(hfr, cufs, ("1", "2"), tmp_path_factory.mktemp("bovw"))


@pytest.fixture(scope="module")
def dense_model(hfr, real_data, tmp_path_factory):
    """The directory of a `dense` model that is trained on FS2K."""
    hfr("train", real_data / "fs2k/manifest.csv", "--out", directory := tmp_path_factory.mktemp("dense"), *DENSE_FLAGS)
    return directory


def test_phow_matches_vlfeat(cufs, vlfeat):
    for sample in read_manifest(cufs / "manifest.csv")[:20]:
        crop = extract_face(sample.image, FaceSettings()).crop
        assert_descriptors_agree(phow(crop), compute_reference_descriptors(vlfeat, crop)[0])


def test_detected_eyes_are_near_the_annotations(cufs):
    for sample in read_manifest(cufs / "uncropped.csv"):
        expected = np.array(sample.image.landmarks)
        detected = np.array(find_landmarks(decode_gray(sample.image.read_bytes())).landmarks)
        assert np.abs(detected - expected)[:4].max() < 0.2 * (expected[2] - expected[0])


def test_second_face_cropped_by_the_image_border_is_ignored(real_data):
    landmarks = find_landmarks(decode_gray((real_data / "fs2k/photo/photo1/image0507.jpg").read_bytes())).landmarks
    assert max(landmarks[::2]) < 180


def test_bovw_reproduces_the_published_accuracy_on_cufs(bovw_report):
    assert bovw_report["caption"] == "75 probes, gallery of 75, mean of 2 folds; may be same-picture accuracy"
    assert bovw_report["metrics"]["rank_10"] == pytest.approx(0.85, abs=0.06)


def test_dense_trained_on_fs2k_meets_the_accuracy_targets_on_fs2k_and_cufs(hfr, dense_model, cufs, tmp_path):
    london = cufs.parent / "london/manifest.csv"
    assert float(re.search(r"Rank-1 \| ([\d.]+)%", (dense_model / "card.md").read_text())[1]) > 88
    cases = [*CASES[:2], *CASES[4:]]
    in_distribution, *out_of_distribution = measure_rates(dense_model, cufs.parent, cases, max_count=60)
    assert in_distribution.true_matches > 0.8
    assert max(case.unscreened[1] for case in out_of_distribution) > 0.1
    # The rates are over all pairs, because so few may be decided that one false match would exceed the limit.
    for case in out_of_distribution:  # `not >` also accepts NaN, the rate when no pair is decided
        assert not case.decided * case.screened[0] > 0.03 and not case.decided * case.screened[1] > 0.003, case
    command = ("evaluate", cufs / "manifest.csv", "--model", dense_model, "--distractors", london)
    report = hfr.run_json(*command, "--out", tmp_path)
    assert report["caption"] == "123 probes, gallery of 225; may be same-picture accuracy"
    assert report["metrics"]["rank_1"] > 0.88


def test_sweep_within_a_fold_beats_the_published_settings(hfr, cufs, bovw_report, tmp_path):
    # The preset's search space with one dictionary size, because each size costs a k-means run per fold.
    space = load_settings("bovw").sweep.space | {"words": [300]}
    overrides = build_set_flags(f"sweep.space={json.dumps(space)}", "trials=12", "folds_used=1")
    report = evaluate_bovw(hfr, cufs, ("1",), tmp_path, "--sweep", *overrides)
    assert report["metrics"]["rank_1"] > bovw_report["folds"][0]["metrics"]["rank_1"] + 0.15


def test_served_model_identifies_unseen_sketches_sent_with_curl(hfr, dense_model, cufs, program):
    curl = program("curl")
    hfr("promote", dense_model)
    assert hfr.run_json("enroll", cufs / "manifest.csv")["gallery_size"] == 123
    key = hfr("keys", "add", "desk", "--role", "examiner").stdout.strip()
    sketches = [sample for sample in read_manifest(cufs / "manifest.csv") if not sample.is_photo][::4]
    with hfr.start_service() as (_, address):
        command = [curl, "-sSf", "-H", f"Authorization: Bearer {key}", f"{address}/v1/search", "-F"]
        responses = [json.loads(subprocess.check_output([*command, f"image=@{s.image.path}"])) for s in sketches]
    is_correct = [r["candidates"][0]["subject"] == s.subject for r, s in zip(responses, sketches, strict=True)]
    assert len(is_correct) == 31
    assert np.mean(is_correct) > 0.9
