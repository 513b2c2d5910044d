"""A full disk, damaged files, and concurrent commands."""

import json
import os
import subprocess

import pytest

from hfr_core import HfrError, load_matcher
from hfr_core.cache.store import FeatureStore
from hfr_core.datasets.manifests import select_photos
from hfr_core.evaluation.record import Conditions, EvaluationRecord, load_record
from hfr_core.evaluation.reporting.report import write_report
from hfr_core.evaluation.scoring import EvaluationCase, score_cases
from hfr_core.features.extraction import extract_features
from hfr_core.storage.workspace import Workspace
from tests.support.commands import HfrCommand
from tests.support.galleries import create_gallery
from tests.support.images import format_landmarks
from tests.support.paths import BIN
from tests.support.settings import DENSE_FLAGS, SMALL_BOVW_FLAGS, build_set_flags

# Runs hfr commands on a copy of `original` in a tmpfs that has only $0 bytes free, and copies the result to `after`.
FULL_DISK_SCRIPT = """
mount -t tmpfs -o size=20m none small && cp -a original/. small && cd small || exit
cat /dev/zero > filler 2> /dev/null; truncate --size=-$0 filler
for command; do eval "hfr $command" 2>> ../errors; echo $? >> ../statuses; done
rm filler && cp -a . ../after
"""


@pytest.fixture
def original(tmp_path, matcher, fold):
    """A directory with a workspace, a model and a report."""
    gallery = create_gallery(Workspace(tmp_path / "original/.hfr"), matcher, select_photos(fold.test))
    gallery.database.engine.dispose()
    matcher.save(tmp_path / "original/model")
    record = EvaluationRecord.from_outcomes(score_cases([EvaluationCase("1", matcher, fold.test)]), Conditions(), {})
    write_report(tmp_path / "original/report", record)
    return tmp_path / "original"


def read_outputs(directory):
    return {file.name: file.read_bytes() for name in ("model", "report") for file in (directory / name).iterdir()}


def test_full_disk_is_reported_and_loses_no_data(original, manifest, tmp_path):
    (tmp_path / "small").mkdir()
    commands = [
        f"evaluate {manifest} --model model --out report --name other",
        f"train {manifest} --preset dense --out model",
        "backup copy",
        f"enroll {manifest}",
    ]
    unshare = ["unshare", *["--map-root-user"] * (os.geteuid() != 0), "--mount"]
    env = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "HFR_WORKSPACE": ".hfr"}
    subprocess.run([*unshare, "sh", "-c", FULL_DISK_SCRIPT, "200K", *commands], cwd=tmp_path, env=env, check=True)
    errors = (tmp_path / "errors").read_text()
    assert (tmp_path / "statuses").read_text().split() == ["1"] * 4
    assert (errors.count("is full"), "Traceback" in errors) == (4, False), errors
    assert read_outputs(tmp_path / "after") == read_outputs(original)
    assert sorted(entry.name for entry in (tmp_path / "after").iterdir()) == [".hfr", "model", "report"]
    hfr = HfrCommand(tmp_path / "after/.hfr")
    assert (hfr.run_json("enroll", manifest)["gallery_size"], hfr.run_json("audit")["intact"]) == (30, True)


def test_concurrent_commands_all_succeed(original, manifest, fold, tmp_path):
    hfr, sketch = HfrCommand(original / ".hfr"), fold.test[2]
    commands = [
        *[("enroll", manifest)] * 2,
        *(
            ("train", manifest, "--out", original / "model", *SMALL_BOVW_FLAGS, *build_set_flags(f"seed={seed}"))
            for seed in (1, 2)
        ),
        ("search", sketch.image.path, "--landmarks", format_landmarks(sketch)),
    ]
    processes = [hfr.start(*command, "--json") for command in commands]
    first, second, *training_results, _ = (json.loads(process.communicate()[0]) for process in processes)
    assert first["enrolled"] + second["enrolled"] == 2 * 18  # each photo once
    assert load_matcher(original / "model").id in {result["release"] for result in training_results}
    assert hfr.run_json("audit")["intact"]


@pytest.mark.parametrize(
    ("name", "content", "command"),
    [
        ("gallery/gallery.db", "not a database" * 99, ["subjects"]),
        ("runs/runs.json", '{"format": 1, "runs": [{}]}', ["status"]),
        ("prefect/prefect.db", "not a database" * 99, ["extract", "MANIFEST", *DENSE_FLAGS]),
    ],
    ids=["gallery", "runs", "prefect"],
)
def test_damaged_workspace_file_is_named_in_the_error(name, content, command, manifest, tmp_path):
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text(content)
    arguments = [manifest if argument == "MANIFEST" else argument for argument in command]
    assert name in HfrCommand(tmp_path)(*arguments, status=1).stderr


def test_report_overwrites_a_damaged_report_but_no_user_file(original):
    record = load_record(original / "report")
    (original / "report/report.json").write_text("{")
    write_report(original / "report", record)
    (original / "roc.csv").write_text("user data")
    with pytest.raises(HfrError, match="would be lost"):
        write_report(original, record)


def test_erasure_succeeds_with_a_damaged_store(matcher, fold, settings, tmp_path):
    workspace = Workspace(tmp_path)
    gallery, store = create_gallery(workspace, matcher, fold.train[:1]), FeatureStore.from_workspace(workspace)
    extract_features(fold.train[:10], settings, store)
    for file in store.directory.glob("owners/*"):
        file.write_bytes(file.read_bytes()[:50])
    assert gallery.erase(fold.train[0].subject).photos == 1
    assert not list(store.directory.glob("descriptors/*/*.parquet"))
