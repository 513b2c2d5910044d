"""`hfr import` passes its options to the importer and prints its summary."""

from hfr_core.datasets.manifests import read_manifest
from hfr_core.storage.atomic_writes import write_files
from tests.support.commands import HfrCommand


def test_import_command_writes_manifest_and_json_summary(tmp_path):
    write_files({tmp_path / "faces" / name: b"" for name in ("photo/a.jpg", "sketch/a.jpg", "unmatched.jpg")})
    options = ("--pattern", "{modality}/{subject}.jpg", "--out", tmp_path / "manifest.csv")
    summary = HfrCommand(tmp_path).run_json("import", "pattern", tmp_path / "faces", *options)
    assert (summary["paired_subjects"], summary["left_out"]) == (1, ["unmatched.jpg"])
    assert [sample.modality for sample in read_manifest(tmp_path / "manifest.csv")] == ["photo", "sketch"]
