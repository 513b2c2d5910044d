"""The first command that needs a pretrained file downloads it."""

import bz2
import hashlib
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from hfr_core import HfrError
from hfr_core.storage.pretrained import BACKBONE_FILES, YUNET
from tests.support.commands import HfrCommand


class HubHandler(SimpleHTTPRequestHandler):
    """Serves the detector as the Hugging Face hub does."""

    def translate_path(self, path):
        return str(YUNET.path) if path == f"/{YUNET.repository}/resolve/main/{YUNET.name}" else ""

    def end_headers(self):
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", '"yunet"')
        super().end_headers()


def test_missing_detector_is_downloaded_with_notice(yunet, fold, tmp_path):
    rows = [f"{sample.image.path},{sample.subject},{sample.modality}\n" for sample in fold.train[:10]]
    (tmp_path / "manifest.csv").write_text("path,subject,modality\n" + "".join(rows))
    arguments = (
        "train",
        tmp_path / "manifest.csv",
        "--out",
        tmp_path / "model",
        "--preset",
        "bovw",
        "--set",
        "words=8",
    )
    create_command = partial(HfrCommand, tmp_path / "workspace", HFR_MODELS=tmp_path / "models")
    assert f"put it in {tmp_path / 'models'}" in create_command()(*arguments, status=1).stderr
    with HTTPServer(("127.0.0.1", 0), HubHandler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        online_command = create_command(
            HF_HUB_OFFLINE=0, HF_HUB_ETAG_TIMEOUT=10, HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}"
        )
        assert f"Downloading {YUNET.name}" in online_command(*arguments).stderr
        hub.shutdown()
    assert hashlib.sha256((tmp_path / "models" / YUNET.name).read_bytes()).hexdigest() == YUNET.sha256


def test_compressed_file_is_downloaded_only_online_and_with_the_expected_hash(tmp_path, monkeypatch):
    monkeypatch.setenv("HFR_MODELS", str(tmp_path / "models"))
    (tmp_path / "weights.bz2").write_bytes(bz2.compress(b"weights"))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        file = replace(BACKBONE_FILES["dlib"], bz2_url=f"http://127.0.0.1:{server.server_port}/weights.bz2")
        with pytest.raises(HfrError, match="could not be downloaded"):
            file.fetch()
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        with pytest.raises(HfrError, match="does not have the SHA-256"):
            file.fetch()
        assert file.state == "missing"
        assert replace(file, sha256=hashlib.sha256(b"weights").hexdigest()).fetch().read_bytes() == b"weights"
        server.shutdown()
