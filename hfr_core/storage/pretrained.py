"""Pretrained model files, stored in HFR_MODELS under their published names and verified by SHA-256."""

import bz2
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

from hfr_core.errors import HfrError
from hfr_core.storage.atomic_writes import write_file
from hfr_core.storage.hashing import compute_sha256
from hfr_core.storage.locations import is_file

log = logging.getLogger(__name__)

DOWNLOAD_TIMEOUT_SECONDS = 60


def get_models_directory() -> Path:
    from hfr_core.storage.environment import read_environment

    return Path(read_environment().models).expanduser().absolute()


def find_model_file(name: str) -> Path:
    """Return the file `name`, which is a path or a file name in HFR_MODELS."""
    for file in (Path(name).expanduser(), get_models_directory() / name):
        if is_file(file):
            return file.absolute()
    raise HfrError(f"There is no file {name} in the working directory or in {get_models_directory()}.")


@dataclass(frozen=True)
class PretrainedFile:
    name: str
    purpose: str
    licence: str
    source: str
    sha256: str | None = None  # None if the authors publish no digest
    repository: str | None = None  # on the Hugging Face hub
    bz2_url: str | None = None  # of the compressed file, if its authors do not publish it on the hub

    @property
    def is_downloadable(self) -> bool:
        return bool(self.repository or self.bz2_url)

    @property
    def path(self) -> Path:
        return get_models_directory() / self.name

    @property
    def state(self) -> str:
        if not is_file(self.path):
            return "missing"
        return "present" if self._is_intact(self.path.read_bytes()) else "damaged"

    def fetch(self) -> Path:
        """Return the path of the verified file. A missing file is downloaded if possible, with a warning."""
        if not is_file(self.path):
            write_file(self.path, self._verify_content(self._download_content(), f"The download of {self.name}"))
        self._verify_content(self.path.read_bytes(), str(self.path))
        return self.path

    def _is_intact(self, content: bytes) -> bool:
        return self.sha256 is None or compute_sha256(content) == self.sha256

    def _verify_content(self, content: bytes, origin: str) -> bytes:
        if not self._is_intact(content):
            raise HfrError(f"{origin} does not have the SHA-256 {self.sha256}. {self._format_remedy()}")
        return content

    def _download_content(self) -> bytes:
        if not self.is_downloadable:
            raise HfrError(f"{self.name} is missing. {self._format_remedy()} `hfr models` lists the installed files.")
        origin = self.bz2_url or f"huggingface.co/{self.repository}"
        log.warning("Downloading %s (%s) from %s to %s", self.name, self.licence, origin, self.path.parent)
        try:
            return _download_bz2(self.bz2_url) if self.bz2_url else download_hub_file(str(self.repository), self.name)
        except Exception as error:  # the hub, its HTTP client and a proxy raise unrelated types
            raise HfrError(f"{self.name} could not be downloaded. {self._format_remedy()}") from error

    def _format_remedy(self) -> str:
        return (
            f"Get it from {self.source} and put it in {self.path.parent}, or set HFR_MODELS to a directory that has it."
        )


def download_hub_file(repository: str, name: str) -> bytes:
    from huggingface_hub import hf_hub_download

    with tempfile.TemporaryDirectory() as cache_directory:
        return Path(hf_hub_download(repository, name, cache_dir=cache_directory, token=False)).read_bytes()


def _download_bz2(url: str) -> bytes:
    """Use the hub's HTTP client, so that HF_HUB_OFFLINE disables every download."""
    from huggingface_hub import get_session

    response = get_session().get(url, timeout=DOWNLOAD_TIMEOUT_SECONDS, follow_redirects=True)
    return bz2.decompress(response.raise_for_status().content)


def _create_lightcnn_file(layers: str, purpose: str) -> PretrainedFile:
    licence = "MIT for the code; the terms of the training data may bind the weights"
    return PretrainedFile(
        f"LightCNN_{layers}_checkpoint.pth.tar", purpose, licence, "https://github.com/AlfredXiangWu/LightCNN"
    )


def _create_hub_file(name: str, purpose: str, licence: str, repository: str, sha256: str) -> PretrainedFile:
    return PretrainedFile(name, purpose, licence, f"https://huggingface.co/{repository}", sha256, repository)


DLIB_URL = "http://dlib.net/files/dlib_face_recognition_resnet_model_v1.dat.bz2"
EDGEFACE_LICENCE = "CC BY-NC-SA 4.0 (non-commercial use only)"
YUNET = _create_hub_file(
    "face_detection_yunet_2023mar.onnx",
    "face detector",
    "MIT",
    "opencv/face_detection_yunet",
    "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
)
BACKBONE_FILES: dict[str, PretrainedFile] = {
    "dlib": PretrainedFile(
        "dlib_face_recognition_resnet_model_v1.dat",
        "backbone dlib",
        "public domain",
        f"{DLIB_URL} (unpack it with bunzip2)",
        "55533b28a95800a551ba546ba62fe69625c7e95a7061c338adffead08719da30",
        bz2_url=DLIB_URL,
    ),
    "lightcnn9": _create_lightcnn_file("9Layers", "backbone lightcnn9"),
    "lightcnn29": _create_lightcnn_file("29Layers", "backbone lightcnn29"),
    "lightcnn29v2": _create_lightcnn_file("29Layers_V2", "backbone lightcnn29v2, of the preset dvg"),
    "sface": _create_hub_file(
        "face_recognition_sface_2021dec.onnx",
        "backbone sface",
        "Apache 2.0",
        "opencv/face_recognition_sface",
        "0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79",
    ),
    "edgeface_s": _create_hub_file(
        "edgeface_s_gamma_05.pt",
        "backbone edgeface_s",
        EDGEFACE_LICENCE,
        "Idiap/EdgeFace-S-GAMMA",
        "dc59abda2e8580399fd115a1eeb07e1f21156196db604b884407bcf0f17efb07",
    ),
    "edgeface_base": _create_hub_file(
        "edgeface_base.pt",
        "backbone edgeface_base",
        EDGEFACE_LICENCE,
        "Idiap/EdgeFace-Base",
        "95861c09b22810136f43ec98845e7f09bfc3c43f5a804984a7bd2eac20abc30c",
    ),
}
