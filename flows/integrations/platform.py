"""The Prefect server, Ray cluster and MLflow tracker of one command."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from flows.integrations.dashboards import RunningDashboards
from flows.integrations.prefect.server import start_prefect_server
from flows.integrations.ray.dispatch import dispatch_training, needs_ray_train
from flows.terminal import add_progress_bar, redirect_output, show_progress, show_training_progress
from hfr_core.compute.mappers import Mapper
from hfr_core.config.schema import Settings
from hfr_core.operations.platform_lock import acquire_platform_lock
from hfr_core.storage.workspace import Workspace
from hfr_core.training.jobs import ProgressCallback, TrainingJob, TrainingProgress
from hfr_core.training.trainer import Trainer

if TYPE_CHECKING:
    from flows.integrations.mlflow.tracker import MlflowTracker
    from flows.integrations.ray.cluster import RayCluster
    from hfr_core.cache.stored_faces import StoredFaces
    from hfr_core.evaluation.model_selection import Trial


@dataclass
class PlatformContext:
    """The platform's services, each imported and started on first use, and stopped by `exit_stack`."""

    workspace: Workspace
    exit_stack: ExitStack
    dashboards: RunningDashboards | None = None

    @cached_property
    def cluster(self) -> RayCluster:
        from flows.integrations.ray.cluster import RayCluster

        return self.exit_stack.enter_context(RayCluster(self.workspace, self.dashboards))

    @cached_property
    def tracker(self) -> MlflowTracker:
        with show_progress("Connecting to MLflow"):
            from flows.integrations.mlflow.tracker import MlflowTracker, translate_mlflow_errors

            self.exit_stack.enter_context(translate_mlflow_errors(self.workspace))
            return MlflowTracker(self.workspace)

    @property
    def mapper(self) -> Mapper:
        """A mapper that runs batches as Ray tasks. It starts the cluster only if there are items."""
        from flows.integrations.ray.mapper import map_in_tasks

        mapper = partial(map_in_tasks, send_images=bool(self.workspace.ray_address))
        return add_progress_bar(mapper, before=self.cluster.start)

    @property
    def trainer(self) -> Trainer:
        """A trainer that logs losses to MLflow and the terminal, and uses Ray Train where a job needs it."""
        launch = partial(
            dispatch_training, ray_address=self.workspace.ray_address, start_cluster=lambda: self.cluster.start()
        )
        return Trainer(self._monitor_training, launch)

    def run_trials(self, faces: StoredFaces, settings: Settings) -> list[Trial]:
        """Run the trials of a sweep as children of the active MLflow run."""
        from flows.integrations.ray.sweep import run_tune_sweep

        return run_tune_sweep(faces, settings, self.cluster, self.tracker)

    def run_sweep(self, faces: StoredFaces, settings: Settings) -> tuple[str, list[Trial]]:
        """Sweep in a new MLflow run, which gets the best trial's settings and metrics. Return its id and the trials."""
        from hfr_core.evaluation.model_selection import select_best_trial

        with self.tracker.open_run("sweep", faces) as run_id:
            best_trial = select_best_trial(trials := self.run_trials(faces, settings))
            self.tracker.log_settings(run_id, best_trial.settings)
            self.tracker.log_metrics("validation", best_trial.metrics, {})
        return run_id, trials

    def select_best_settings(self, initial_settings: Settings, faces: StoredFaces) -> Settings:
        """Sweep from `initial_settings` in a new MLflow run, and return the best trial's settings."""
        from hfr_core.evaluation.model_selection import select_best_trial

        _, trials = self.run_sweep(faces, initial_settings)
        return select_best_trial(trials).settings

    @contextmanager
    def _monitor_training(self, job: TrainingJob) -> Iterator[ProgressCallback]:
        def report_progress(progress: TrainingProgress) -> None:
            log_losses(progress)
            update_display(progress)

        with self.tracker.open_loss_run(job.name) as log_losses, show_training_progress(job) as update_display:
            yield report_progress


@contextmanager
def open_platform(workspace: Workspace, prefect: bool = True) -> Iterator[PlatformContext]:
    """Acquire the workspace's platform lock, redirect third-party output to its log, and start Prefect if `prefect`."""
    with acquire_platform_lock(workspace), ExitStack() as exit_stack:
        redirect_output(workspace)
        if prefect:
            exit_stack.enter_context(start_prefect_server(workspace))
        yield PlatformContext(workspace, exit_stack, RunningDashboards.load(workspace))


@contextmanager
def open_trainer(workspace: Workspace, settings: Settings) -> Iterator[Trainer]:
    """Yield a trainer for a command that needs the platform only if `settings` train a network on Ray Train."""
    if (settings.backbones or settings.active_generator) and needs_ray_train(settings.compute, workspace.ray_address):
        with open_platform(workspace, prefect=False) as platform:
            yield platform.trainer
    else:
        yield Trainer(show_training_progress)
