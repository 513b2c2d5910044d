"""MLflow runs and model versions.

MLflow receives settings, metrics, plots and model weights. It never receives a face, a generator or a subject's name.
"""

import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
from mlflow.entities import LifecycleStage, Metric, Param
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

from flows.integrations.mlflow.database import open_local_database
from flows.terminal import print_status
from hfr_core.cache.stored_faces import StoredFaces
from hfr_core.config.schema import MatcherSettings, Settings, flatten_mapping
from hfr_core.errors import HfrError
from hfr_core.evaluation.reporting.model_card import CARD_FILE
from hfr_core.imaging.alignment import CROP_SIZE
from hfr_core.imaging.faces import Face
from hfr_core.matching.matcher import Matcher, Provenance, load_matcher
from hfr_core.storage.atomic_writes import write_file
from hfr_core.storage.workspace import Workspace
from hfr_core.training.jobs import ProgressCallback, TrainingProgress

EXPERIMENT_NAME = MODEL_NAME = "hfr"
CHAMPION, CHALLENGER = "champion", "challenger"
SIGNATURE = ModelSignature(
    Schema([ColSpec("string", "probe"), ColSpec("string", "gallery")]), Schema([ColSpec("float")])
)
# The distributions that `hfr_core.pyfunc` imports. hfr is omitted: it is not on PyPI, so anyone could claim its name.
REQUIREMENTS = (
    "filelock huggingface-hub llvmlite numba numpy onnxruntime opencv-python-headless pillow pillow-heif pyarrow "
    "pydantic pydantic-settings pypdfium2 pyyaml safetensors scipy threadpoolctl"
)
FLUSH_INTERVAL_MILLISECONDS = 5000
MATCHER_FIELDS = set(MatcherSettings.model_fields)


