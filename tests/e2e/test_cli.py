"""The commands that work in one process."""

import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from hfr_core import evaluate_matcher
from hfr_core.config.presets import PRESET_NAMES
from tests.support.commands import HfrCommand
from tests.support.paths import ROOT
from tests.support.settings import DENSE_FLAGS, SMALL_BOVW_FLAGS

PLATFORM = re.compile(r"\| +(ray|prefect|mlflow|dvc|torch)$", re.MULTILINE)


def test_train_and_evaluate_import_no_platform_and_cache_only_training_descriptors(manifest, matcher, tmp_path):
    hfr = HfrCommand(tmp_path / "workspace", PYTHONPROFILEIMPORTTIME=1)
    trained = hfr("train", manifest, "--out", tmp_path / "model", *SMALL_BOVW_FLAGS)
    evaluated = hfr("evaluate", manifest, "--model", tmp_path / "model", "--out", tmp_path / "report")
    assert "| numba" in re.sub(r"\| +", "| ", trained.stderr)
    assert not PLATFORM.search(trained.stderr + evaluated.stderr)
    assert "Synthetic faces: 36 probes, gallery of 12" in evaluated.stdout
    stored = sum(file.stat().st_size for file in (hfr.workspace / "features/descriptors").rglob("*.parquet"))
    assert stored == pytest.approx(90 * 6894 * 128, rel=0.01)
    by_preset = hfr.run_json("evaluate", manifest, "--out", tmp_path / "again", *SMALL_BOVW_FLAGS)
    assert f"{by_preset['metrics']['rank_1']:.1%}" in evaluated.stdout
    assert (tmp_path / "again/cmc.csv").read_text() == (tmp_path / "report/cmc.csv").read_text()


def test_interrupt_in_finalizer_stops_command():
    script = """
import signal, time, weakref
from flows.cli import install_signal_handlers
install_signal_handlers()
weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
for _ in range(1000):
    time.sleep(0.01)
print("not interrupted")
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.stdout, "KeyboardInterrupt" in process.stderr) == ("", True)


def test_cropped_images_need_no_landmarks_or_detector(fold, tmp_path):
    rows = [f"{sample.image.path},{sample.subject},{sample.modality}\n" for sample in fold.train]
    (tmp_path / "bare.csv").write_text("path,subject,modality\n" + "".join(rows))
    hfr = HfrCommand(tmp_path / "workspace", HFR_MODELS=tmp_path / "none")
    report = hfr.run_json(
        "evaluate", tmp_path / "bare.csv", "--cropped", "--out", tmp_path / "report", *SMALL_BOVW_FLAGS
    )
    assert len(report["folds"]) == 5
    assert report["failures"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.csv"], "absent.csv cannot be read"),
        (["run", "MANIFEST", "--preset", "best"], f"Choose from: {', '.join(PRESET_NAMES)}."),
        (["run", "MANIFEST", *DENSE_FLAGS, "--set", "wrods=3"], "channels.dense.feature.words"),
        (["run", "MANIFEST", "--preset", "dvg", "--set", "words=3"], "--preset dense"),
        (["run", "MANIFEST", "--params", "absent.yaml"], "absent.yaml"),
        (["sweep", "MANIFEST", *DENSE_FLAGS, "--set", "folds=10"], "at least 20 training subjects"),
        (
            ["evaluate", "MANIFEST", "--model", ROOT / "tests/stored/matcher-0.1.0", "--set", "pca=3", "--out", "o"],
            "already trained",
        ),
        (["evaluate", "MANIFEST", "--scores", "a.csv", "--preset", "bovw", "--out", "o"], "cannot be combined"),
        (["evaluate", "MANIFEST", "--scores", "a.csv", "--warp", "0.1", "--out", "o"], "takes no --warp"),
        (
            ["evaluate", "MANIFEST", *DENSE_FLAGS, "--train", "a.csv", "--splits", "b.csv", "--out", "o"],
            "--train and --splits",
        ),
        (["evaluate", "MANIFEST", *DENSE_FLAGS, "--by", "age", "--out", "o"], "It has: modality, synthetic"),
        (["evaluate", "MANIFEST", *DENSE_FLAGS, "--against", "absent", "--out", "o"], "holds no report"),
        (["search", "sketch.png"], "hfr run MANIFEST"),
        (["enroll", "MANIFEST"], "hfr run MANIFEST"),
        (["serve"], "hfr run MANIFEST"),
        (["keys", "add", "ann", "--role", "boss"], "viewer, examiner, admin"),
    ],
)
def test_invalid_arguments_fail_before_platform_starts(arguments, message, manifest, tmp_path):
    hfr = HfrCommand(tmp_path)
    result = hfr(*(manifest if word == "MANIFEST" else word for word in arguments), status=1)
    assert message in result.stderr
    assert result.stdout == ""
    assert not (tmp_path / "prefect").exists()


def test_external_scores_and_embeddings_reproduce_matcher_report(manifest, matcher, tmp_path):
    hfr, rows = HfrCommand(tmp_path / "workspace"), pd.read_csv(manifest).query("split == 'test'")
    expected = evaluate_matcher(matcher, manifest, out=tmp_path / "baseline", workspace=hfr.workspace)
    sides = {"probe": rows[rows.modality != "photo"], "gallery": rows[rows.modality == "photo"]}
    probes, photos = (
        matcher.embed_images([manifest.parent / path for path in table.path], side, landmarks=table.iloc[:, -6:].values)
        for side, table in sides.items()
    )
    scores = pd.DataFrame(
        probes @ photos.T, sides["probe"].path.rename("probe"), sides["gallery"].path.rename("gallery")
    )
    scores.stack().rename("score").to_csv(tmp_path / "scores.csv")
    np.savez(tmp_path / "vectors.npz", path=list(pd.concat(sides.values()).path), embedding=np.vstack([probes, photos]))
    for flags in (["--scores", "scores.csv"], ["--embeddings", "vectors.npz", "--similarity", "inner_product"]):
        flags[1] = tmp_path / flags[1]
        result = hfr("evaluate", manifest, *flags, "--against", tmp_path / "baseline", "--out", tmp_path / "external")
        report = json.loads((tmp_path / "external/report.json").read_text())
        assert report["metrics"] == pytest.approx(expected.metrics)
        assert report["comparison"]["rank_1_sign_test"] == {"better": 0, "worse": 0, "p": 1}
        assert f"Accuracy of {flags[1].stem}. Synthetic faces" in result.stdout
