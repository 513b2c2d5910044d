"""timm and Hugging Face models: a directory, which is downloaded into HFR_MODELS if it names a hub repository."""

import logging
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from hfr_core.errors import HfrError
from hfr_core.storage.hashing import compute_content_hash, compute_sha256
from hfr_core.storage.locks import create_host_lock
from hfr_core.storage.pretrained import download_hub_file, get_models_directory

log = logging.getLogger(__name__)

WEIGHTS_FILE, CONFIG_FILE, CARD_FILE = "model.safetensors", "config.json", "README.md"
CONFIG_FILES = (CONFIG_FILE, "preprocessor_config.json")
REPOSITORY_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class HubModel:
    directory: Path

    @classmethod
    def fetch(cls, name: str) -> "HubModel":
        """Return the model `name`: a directory, a directory in HFR_MODELS, or else a repository to download."""
        directory = Path(name).expanduser().absolute()
        if not directory.is_dir() and REPOSITORY_PATTERN.fullmatch(name):
            directory = get_models_directory() / name
            if not directory.is_dir():
                _download_repository(name, directory)
        _validate_directory(directory, f"The backbone {name}")
        return cls(directory)

    @property
    def config_hash(self) -> str:
        files = (self.directory / name for name in CONFIG_FILES)
        return compute_content_hash([compute_sha256(file.read_bytes()) for file in files if file.exists()])

    def describe_origin(self) -> dict[str, str]:
        sha256 = compute_sha256((self.directory / WEIGHTS_FILE).read_bytes())
        return {"sha256": sha256, "config_hash": self.config_hash, "licence": self._read_licence()}

    def _read_licence(self) -> str:
        from huggingface_hub import metadata_load

        try:
            metadata = metadata_load(self.directory / CARD_FILE) or {}
        except (OSError, ValueError, yaml.YAMLError):
            metadata = {}
        return str(metadata.get("license_name") or metadata.get("license") or "not stated")


def _download_repository(repository: str, directory: Path) -> None:
    """Download weights, configuration and card, but no code or pickle. `directory` appears only when it is complete."""
    from huggingface_hub import list_repo_files

    with create_host_lock(directory):
        if directory.is_dir():
            return
        log.warning("Downloading the backbone huggingface.co/%s to %s", repository, directory)
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".download-", dir=directory.parent) as temp_directory:
            (files := Path(temp_directory, "files")).mkdir()
            try:
                for name in {*CONFIG_FILES, CARD_FILE, WEIGHTS_FILE} & set(list_repo_files(repository, token=False)):
                    (files / name).write_bytes(download_hub_file(repository, name))
            except Exception as error:  # the hub, its HTTP client and a proxy raise unrelated types
                raise HfrError(
                    f"The backbone {repository} is not a directory, and could not be downloaded from huggingface.co. "
                    f"Check its name, or put its files in {directory}."
                ) from error
            _validate_directory(files, f"huggingface.co/{repository}")
            files.rename(directory)


def _validate_directory(directory: Path, description: str) -> None:
    if missing := [name for name in (CONFIG_FILE, WEIGHTS_FILE) if not (directory / name).is_file()]:
        raise HfrError(f"{description} has no {' or '.join(missing)}. Weights are read only from {WEIGHTS_FILE}.")
