"""`hfr models`, which lists the pretrained model files."""

from hfr_core.storage.pretrained import BACKBONE_FILES
from tests.support.commands import HfrCommand


def test_models_command_lists_file_states_and_download_urls(dlib_file, tmp_path):
    (tmp_path / dlib_file.name).write_bytes(dlib_file.read_bytes()[:1000])
    (tmp_path / BACKBONE_FILES["lightcnn9"].name).write_bytes(b"any")
    hfr = HfrCommand(tmp_path / "workspace", HFR_MODELS=tmp_path)
    states = [file["state"] for file in hfr.run_json("models")["files"]]
    assert states == ["missing", "damaged", "present", *["missing"] * 5]
    assert "Get it from http://dlib.net/files/" in hfr("models").stdout