class MlflowTracker:
    """A client of the MLflow server at HFR_MLFLOW_URL, or else of the workspace's SQLite database."""

    def __init__(self, workspace: Workspace) -> None:
        self.uri, artifact_uri = (
            (workspace.mlflow_url, None) if workspace.mlflow_url else open_local_database(workspace)
        )
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"  # fail fast until the server has responded once
        mlflow.set_tracking_uri(self.uri)
        mlflow.set_registry_uri(self.uri)
        self.client = mlflow.MlflowClient()
        if (experiment := self.client.get_experiment_by_name(EXPERIMENT_NAME)) is None:
            self.client.create_experiment(EXPERIMENT_NAME, artifact_uri)
        elif experiment.lifecycle_stage == LifecycleStage.DELETED:  # MLflow keeps its name reserved
            self.client.restore_experiment(experiment.experiment_id)
            print_status(f"Restored the deleted MLflow experiment {EXPERIMENT_NAME!r} and its runs.", style="yellow")
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "5"  # spans over a minute, enough for a server restart
        # Identifies this experiment in cache keys, even if another with the same name replaces it.
        self.experiment = self.uri, mlflow.set_experiment(EXPERIMENT_NAME).creation_time

    @contextmanager
    def open_run(self, name: str, faces: StoredFaces | Provenance, resume_id: str | None = None) -> Iterator[str]:
        """Start a child of the active run, or resume the run `resume_id`. Yield the run's id."""
        tags = {"data_fingerprint": faces.fingerprint, "synthetic": str(faces.synthetic).lower()}
        with mlflow.start_run(resume_id, run_name=name, nested=True, tags=tags) as run:
            yield run.info.run_id

    def log_settings(self, run_id: str, settings: MatcherSettings) -> None:
        """MLflow's parameters are immutable, so call this only once `settings` are final."""
        self._log_params(run_id, settings.flatten())

    def log_matcher_settings(self, run_id: str, matcher: Matcher, settings: Settings | None = None) -> None:
        """Mark the run as the source of `matcher`, whose settings, fitted weights included, override `settings`."""
        job_params = dict(flatten_mapping(settings.model_dump(mode="json", exclude=MATCHER_FIELDS))) if settings else {}
        self._log_params(run_id, job_params | matcher.settings.flatten())
        self.client.set_tag(run_id, "release", matcher.id)

    def _log_params(self, run_id: str, params: Mapping[str, Any]) -> None:
        self.client.log_batch(run_id, params=[Param(key, str(value)) for key, value in params.items()])

    @contextmanager
    def _open_source_run(self, matcher: Matcher) -> Iterator[None]:
        """A logged model inherits the active run's parameters and metrics, so that run must be `matcher`'s own."""
        active = mlflow.active_run()
        if active and self.client.get_run(active.info.run_id).data.tags.get("release") == matcher.id:
            yield
            return
        with self.open_run("register", matcher.training) as run_id:
            self.log_matcher_settings(run_id, matcher)
            yield

    @contextmanager
    def open_loss_run(self, name: str) -> Iterator[ProgressCallback]:
        """Start a child run for one network, and yield a callback that logs its losses in batches (writes are slow)."""
        pending: list[Metric] = []

        def flush_metrics() -> None:
            self.client.log_batch(run.info.run_id, pending)
            pending.clear()

        def log_losses(progress: TrainingProgress) -> None:
            timestamp = round(time.time() * 1000)
            pending.extend(Metric(key, value, timestamp, progress.step) for key, value in progress.losses.items())
            if timestamp - pending[0].timestamp > FLUSH_INTERVAL_MILLISECONDS:
                flush_metrics()

        with mlflow.start_run(run_name=name, nested=True) as run:
            try:
                yield log_losses
            finally:
                flush_metrics()

    def log_metrics(self, stage: str, metrics: Mapping[str, float], plots: Mapping[str, bytes], step: int = 0) -> None:
        mlflow.log_metrics({f"{stage}_{name}": value for name, value in metrics.items()}, step)
        with tempfile.TemporaryDirectory() as directory:
            for name, content in plots.items():
                Path(directory, f"{stage}_{name}").write_bytes(content)
            mlflow.log_artifacts(directory)

    def set_tags(self, tags: Mapping[str, object]) -> None:
        mlflow.set_tags(dict(tags))

    def find_version(self, release: str) -> int | None:
        """Return the number of the model version that holds `release`, if any."""
        versions = self.client.search_model_versions(f"name = '{MODEL_NAME}' AND tags.release = '{release}'")
        return int(versions[0].version) if versions else None

    def register_matcher(self, matcher: Matcher, card: str | bytes) -> int:
        """Return the version that holds `matcher`. A new one is registered only after it loads and embeds correctly."""
        if existing_version := self.find_version(matcher.id):
            return existing_version
        packages = REQUIREMENTS.split() + ["torch"] * matcher.needs_torch
        licences = sorted({origin["licence"] for origin in matcher.training.pretrained.values() if "licence" in origin})
        licence_tags = {"licence": "; ".join(licences)} if licences else {}
        with self._open_source_run(matcher), tempfile.TemporaryDirectory() as directory:
            matcher.save(Path(directory, "matcher"))
            write_file(Path(directory, "matcher", CARD_FILE), card)
            model = mlflow.pyfunc.log_model(
                name="matcher",
                loader_module="hfr_core.pyfunc",
                data_path=str(Path(directory, "matcher")),
                signature=SIGNATURE,
                metadata=licence_tags or None,
                pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in packages],
            )
        _check_equal_templates(_download_matcher(model.model_uri), matcher)
        tags = {"release": matcher.id, "synthetic": str(matcher.training.synthetic).lower()} | licence_tags
        return int(mlflow.register_model(model.model_uri, MODEL_NAME, tags=tags).version)

    def download_matcher(self, version_number: int) -> Matcher:
        try:
            self.client.get_model_version(MODEL_NAME, str(version_number))
        except MlflowException:
            raise HfrError(f"There is no model version {version_number} in this workspace.") from None
        return _download_matcher(f"models:/{MODEL_NAME}/{version_number}")

    def assign_alias(self, version_number: int, live: bool) -> str:
        """Make a version `champion` if it is `live` and `challenger` otherwise, and return that alias."""
        alias, other_alias = (CHAMPION, CHALLENGER) if live else (CHALLENGER, CHAMPION)
        self.client.set_registered_model_alias(MODEL_NAME, alias, str(version_number))
        if other_alias in self.client.get_model_version(MODEL_NAME, str(version_number)).aliases:
            self.client.delete_registered_model_alias(MODEL_NAME, other_alias)
        return alias


@contextmanager
def translate_mlflow_errors(workspace: Workspace) -> Iterator[None]:
    """Convert a server's error, or MLflow's rejection of a deleted run or model, to an `HfrError`."""
    try:
        yield
    except MlflowException as error:
        message = error.message.partition("\n")[0][:300].rstrip(".")
        if not workspace.mlflow_url:
            if error.__context__:  # a wrapped database or I/O error
                raise
            raise HfrError(f"MLflow rejected a request: {message}. If a run was deleted meanwhile, retry.") from None
        cause = "it does not respond" if error.__context__ else message
        remedy = "Check HFR_MLFLOW_URL, MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
        raise HfrError(f"MLflow at {workspace.mlflow_url} cannot be used: {cause}. {remedy}") from None


def _download_matcher(model_uri: str) -> Matcher:
    """Load the files directly: loading as a pyfunc would import whichever module the registry names."""
    with tempfile.TemporaryDirectory() as directory:
        return load_matcher(Path(mlflow.artifacts.download_artifacts(model_uri, dst_path=directory), "data", "matcher"))


def _check_equal_templates(loaded: Matcher, original: Matcher) -> None:
    """Check on a random image that the logged model embeds as the original does."""
    faces = [Face.from_crop(np.random.default_rng(0).integers(256, size=(CROP_SIZE, CROP_SIZE, 3), dtype=np.uint8))]
    np.testing.assert_allclose(loaded.embed_faces(faces, "probe"), original.embed_faces(faces, "probe"), 1e-4, 1e-4)
